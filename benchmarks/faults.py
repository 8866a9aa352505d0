"""Break one thing under many streams, and see whether a client could tell.

Real processes and real Redis; two cheap workers at 10 ms a step.

    python -m benchmarks.faults [--streams 128] [--faults worker-killed,...] [--no-recovery]
"""

import argparse
import asyncio
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.cluster import HEADRACE, Cluster, Gateway, Process, wait_for
from benchmarks.streams import Stream, read_all

# A gateway that carries on where it would have queued a job again.
WITHOUT_RECOVERY = """
from headrace.cli import main
from headrace_queue.dispatcher import Dispatcher
Dispatcher._retry = lambda self, flight, reason: self._fail(flight, 503, reason, "no recovery")
main()
"""


@dataclass
class Scene:
    cluster: Cluster
    gateway: Gateway
    worker: Process


@dataclass(frozen=True)
class Outcome:
    intact: int
    resumed: int
    longest_stall_s: float


def freeze(process: Process) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(3)
    process.send_signal(signal.SIGCONT)


def restart_redis(scene: Scene) -> None:
    scene.cluster.redis.crash()
    scene.cluster.start_redis()


FAULTS: dict[str, Callable[[Scene], object]] = {
    "worker-killed": lambda scene: scene.worker.kill(),
    "worker-drained": lambda scene: scene.worker.terminate(),
    "worker-frozen": lambda scene: freeze(scene.worker),
    "killed-on-claim": lambda scene: scene.worker.wait(10),  # it does that itself
    "subscriptions-cut": lambda scene: scene.cluster.client().client_kill_filter(_type="pubsub"),
    "redis-restarted": restart_redis,
    "sentinel-failover": lambda scene: scene.cluster.redis.kill(),
    "gateway-frozen": lambda scene: freeze(scene.gateway.process),
}


def run(fault: str, count: int, tokens: int = 500, recovery: bool = True) -> Outcome:
    with Cluster("sentinel" if fault == "sentinel-failover" else "redis") as cluster:
        at_claim = fault == "killed-on-claim"
        worker = cluster.cheap_worker(*["--die-on-claim"] * at_claim)
        cluster.cheap_worker()
        gateway = cluster.gateway(
            program=HEADRACE if recovery else [sys.executable, "-c", WITHOUT_RECOVERY]
        )
        gateway.await_workers(2)
        streams = [Stream(tokens) for _ in range(count)]

        def strike() -> None:
            if not at_claim:
                wait_for(lambda: all(len(stream.text) > 10 for stream in streams))
                for stream in streams:
                    stream.longest_stall_s = 0
            FAULTS[fault](Scene(cluster, gateway, worker))

        async def together() -> None:
            await asyncio.gather(read_all(gateway, streams), asyncio.to_thread(strike))

        asyncio.run(together())
        return Outcome(
            intact=sum(stream.intact for stream in streams),
            resumed=int(gateway.metric("headrace_resumed_jobs_total")),
            longest_stall_s=max(stream.longest_stall_s for stream in streams),
        )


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
