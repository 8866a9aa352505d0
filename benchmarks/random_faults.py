"""Strike a pool of three cheap workers with one random fault after another, which may overlap.

32 clients keep streams going. For the second half of the faults, three more keep sending prompts
that take 4 s to prefill.

    python -m benchmarks.random_faults [--faults 300] [--seed 0]
"""

import argparse
import asyncio
import random
import sys
import threading
import time
from collections import Counter

from harness.cluster import Cluster, Gateway, wait_for
from harness.faults import FAULTS, Scene
from harness.streams import Stream, keep_reading, session

KINDS = [kind for kind in FAULTS if kind not in ("killed-on-claim", "sentinel-failover")]
WORKER_FLAGS = "--step-tokens", 256, "--token-us", 160
LONG_PROMPT_TOKENS = 20_000


class Striker:
    def __init__(self, cluster: Cluster, gateway: Gateway, seed: int) -> None:
        self.struck: Counter[str] = Counter()
        self._cluster, self._gateway, self._chance = cluster, gateway, random.Random(seed)
        self._workers = [cluster.cheap_worker(*WORKER_FLAGS) for _ in range(3)]

    def strike(self, count: int) -> None:
        for _ in range(count):
            time.sleep(self._chance.uniform(0.3, 1.7))
            kind, place = self._chance.choice(KINDS), self._chance.randrange(len(self._workers))
            scene = Scene(self._cluster, self._gateway, self._workers[place])
            wait_for(lambda worker=scene.worker: "serves cheap" in worker.log)
            if kind == "worker-frozen":
                threading.Thread(target=FAULTS[kind], args=[scene]).start()
            else:
                FAULTS[kind](scene)
            if kind in ("worker-killed", "worker-drained"):
                self._workers[place] = self._cluster.cheap_worker(*WORKER_FLAGS)
            self.struck[kind] += 1


def long_stream() -> Stream:
    return Stream(5, random.choices(range(3, 500), k=LONG_PROMPT_TOKENS))


async def run_half(gateway: Gateway, striker: Striker, faults: int, long_clients: int) -> int:
    striking = asyncio.create_task(asyncio.to_thread(striker.strike, faults))
    async with session(gateway) as http:
        short, long = await asyncio.gather(
            keep_reading(http, 32, lambda: Stream(200), striking.done),
            keep_reading(http, long_clients, long_stream, striking.done),
        )
    await striking
    lost = sum(not stream.intact for stream in short + long)
    print(f"{faults} faults: {len(short)} short and {len(long)} long requests, {lost} lost")
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with Cluster() as cluster:
        gateway = cluster.gateway()
        striker = Striker(cluster, gateway, args.seed)
        gateway.await_workers(3)
        lost = sum(
            asyncio.run(run_half(gateway, striker, args.faults // 2, long_clients))
            for long_clients in (0, 3)
        )
        resumed = gateway.metric("headrace_resumed_jobs_total")
        print(f"{dict(striker.struck)}; {resumed:.0f} jobs were resumed")
        for line in gateway.process.log.splitlines():
            if "error=" in line:
                print(line)
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
