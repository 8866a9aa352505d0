"""Faults to strike a pool with: real processes and real Redis, and two cheap workers."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from harness.cluster import HEADRACE, Cluster, Gateway, Process, wait_for
from harness.streams import Stream, read_all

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
