"""How much memory to set aside for a model that may share its device.

As a program, it replaces the `Question` in a file with its `Answer`. Its arguments are that
file and its supervisor's process id. It exits if the supervisor does.
"""

import logging
import math
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import torch

from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError, describe_failure
from headrace_workers.startup.hardware import Hardware, find_hardware
from headrace_workers.startup.memory import USABLE_SHARE
from headrace_workers.startup.planning import make_plan, read_blueprint
from headrace_workers.startup.sizes import Answer, Device, Question, Size, Wanted, roomier

_PROCESS_BYTES = 600 * 10**6  # a CUDA context, or on a CPU torch itself
_ENCODER_SCRATCH_BYTES = 2 * 10**9
_UNKNOWN_ENCODER_VALUES = 10**9  # for .bin files, which have no header to fetch


def answer(question: Question) -> Answer:
    devices, sizes = dict(question.devices), []
    for name in question.again:
        with suppress(StartupError):  # the worker will say why
            devices[name] = roomier(devices[name], _measured(name))
    for wanted in question.models:
        try:
            sizes.append(_size(wanted, devices, question.download))
        except Exception as error:
            sizes.append(Size(error=describe_failure(error)))
    return Answer(sizes, devices)


def _size(wanted: Wanted, devices: dict[str, Device], download: bool) -> Size:
    checkpoint = open_checkpoint(wanted.model, wanted.revision)
    size, refusals = Size(), []
    for name in _candidates(wanted.options.device):
        try:
            hardware = _hardware(name, devices)
            planned = footprint(checkpoint, hardware, wanted.options)
        except StartupError as refusal:
            refusals.append(refusal)
            continue
        size.needs[name] = min(planned + _PROCESS_BYTES, hardware.free_bytes)
        if _would_fill(hardware, wanted.options):
            size.shares[name] = min(max(planned / hardware.total_bytes, 0.01), 1)
    if not size.needs:
        raise refusals[0]
    if download and checkpoint.needs_download:
        checkpoint.fetch_weights()
    size.needs_download = checkpoint.needs_download and not download
    return size


def footprint(checkpoint: Checkpoint, hardware: Hardware, options: EngineOptions) -> int:
    """Left to itself, a worker would fill a card with its cache. Here the cache gets as much as the
    weights do, or one whole context if that is more."""
    headers = checkpoint.headers
    if checkpoint.makes_embeddings:
        shapes = [stored.shape for stored in headers.tensors.values()] if headers else []
        values = sum(map(math.prod, shapes)) or _UNKNOWN_ENCODER_VALUES
        return 4 * values + _ENCODER_SCRATCH_BYTES

    blueprint = read_blueprint(checkpoint.config)
    plan = make_plan(checkpoint, headers, blueprint, hardware, options).memory
    cache_bytes = plan.cache_bytes
    if _would_fill(hardware, options):
        blocks = plan.layout.blocks_to_run(plan.limits.max_total_tokens, plan.limits.step_rows)
        cache_bytes = min(cache_bytes, max(plan.weight_bytes, blocks * plan.layout.block_bytes))
    return plan.weight_bytes + plan.scratch_bytes + math.ceil(cache_bytes / USABLE_SHARE)


def _would_fill(hardware: Hardware, options: EngineOptions) -> bool:
    return hardware.is_gpu and not (options.cache_tokens or options.gpu_memory_share)


def _candidates(wanted: str | None) -> list[str]:
    if wanted in (None, "cuda") and torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [wanted or "cpu"]


def _hardware(name: str, devices: dict[str, Device]) -> Hardware:
    """As it was before any model had taken some of it."""
    if name not in devices:
        devices[name] = _measured(name)
    known = devices[name]
    device = torch.device(name)
    return Hardware(device, known.name, known.capability, known.free_bytes, known.total_bytes)


def _measured(name: str) -> Device:
    found = find_hardware(name)
    return Device(found.name, found.capability, found.free_bytes, found.total_bytes)


def _exit_with(supervisor: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(supervisor).wait()
    os._exit(1)


if __name__ == "__main__":
    logging.disable()  # a worker says the same when it starts
    path = Path(sys.argv[1])
    threading.Thread(target=_exit_with, args=[int(sys.argv[2])], daemon=True).start()
    path.write_bytes(
        msgspec.json.encode(answer(msgspec.json.decode(path.read_bytes(), type=Question)))
    )
