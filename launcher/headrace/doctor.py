"""`headrace doctor`: what this machine can run."""

import platform
from collections.abc import Iterator
from importlib.metadata import version

from headrace.devices import divide_devices, rank_devices
from headrace.options import ModelFlags
from headrace.private_redis import find_server
from headrace.roles import engine_options
from headrace_queue.connection import redacted
from headrace_queue.preflight import GATEWAY_COMMANDS, WORKER_COMMANDS, check
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.startup.services import import_torch


def doctor(model: str | None, redis_url: str | None, flags: ModelFlags) -> None:
    """Prints each finding as it is made. The first fault is raised, and so is printed last."""
    for label, finding in _findings(model, redis_url, flags):
        print(f"{label:20} {finding}", flush=True)


def _findings(
    model: str | None, redis_url: str | None, flags: ModelFlags
) -> Iterator[tuple[str, str]]:
    options = engine_options(flags)
    yield (
        "Headrace",
        f"{version('headrace')}, on Python {platform.python_version()}, {platform.system()}",
    )
    if redis_url:
        info = check(redis_url, GATEWAY_COMMANDS + WORKER_COMMANDS)
        yield "Redis", f"{info['redis_version']} at {redacted(redis_url)}"
    elif server := find_server():
        yield "Redis", f"{server[1]}, which serve would start from {server[0]}"
    else:
        yield "Redis", "none on PATH, so serve would use the built-in broker"

    import_torch()
    from headrace_workers.startup import diagnosis
    from headrace_workers.startup.hardware import find_hardware

    yield from diagnosis.of_machine(find_hardware(rank_devices(flags)[0], quietly=True))
    if model:
        checkpoint = open_checkpoint(model, flags.revision)
        names = rank_devices(divide_devices(model, flags)[0])
        devices = [find_hardware(name, quietly=True) for name in names]
        yield from diagnosis.of_model(checkpoint, devices, options, flags.chat_template)
