"""The whole server under `load.py`, on an 8B checkpoint: gateway, real Redis, default flags.

    python -m benchmarks.serving FOLDER [--format gptq] [--workloads c1,c32] [--json FILE]

The checkpoint is written to FOLDER if it is not there. Further flags go to `load.py`.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cluster import Cluster

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", choices=["gptq", "bf16"], default="gptq")
    args, rest = parser.parse_known_args()
    if not args.folder.exists():
        subprocess.run(
            [sys.executable, HERE / "make_checkpoint.py", args.folder, "--format", args.format],
            check=True,
        )

    with Cluster(None) as cluster:
        started_s = time.monotonic()
        gateway = cluster.serve(
            args.folder, key=None, HEADRACE_CACHE_DIR=str(cluster.folder / "cache")
        )
        (card,) = gateway.workers()
        print(gateway.process.log.splitlines()[0])
        print(
            f"Ready in {time.monotonic() - started_s:.1f} s with an empty kernel cache, on "
            f"{card['device']}. The weights take {card['weight_bytes'] / 1e9:.2f} GB.",
            flush=True,
        )
        load = [
            sys.executable,
            HERE / "load.py",
            "--base-url",
            f"{gateway.url}/v1",
            "--model",
            args.folder,
        ]
        subprocess.run(load + rest, check=True)


if __name__ == "__main__":
    main()
