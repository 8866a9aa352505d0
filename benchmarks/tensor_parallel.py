"""One model on one GPU, split across several, and as a copy on each, under `load.py`.

    python -m benchmarks.tensor_parallel SCRATCH_FOLDER [--model llama-8b-fp8] [--size 2]

`--model` is one of `make_model.py`'s, which is written to the folder if need be, or else anything
that `headrace serve` takes. Other flags go to the server. A layout that cannot start, as when the
model does not fit on one card, is reported and left out.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import serving
from benchmarks.shapes import MODELS
from harness.cluster import Cluster, wait_for
from headrace.devices import count_gpus

_START_TIMEOUT_S = 3600  # it may have to download the model


def measure(
    model: Path, ranks: int, copies: int, workloads: list[str], flags: list[str]
) -> dict[str, str]:
    """A cell of the table for each workload."""
    count = ranks * copies
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    gpus = ",".join(visible.split(",")[:count])
    with Cluster(None) as cluster:
        gateway = cluster.start_serve(
            model, "-tp", ranks, "--speculate", "off", *flags, key=None, CUDA_VISIBLE_DEVICES=gpus
        )
        server = gateway.process
        wait_for(
            lambda: server.poll() is not None or len(gateway.workers()) == copies, _START_TIMEOUT_S
        )
        if server.poll() is not None:
            print(server.log[server.log.rfind("Error: ") :], file=sys.stderr)
            return dict.fromkeys(workloads, "did not start")
        print("Serving on", [card["device"] for card in gateway.workers()], file=sys.stderr)
        cells = {}
        for name in workloads:
            figures = serving.run(gateway, model, name)
            cells[name] = f"{figures['tokens_s']:,.0f} tok/s, {figures['tpot_ms']:.1f} ms a token"
        return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="llama-8b-fp8")
    parser.add_argument("--size", type=int, default=2)
    parser.add_argument("--workloads", default="c1,c32,c128,prefill")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args, flags = parser.parse_known_args()
    if args.device == "cuda" and (gpus := count_gpus()) < args.size:
        parser.error(f"--size {args.size} needs as many GPUs, and the driver shows {gpus}.")
    model = args.folder.absolute() / args.model if args.model in MODELS else Path(args.model)
    if args.model in MODELS:
        serving.write_if_absent(args.model, model)

    layouts = {"One rank": (1, 1), f"{args.size} ranks": (args.size, 1)}
    if args.device == "cuda":
        layouts[f"{args.size} copies"] = 1, args.size
    workloads, flags = args.workloads.split(","), ["--device", args.device, *flags]
    columns = [measure(model, *layout, workloads, flags) for layout in layouts.values()]
    rows = [["Workload", *layouts], ["---"] * (1 + len(layouts))]
    rows += [[name, *(column[name] for column in columns)] for name in workloads]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
