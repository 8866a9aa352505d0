"""The whole server under `load.py`, on the 8B checkpoints: gateway, real Redis, default flags.

    python -m benchmarks.serving SCRATCH_FOLDER [--formats gptq,bf16]

Writes the checkpoints there if need be (22 GB), then results.json beside this file, and the table
and plot through `report.py`. A figure within 5% of its target is the median of three runs.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import load, report
from harness.cluster import Cluster, Gateway


def run(gateway: Gateway, model: Path, name: str) -> dict[str, float]:
    workload, _, sampled = name.partition(", ")
    sampling = {"temperature": 0.7, "top_p": 0.9} if sampled else {"temperature": 0.0, "top_p": 1.0}
    options = argparse.Namespace(base_url=f"{gateway.url}/v1", model=str(model), **sampling)
    figures = asyncio.run(load.measure(options, load.WORKLOADS[workload]))
    return figures | {"tokens_s": figures["prompt_tok_s" if name == "prefill" else "output_tok_s"]}


def measure(model: Path, kind: str) -> dict[str, object]:
    with Cluster(None) as cluster:

        def start() -> tuple[Gateway, float]:
            started_s = time.monotonic()
            gateway = cluster.serve(
                model, key=None, HEADRACE_CACHE_DIR=str(cluster.folder / "cache")
            )
            return gateway, round(time.monotonic() - started_s, 1)

        gateway, cold_s = start()
        (card,), workloads = gateway.workers(), {}
        for name, goals in report.GOALS.items():
            runs = [run(gateway, model, name)]
            if abs(runs[0]["tokens_s"] / goals[kind].target - 1) < 0.05:
                runs += [run(gateway, model, name) for _ in range(2)]
            workloads[name] = {
                key: round(statistics.median(r[key] for r in runs), 2) for key in runs[0]
            }
            print(kind, name, workloads[name], f"median of {len(runs)}", flush=True)
        gateway.process.terminate()
        gateway.process.wait()
        ready_s = [cold_s, start()[1]]
    return {
        "device": card["device"],
        "weight_bytes": card["weight_bytes"],
        "ready_s": ready_s,
        "workloads": workloads,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--formats", default="gptq,bf16")
    args = parser.parse_args()
    results = json.loads(report.RESULTS.read_text()) if report.RESULTS.exists() else {}
    for kind in args.formats.split(","):
        if not (model := args.folder / kind).exists():
            maker = [sys.executable, "-m", "benchmarks.make_checkpoint"]
            subprocess.run([*maker, model, "--format", kind], check=True)
        results[kind] = measure(model, kind)
        report.RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    report.main()


if __name__ == "__main__":
    main()
