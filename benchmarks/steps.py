"""Where a step's time goes on the GPU, by kernel.

    python -m benchmarks.steps MODEL [--decodes 1,8,32,128] [--context 640] [--prefills 512,4096]
        [--prefixes 1,4] [--speculate]

From sm_90 on kernels overlap, so each is charged the time from the previous one's end to its own.
"""

import argparse
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count

import torch
from torch.profiler import ProfilerActivity, profile

from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import Engine, EngineOptions, Request
from headrace_workers.startup.loading import load_engine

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
    args = parser.parse_args()
    engine = load_engine(
        open_checkpoint(args.model), EngineOptions(speculate=args.speculate)
    ).engine
    for clients in numbers(args.decodes):
        decode(engine, clients, args.context)
    for prefixes in numbers(args.prefixes):
        decode(engine, 32, 4096, prefixes)
    for tokens in numbers(args.prefills):
        for prompts in (1, engine.limits.step_tokens // tokens):
            prefill(engine, tokens, prompts)


if __name__ == "__main__":
    main()
