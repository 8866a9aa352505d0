"""`headrace serve`: Redis, a gateway and as many workers as the GPUs hold, under one supervisor."""

import json
import logging
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from headrace.devices import divide_devices
from headrace.on_demand.catalog import is_on_demand, read_catalog
from headrace.options import DemandFlags, GatewayFlags, LogFlags, WorkerFlags, as_environment
from headrace.private_redis import data_folder, start_redis
from headrace.process import CommandFailed, on_hangup
from headrace.supervisor import HEADRACE, Child
from headrace_gateway.keyfile import read_keys
from headrace_gateway.listener import listen
from headrace_queue.connection import redacted
from headrace_queue.preflight import GATEWAY_COMMANDS, WORKER_COMMANDS, check

log = logging.getLogger(__name__)

_CTRL_C_PATIENCE_S = 2.0


def serve(
    models: list[str],
    redis_url: str | None,
    data_dir: Path | None,
    http: GatewayFlags,
    worker: WorkerFlags,
    demand: DemandFlags,
    logs: LogFlags,
) -> None:
    names = [entry.names[0] for entry in read_catalog(models, worker, demand)]
    listen(http.host, http.port).close()
    if http.keys_file:
        read_keys(http.keys_file)
    # With models on demand, one supervisor shares out all the devices.
    each_worker = [worker] if is_on_demand(models, demand) else divide_devices(models[0], worker)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))

    with ExitStack() as stack:  # stops them in reverse: gateway, workers, Redis
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))
        children: list[Child] = []

        def adopt(child: Child) -> Child:
            children.append(child)
            stack.callback(child.stop)
            return child

        def start(name: str, arguments: list[str], *flags: object) -> Child:
            environment = as_environment(logs, *flags) | {"HEADRACE_REDIS_URL": url}
            return adopt(
                Child(name, HEADRACE + arguments, environment, scratch / str(len(children)))
            )

        if redis_url:
            url = redis_url
            check(url, GATEWAY_COMMANDS + WORKER_COMMANDS)
            log.info("Queue: Redis at %s.", redacted(url))
        else:
            redis, url = start_redis(
                scratch, lambda: stack.enter_context(data_folder(data_dir, http.port))
            )
            adopt(redis)
        workers = [
            start(
                f"worker on {flags.device}" if flags.device else "worker",
                ["worker", "--", *models],
                flags,
                demand,
            )
            for flags in each_worker
        ]
        gateway = start("gateway", ["gateway", *(f"--model={name}" for name in names)], http)

        if http.keys_file:
            on_hangup(lambda: gateway.send_signal(signal.SIGHUP))
        if _await_ready(children, workers, http, signals):
            _announce(names, http, logs)
        while not signals:
            for child in children:
                child.keep_alive()
            time.sleep(0.1)

        gateway.ask_to_stop()
        wait_s = _CTRL_C_PATIENCE_S if signals[0] == signal.SIGINT else http.drain_timeout
        deadline_s = time.monotonic() + wait_s
        while gateway.running and len(signals) == 1 and time.monotonic() < deadline_s:
            time.sleep(0.05)


def _address(http: GatewayFlags) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    return f"http://[{host}]:{http.port}" if ":" in host else f"http://{host}:{http.port}"


def _await_ready(
    children: list[Child], workers: list[Child], http: GatewayFlags, signals: list[int]
) -> bool:
    """In a shared pool /ready may hold for another's sake, so our own worker must say so too."""
    with httpx.Client(trust_env=False, timeout=2) as client:
        while not signals:
            for child in children:
                if child.failed:
                    time.sleep(0.6)  # time for the gateway to give waiting clients the reason
                    raise CommandFailed(child.cause_of_death())
                child.keep_alive()  # one that was drained has not failed
            with suppress(httpx.TransportError):
                ours = any(worker.has_started for worker in workers)
                if ours and client.get(f"{_address(http)}/ready").is_success:
                    return True
            time.sleep(0.1)
    return False


def _announce(models: list[str], http: GatewayFlags, logs: LogFlags) -> None:
    if logs.log_json:
        log.info("Serving %s at %s/v1.", ", ".join(models), _address(http))
        return
    body = json.dumps({"model": models[0], "messages": [{"role": "user", "content": "Hello!"}]})
    quoted = subprocess.list2cmdline([body]) if sys.platform == "win32" else shlex.quote(body)
    key = ' -H "Authorization: Bearer YOUR_KEY"' if http.api_key or http.keys_file else ""
    print(
        f"Ready. Try it:\n  curl {_address(http)}/v1/chat/completions{key} -d {quoted}", flush=True
    )
