"""The whole server under `load.py`: gateway and real Redis, with and without speculation.

    python -m benchmarks.serving SCRATCH_FOLDER [--models qwen-27b,llama-8b-gptq] [--repeats 3]
        [--workloads c1 prefill]

Writes the checkpoints there if need be (110 GB for all). Each figure is the median of `--repeats`,
and replaces the last in results.json beside this file, from which `report.py` makes tables.
The first start has default flags and an empty kernel cache. The second has `--speculate off`.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks import load, report
from harness.cluster import Cluster, Gateway

LONG_PROMPT = 100_000
WORKLOADS = sorted({n for s in report.SUBJECTS.values() for n in s.goals | s.speculating_goals})
Figures = dict[str, dict[str, float]]  # by workload


def write_if_absent(name: str, folder: Path, layers: int | None = None) -> None:
    """In a process of its own, which gives the GPU's memory back."""
    if not folder.exists():
        command = [sys.executable, "-m", "benchmarks.make_model", name, folder]
        subprocess.run(command + (["--layers", str(layers)] if layers else []), check=True)


def run(gateway: Gateway, model: Path | str, name: str) -> dict[str, float]:
    workload, _, sampled = name.partition(", ")
    sampling = {"temperature": 0.7, "top_p": 0.9} if sampled else {"temperature": 0.0, "top_p": 1.0}
    options = argparse.Namespace(base_url=f"{gateway.url}/v1", model=str(model), **sampling)
    figures = asyncio.run(load.measure(options, load.WORKLOADS[workload]))
    return figures | {"tokens_s": figures["prompt_tok_s" if name == "prefill" else "output_tok_s"]}


def answer_long_prompt(gateway: Gateway, model: Path) -> float:
    """The seconds that it takes. The model must be one that counts, and must count rightly."""
    prompt = random.choices(range(1000, 30_000), k=LONG_PROMPT)
    body = {"model": str(model), "prompt": prompt, "max_tokens": 32, "temperature": 0}
    started_s = time.monotonic()
    reply = gateway.http.post("/v1/completions", json=body).raise_for_status().json()
    seconds = time.monotonic() - started_s
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    expected = tokenizer.decode(list(range(prompt[-1] + 1, prompt[-1] + 33)))
    if reply["choices"][0]["text"] != expected:
        raise SystemExit(f"expected {expected!r}, but the reply was {reply}")
    return round(seconds, 1)


def run_all(gateway: Gateway, model: Path, names: Iterable[str], repeats: int) -> Figures:
    workloads = {}
    for name in names:
        runs = [run(gateway, model, name) for _ in range(repeats)]
        medians = {key: round(statistics.median(r[key] for r in runs), 2) for key in runs[0]}
        workloads[name] = medians | {"runs": repeats}
        print(model.name, name, *(f"{r['tokens_s']:.0f}" for r in runs), flush=True)
    return workloads


def measure(model: Path, found: dict[str, Any], chosen: list[str] | None, repeats: int) -> None:
    """Updates `found`, the model's part of results.json."""
    subject, ready_s = report.SUBJECTS[model.name], []

    def figures(gateway: Gateway, kind: str, names: Iterable[str]) -> None:
        names = [name for name in names if not chosen or name in chosen]
        found[kind] = found.get(kind, {}) | run_all(gateway, model, names, repeats)

    with Cluster(None) as cluster:

        def start(*flags: str) -> Gateway:
            started_s, cache = time.monotonic(), str(cluster.folder / "cache")
            gateway = cluster.serve(model, *flags, key=None, HEADRACE_CACHE_DIR=cache)
            ready_s.append(round(time.monotonic() - started_s, 1))
            (card,) = gateway.workers()
            print(
                model.name, *flags, f"ready in {ready_s[-1]} s:", card["phase_seconds"], flush=True
            )
            return gateway

        gateway = start()
        (card,) = gateway.workers()
        if found.get("device") != card["device"]:  # figures from two kinds of card must not mix
            found.clear()
        found |= {"device": card["device"], "weight_bytes": card["weight_bytes"]}
        figures(gateway, "speculating", subject.goals | subject.speculating_goals)
        if subject.counts and not chosen:
            found["long_prompt_s"] = answer_long_prompt(gateway, model)
            print(model.name, f"counted on from {LONG_PROMPT:,} tokens", flush=True)
        gateway.process.terminate()
        gateway.process.wait()
        figures(start("--speculate", "off"), "workloads", subject.goals)
    found["ready_s"] = ready_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default=",".join(report.SUBJECTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="measure only these")
    args = parser.parse_args()
    results = json.loads(report.RESULTS.read_text())
    for name in args.models.split(","):
        model = args.folder / name
        write_if_absent(name, model)
        measure(model, results.setdefault(name, {}), args.workloads, args.repeats)
        report.RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
