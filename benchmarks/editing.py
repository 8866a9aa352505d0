"""What lookup gains on real text: a model is shown a file, and writes it again with a change.

The files are parts of Python's standard library. Each is run without speculation,
with it, and with the file as its prediction too, in turn and several times over.

    python -m benchmarks.editing [MODEL] [--device cpu] [--repeats 3]
"""

import argparse
import colorsys
import fnmatch
import inspect
import keyword
import statistics
import time
from collections import defaultdict
from dataclasses import replace

import msgspec

from headrace_queue.jobs import Chat, Job, Settings
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import Engine, EngineOptions, Request
from headrace_workers.startup.loading import load_engine
from headrace_workers.text.codec import Codec

EDITS = [
    (inspect.getsource(colorsys.rgb_to_hls), "rename maxc to largest"),
    (inspect.getsource(colorsys.hsv_to_rgb), "add type hints"),
    (inspect.getsource(fnmatch.filter), "rename result to matches"),
    (inspect.getsource(keyword).partition("kwlist = ")[2], "sort the words by length"),
]


def answer(engine: Engine, request: Request) -> tuple[list[int], float]:
    """Its tokens, and the seconds from the first to the last."""
    engine.add(request)
    tokens, first_s = [], 0.0
    while engine.busy:
        for output in engine.step():
            first_s = first_s or time.perf_counter()
            tokens += output.tokens
    return tokens, time.perf_counter() - first_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    options, codec = EngineOptions(args.device, cache_tokens=8192), Codec(checkpoint)
    plain, drafting = (
        load_engine(checkpoint, replace(options, speculate=on)).engine for on in (False, True)
    )
    setups = {"off": plain, "lookup": drafting, "prediction": drafting}
    rates, texts = defaultdict(list), defaultdict(list)
    for _ in range(args.repeats):
        for name, engine in setups.items():
            before, tokens, seconds = engine.load, 0, 0.0
            for code, change in EDITS:
                asked = f"```python\n{code}```\nWrite this code again in full, but {change}."
                messages = msgspec.json.encode([{"role": "user", "content": asked}])
                chat = Chat(messages, prediction=code if name == "prediction" else "")
                job = Job("edit", chat, Settings(max_tokens=256, temperature=0), 0)
                text, own_s = answer(engine, codec.prepare(job, job.id, engine.limits).request)
                texts[name].append(text)
                tokens, seconds = tokens + len(text) - 1, seconds + own_s
            rates[name].append(tokens / seconds)
            drafted = engine.load.drafted_tokens - before.drafted_tokens
            accepted = engine.load.accepted_tokens - before.accepted_tokens
            print(f"{name:10} {tokens} tokens, {accepted} of {drafted} drafts right", flush=True)
    for name, own in rates.items():
        same = "the same text" if texts[name] == texts["off"] else "other text"
        spread = f"{min(own):.1f} to {max(own):.1f}"
        print(f"{name:10} {statistics.median(own):.1f} tokens a second ({spread}), {same}")


if __name__ == "__main__":
    main()
