"""Planning a model for several ranks from one process, and finding the fewest on which it fits.

As a program, it reads a `Wanted` from standard input, and prints that number for the visible GPUs.
"""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import torch

from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.model.shard import Shard
from headrace_workers.startup.hardware import Hardware, find_hardware, least_of
from headrace_workers.startup.planning import StartupPlan, make_plan, read_blueprint
from headrace_workers.startup.sizes import Wanted

_NCCL_BYTES = 10**9  # an allowance for its buffers and code. A worker measures what they leave


def plan_ranks(
    checkpoint: Checkpoint, devices: Sequence[Hardware], options: EngineOptions
) -> list[StartupPlan]:
    """What the ranks would agree on, with one on each of `devices`."""
    size, names = len(devices), [hardware.device for hardware in devices]
    shares = [hardware.shared_by(names.count(hardware.device)) for hardware in devices]
    if size > 1 and devices[0].is_gpu:
        shares = [replace(own, free_bytes=own.free_bytes - _NCCL_BYTES) for own in shares]
    headers, plans = checkpoint.headers, []
    for rank, hardware in enumerate(devices):
        blueprint = read_blueprint(checkpoint.config, Shard(rank, size))
        plans.append(make_plan(checkpoint, headers, blueprint, least_of(hardware, shares), options))
    memories = [plan.memory for plan in plans]
    return [replace(plan, memory=plan.memory.within(memories)) for plan in plans]


def fewest_ranks(checkpoint: Checkpoint, cards: Iterable[Hardware], options: EngineOptions) -> int:
    """1 if no number will do, so that a worker starts and says why."""
    if checkpoint.makes_embeddings:
        return 1
    taken = []
    for card in cards:
        taken.append(card)
        with suppress(StartupError):  # it does not fit, or this size does not divide it
            return len(plan_ranks(checkpoint, taken, options))
    return 1


if __name__ == "__main__":
    logging.disable()  # a worker says the same when it starts
    wanted = msgspec.json.decode(sys.stdin.read(), type=Wanted)
    visible = (find_hardware(f"cuda:{index}") for index in range(torch.cuda.device_count()))
    print(fewest_ranks(open_checkpoint(wanted.model, wanted.revision), visible, wanted.options))
