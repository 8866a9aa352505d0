"""Real Redis, gateway and worker processes on loopback, for benchmarks and tests."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil
import redis

from headrace_queue.connection import RedisUnusable, connect
from headrace_queue.preflight import check

T = TypeVar("T")

ROOT = Path(__file__).parents[1]
HEADRACE = [sys.executable, "-m", "headrace"]
PASSWORD = "loopback-only"


def free_port() -> int:
    """From below the range of outgoing connections, which could take it before its owner does."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition: Callable[[], T], timeout_s: float = 60) -> T:
    deadline_s = time.monotonic() + timeout_s
    while True:
        with suppress(httpx.TransportError, redis.RedisError, RedisUnusable):
            if found := condition():
                return found
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{condition} did not hold within {timeout_s} s")
        time.sleep(0.03)


def all_gone(processes: Sequence[psutil.Process]) -> bool:
    def gone(process: psutil.Process) -> bool:
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


class Process(subprocess.Popen[bytes]):
    def __init__(
        self, command: Sequence[object], log: Path, environment: Mapping[str, str]
    ) -> None:
        self._log = log
        with log.open("wb") as output:
            super().__init__(
                list(map(str, command)),
                env={**os.environ, **environment},
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def crash(self) -> None:
        self.kill()
        self.wait()


class Gateway:
    def __init__(self, process: Process, port: int, key: str | None) -> None:
        self.process, self.port, self.key = process, port, key
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=120, trust_env=False
        )

    def models(self) -> list[dict[str, Any]]:
        return self.http.get("/admin/health").raise_for_status().json()["models"]

    def workers(self, state: str = "ready") -> list[dict[str, Any]]:
        return [c for model in self.models() for c in model["workers"] if c["state"] == state]

    def metric(self, start: str) -> float:
        """The sum of the samples whose lines start so."""
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(start))

    def await_workers(self, count: int, timeout_s: float = 120) -> None:
        wait_for(lambda: len(self.workers()) == count, timeout_s)


class Cluster:
    """`queue` is redis, durable (with the project's redis.conf), sentinel or broker."""

    def __init__(self, queue: str | None = "redis") -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="headrace-cluster-")
        self.folder, self.queue = Path(self._scratch.name), queue
        self.processes: list[Process] = []
        self.redis_port = free_port()
        self.redis_url = f"redis://:{PASSWORD}@127.0.0.1:{self.redis_port}" if queue else ""

    def __enter__(self) -> Self:
        try:
            if self.queue:
                self.start_redis()
            if self.queue == "sentinel":
                self._start_sentinel()
        except BaseException:
            self.__exit__(Exception)
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for process in reversed(self.processes):
            process.send_signal(signal.SIGCONT)
            process.terminate() if "serve" in process.args else process.kill()
            process.wait(60)
            if failure:
                print(f"--- {process.args}\n{process.log[-3000:]}", file=sys.stderr)
        self._scratch.cleanup()

    def spawn(self, *command: object, **environment: str) -> Process:
        log = self.folder / f"{len(self.processes)}.log"
        shared = {
            "HEADRACE_REDIS_URL": self.redis_url,
            "HEADRACE_DATA_DIR": str(self.folder / "data"),
        }
        self.processes.append(Process(command, log, shared | environment))
        return self.processes[-1]

    def keys_file(self, **weights: float) -> Path:
        """Each key is the same as its name."""
        path = self.folder / "keys.toml"
        tables = (f'[{name}]\nkey = "{name}"\nweight = {w}\n' for name, w in weights.items())
        path.write_text("".join(tables))
        return path

    def client(self) -> redis.Redis:
        return connect(self.redis_url)

    def start_redis(self) -> None:
        if self.queue == "broker":
            self.redis = self.spawn(
                *HEADRACE, "broker", "--port", self.redis_port, "--password", PASSWORD
            )
        else:
            conf = [ROOT / "queue" / "redis.conf"] * (self.queue == "durable")
            self.redis = self._redis_server(self.redis_port, *conf)
        wait_for(lambda: check(self.redis_url))

    def gateway(
        self, *flags: object, key: str | None = "key", program: Sequence[str] = HEADRACE
    ) -> Gateway:
        return self._listening([*program, "gateway", *flags], key)

    def start_serve(self, *flags: object, key: str | None = "key", **environment: str) -> Gateway:
        """Returns when its gateway listens, which may be before a worker is ready."""
        return self._listening([*HEADRACE, "serve", *flags], key, **environment)

    def serve(self, *flags: object, key: str | None = "key", **environment: str) -> Gateway:
        gateway = self.start_serve(*flags, key=key, **environment)
        wait_for(lambda: "Ready." in gateway.process.log or gateway.process.poll() is not None, 300)
        if gateway.process.poll() is not None:
            raise RuntimeError(gateway.process.log)
        return gateway

    def worker(self, *flags: object, **environment: str) -> Process:
        return self.spawn(*HEADRACE, "worker", *flags, **environment)

    def cheap_worker(self, *flags: object) -> Process:
        return self.spawn(sys.executable, "-m", "harness.cheap_worker", *flags)

    def _listening(self, command: list[object], key: str | None, **environment: str) -> Gateway:
        port = free_port()
        process = self.spawn(*command, "--port", port, HEADRACE_API_KEY=key or "", **environment)
        gateway = Gateway(process, port, key)
        wait_for(lambda: process.poll() is not None or gateway.http.get("/health").is_success)
        return gateway

    def _redis_server(self, port: int, *options: object) -> Process:
        return self.spawn(
            *("redis-server", *options, "--bind", "127.0.0.1", "--port", port, "--save", ""),
            *("--dir", self.folder, "--dbfilename", f"{port}.rdb", "--repl-diskless-sync-delay", 0),
            *("--requirepass", PASSWORD, "--masterauth", PASSWORD),
        )

    def _start_sentinel(self) -> None:
        """A replica, and a sentinel that promotes it once the master is silent for 0.5 s."""
        replica_port, port = free_port(), free_port()
        self._redis_server(replica_port, "--replicaof", "127.0.0.1", self.redis_port)
        wait_for(
            lambda: self.client().info("replication").get("slave0", {}).get("state") == "online"
        )
        conf = self.folder / "sentinel.conf"
        conf.write_text(
            f"bind 127.0.0.1\nport {port}\ndir {self.folder}\nrequirepass watcher\n"
            f"sentinel monitor pool 127.0.0.1 {self.redis_port} 1\n"
            f"sentinel auth-pass pool {PASSWORD}\nsentinel down-after-milliseconds pool 500\n"
        )
        self.spawn("redis-server", conf, "--sentinel")
        sentinel = redis.Redis("127.0.0.1", port, password="watcher", protocol=2)
        wait_for(
            lambda: any(r["master-link-status"] == "ok" for r in sentinel.sentinel_slaves("pool"))
        )
        self.redis_url = (
            f"redis+sentinel://:{PASSWORD}@127.0.0.1:{port}/pool?sentinel_password=watcher"
        )
