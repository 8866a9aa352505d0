"""Break one thing under many streams, and see whether a client could tell.

Real processes and real Redis; two cheap workers at 10 ms a step.

    python -m benchmarks.faults [--streams 128] [--faults worker-killed,...] [--no-recovery]
"""

import argparse
import sys

from harness.faults import FAULTS, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--faults", default=",".join(FAULTS))
    parser.add_argument("--no-recovery", action="store_true", help="to see that this can fail")
    args = parser.parse_args()
    broken = 0
    for fault in args.faults.split(","):
        outcome = run(fault, args.streams, recovery=not args.no_recovery)
        broken += args.streams - outcome.intact
        print(
            f"{fault:18} intact {outcome.intact}/{args.streams}  resumed {outcome.resumed:3}  "
            f"longest stall {outcome.longest_stall_s:.2f} s",
            flush=True,
        )
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
