"""Where a step's time goes on the GPU, by kernel.

    python -m benchmarks.steps MODEL [--decodes 1,8,32,128] [--context 640] [--prefills 512,4096]
        [--prefixes 1,4] [--speculate] [--share 2] [--layers 80] [--max-sequences 32]

From sm_90 on kernels overlap, so each is charged the time from the previous one's end to its own.

`--share` times the first rank of so many, alone. That leaves out all communication, so it is an
upper bound on the speed of the whole. `--layers` repeats the stored layers, each in memory of its
own, so that a large model of identical layers need not be written in full.
"""

import argparse
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.checkpoint.store import TensorStore
from headrace_workers.engine.interface import Engine, EngineOptions, Request
from headrace_workers.model.shard import Shard
from headrace_workers.startup import loading
from headrace_workers.startup.planning import read_blueprint

DECODE_STEPS = 16
SETTLING_STEPS = 32  # in which speculation finds its length
_ids = map(str, count())


def add(engine: Engine, prompt_tokens: int, max_tokens: int, prefix: Sequence[int] = ()) -> str:
    prompt = [*prefix, *random.choices(range(1000, 30_000), k=prompt_tokens - len(prefix))]
    request = Request(next(_ids), prompt, max_tokens)
    engine.add(request)
    return request.id


def report(title: str, engine: Engine, steps: int) -> None:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            engine.step()
        torch.cuda.synchronize()
    kernels = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    times_us, last_end_us = Counter[str](), kernels[0].time_range.start
    for kernel in kernels:
        name = re.sub(r"^void |[<(].*", "", kernel.name)[-32:]
        times_us[name] += (kernel.time_range.end - last_end_us) / steps
        last_end_us = kernel.time_range.end
    parts = ", ".join(f"{name} {us:.0f}" for name, us in times_us.most_common(14))
    print(f"{title}: {times_us.total():.0f} us a step: {parts}", flush=True)


def decode(engine: Engine, clients: int, context: int, prefixes: int = 0) -> None:
    shared = [[number] * (context - 128) for number in range(prefixes)] or [[]]
    names = [add(engine, context, 2000, shared[n % len(shared)]) for n in range(clients)]
    while len(engine.step()) < clients:
        pass
    for _ in range(SETTLING_STEPS):
        engine.step()
    started_s = time.perf_counter()
    tokens = sum(len(output.tokens) for _ in range(DECODE_STEPS) for output in engine.step())
    seconds = time.perf_counter() - started_s
    title = f"{clients} decodes at {context}" + f" on {prefixes} prefixes" * bool(prefixes)
    gain = tokens / clients / DECODE_STEPS
    report(
        f"{title}, {gain:.2f} tokens each, {tokens / seconds:.0f} a second", engine, DECODE_STEPS
    )
    for name in names:
        engine.cancel(name)
    drain(engine)


def prefill(engine: Engine, prompt_tokens: int, prompts: int) -> None:
    for _ in range(prompts):
        add(engine, prompt_tokens, 1)
    report(f"{prompts} prefills of {prompt_tokens}", engine, 1)
    drain(engine)


def drain(engine: Engine) -> None:
    while engine.busy:
        engine.step()


def with_layers(folder: Path, layers: int) -> Checkpoint:
    checkpoint = FolderCheckpoint(folder)
    stored, tensors = checkpoint.config.size("num_hidden_layers"), {}
    for name, tensor in checkpoint.tensors.tensors.items():
        match = re.fullmatch(r"(model\.layers)\.(\d+)\.(.*)", name)
        if match is None:
            tensors[name] = tensor
            continue
        for index in range(int(match[2]), layers, stored):
            tensors[f"{match[1]}.{index}.{match[3]}"] = tensor
    checkpoint.config = checkpoint.config.with_values(num_hidden_layers=layers)
    checkpoint.tensors = TensorStore(tensors)
    return checkpoint


def load_share(checkpoint: Checkpoint, options: EngineOptions, ranks: int) -> Engine:
    """The first rank's, which is never smaller than another's."""
    started_s = time.perf_counter()
    blueprint = read_blueprint(checkpoint.config, Shard(0, ranks))
    with mock.patch.object(loading, "read_blueprint", return_value=blueprint):
        loaded = loading.load_engine(checkpoint, options)
    seconds, gigabytes = time.perf_counter() - started_s, loaded.weight_bytes / 1e9
    print(f"Rank 0 of {ranks}: {gigabytes:.2f} GB of weights, ready in {seconds:.0f} s", flush=True)
    return loaded.engine


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--decodes", default="1,8,32,128")
    parser.add_argument("--context", type=int, default=640)
    parser.add_argument("--prefills", default="512,4096")
    parser.add_argument("--prefixes", default="", help="how many 32 decodes have in common")
    parser.add_argument("--speculate", action="store_true")
    parser.add_argument("--share", type=int, default=1, help="time one of this many ranks")
    parser.add_argument("--layers", type=int, help="repeat a folder's layers to this many")
    parser.add_argument("--max-sequences", type=int, help="fewer make for a shorter warm-up")
    args = parser.parse_args()
    if args.layers:
        checkpoint = with_layers(Path(args.model), args.layers)
    else:
        checkpoint = open_checkpoint(args.model)
    options = EngineOptions(speculate=args.speculate, max_sequences=args.max_sequences)
    engine = load_share(checkpoint, options, args.share)
    for clients in numbers(args.decodes):
        decode(engine, clients, args.context)
    for prefixes in numbers(args.prefixes):
        decode(engine, 32, 4096, prefixes)
    for tokens in numbers(args.prefills):
        for prompts in (1, engine.limits.step_tokens // tokens):
            prefill(engine, tokens, prompts)


if __name__ == "__main__":
    main()
