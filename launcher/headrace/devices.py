"""Dividing a machine's devices into workers, with one device for each of a worker's ranks."""

import logging
import subprocess
import sys
from dataclasses import replace
from typing import TypeVar

import msgspec

from headrace.options import ModelFlags
from headrace.process import CommandFailed
from headrace.roles import engine_options
from headrace_workers.startup.sizes import Wanted

log = logging.getLogger(__name__)

Flags = TypeVar("Flags", bound=ModelFlags)

# Asks the driver, which is quick, where importing torch takes seconds.
_COUNT_GPUS = (
    "from cuda.bindings import driver as d; d.cuInit(0); print(d.cuDeviceGetCount()[1] or 0)"
)


def size_given(flags: ModelFlags) -> int | None:
    """The number of ranks in a worker, if the flags state it."""
    sizes = {}
    if flags.tensor_parallel_size:
        sizes[f"--tensor-parallel-size {flags.tensor_parallel_size}"] = flags.tensor_parallel_size
    if flags.sharded == "false":
        sizes["--sharded false"] = 1
    if flags.device not in (None, "cpu", "cuda"):
        sizes[f"--device {flags.device}"] = len(rank_devices(flags))
    if len(set(sizes.values())) > 1:
        raise CommandFailed(
            f"{' and '.join(sizes)} ask for different numbers of ranks. Leave one out, or give "
            "--device a device for each rank, as in cuda:2,cuda:3."
        )
    size = next(iter(sizes.values()), None)
    if size == 1 and flags.sharded == "true":
        raise CommandFailed(f"--sharded true and {next(iter(sizes))} contradict. Leave one out.")
    return size


def rank_devices(flags: ModelFlags) -> list[str | None]:
    return [*flags.device.split(",")] if flags.device else [None]


def divide_devices(model: str, flags: Flags) -> list[Flags]:
    """The flags of each worker that the devices can hold. Their `device` lists one for each rank.

    With one GPU or none, a lone rank chooses, and can say why it fell back to the CPU.
    """
    size = size_given(flags)
    if flags.device not in (None, "cpu", "cuda"):
        return [replace(flags, tensor_parallel_size=size)]
    gpus = 0 if flags.device == "cpu" else count_gpus()
    if size is None and flags.sharded == "true":
        if gpus < 2:
            raise CommandFailed(
                f"--sharded true splits a model over all the GPUs, and found {gpus}. Leave it out."
            )
        size = gpus
    size = size or (_fewest_gpus(model, flags) if gpus > 1 else 1)
    flags = replace(flags, tensor_parallel_size=size)
    if size == 1 and gpus < 2:
        return [flags]
    if flags.device == "cpu":
        return [replace(flags, device=",".join(["cpu"] * size))]
    if size > gpus:
        raise CommandFailed(
            f"--tensor-parallel-size {size} needs {size} GPUs, and the driver shows {gpus}. Lower "
            "it, check CUDA_VISIBLE_DEVICES, or give --device cpu."
        )
    names = [f"cuda:{index}" for index in range(gpus)]
    if gpus % size:
        log.info("Workers of %d GPUs leave %s unused.", size, ", ".join(names[-(gpus % size) :]))
    firsts = range(0, gpus - size + 1, size)
    return [replace(flags, device=",".join(names[first : first + size])) for first in firsts]


def count_gpus() -> int:
    return _ask_python("-c", _COUNT_GPUS) or 0


def _fewest_gpus(model: str, flags: ModelFlags) -> int:
    """If the model cannot be planned at all, the worker will say why."""
    log.info("Finding how many GPUs %s needs. --tensor-parallel-size skips this.", model)
    wanted = msgspec.json.encode(Wanted(model, flags.revision, engine_options(flags)))
    size = _ask_python("-m", "headrace_workers.startup.splitting", question=wanted) or 1
    if size > 1:
        log.info(
            "%s does not fit on one GPU, so a worker takes %d, the fewest on which it does. "
            "--tensor-parallel-size chooses another number.",
            model,
            size,
        )
    return size


def _ask_python(*arguments: str, question: bytes = b"") -> int | None:
    """In a process of its own, whose hold on the GPUs ends with it."""
    result = subprocess.run([sys.executable, "-P", *arguments], input=question, capture_output=True)
    log.debug("%s", result.stderr.decode(errors="replace"))
    return int(result.stdout) if result.stdout.strip().isdigit() else None
