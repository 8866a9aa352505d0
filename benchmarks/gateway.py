"""What one gateway process costs, with a key, per-key limits, metrics and request logs on.

python -m benchmarks.gateway
"""

import asyncio
import time
from itertools import product

import psutil

from harness.cluster import Cluster, Gateway, Process, wait_for
from harness.streams import Stream, churn, read_all
from headrace.process import raise_open_file_limit

KEYS = """[bench]
key = "bench"
requests_per_minute = 1_000_000
tokens_per_minute = 1_000_000_000
concurrent_requests = 10_000
"""
KINDS_OF_KEY = {"key": "a key without limits", "bench": "a key with all three limits"}


def start(cluster: Cluster, *worker_flags: object) -> Gateway:
    (keys := cluster.folder / "keys.toml").write_text(KEYS)
    cluster.cheap_worker(*worker_flags)
    gateway = cluster.gateway("--keys-file", keys, "--max-queued", 10_000)
    gateway.await_workers(1)
    gateway.headers = {"Authorization": "Bearer bench"}
    asyncio.run(read_all(gateway, [Stream(1) for _ in range(8)]))
    return gateway


def cpu_s(process: Process) -> float:
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def resident_bytes(process: Process) -> int:
    return psutil.Process(process.pid).memory_info().rss


def timed(
    cluster: Cluster, gateway: Gateway, streams: list[Stream], at_once: int | None = None
) -> list[float]:
    """The CPU seconds that the gateway and Redis spend on some streams."""
    processes = gateway.process, cluster.redis
    before = list(map(cpu_s, processes))
    asyncio.run(read_all(gateway, streams, at_once))
    if not all(stream.intact for stream in streams):
        raise SystemExit("a stream was not intact")
    return [cpu_s(process) - spent for process, spent in zip(processes, before, strict=True)]


def chunks() -> None:
    """Slow enough that the gateway keeps up, so that each chunk is a write of its own."""
    with Cluster() as cluster:
        streams = [Stream(500) for _ in range(256)]
        gateway_s, redis_s = timed(cluster, start(cluster, "--step-ms", 30), streams)
    count = sum(stream.chunks for stream in streams)
    print(
        f"{count / gateway_s:,.0f} chunks a CPU-second; Redis {1e6 * redis_s / count:.2f} us a "
        "token"
    )


def requests() -> None:
    """A key's limits cost each request two more round trips to Redis."""
    with Cluster() as cluster:
        gateway = start(cluster, "--step-ms", 1)
        for (key, kind), at_once in product(KINDS_OF_KEY.items(), (1, 32)):
            gateway.headers = {"Authorization": f"Bearer {key}"}
            gateway_s, _ = timed(cluster, gateway, [Stream(1) for _ in range(2000)], at_once)
            print(f"{1e3 * gateway_s / 2000:.2f} ms of CPU a request, {at_once} at once, {kind}")


def open_streams(count: int = 4000) -> None:
    with Cluster() as cluster:
        gateway = start(
            cluster, "--step-ms", 500, "--max-sequences", count, "--step-tokens", 1 << 16
        )
        before, streams = resident_bytes(gateway.process), [Stream(40) for _ in range(count)]

        def measure() -> int:
            wait_for(lambda: all(len(stream.text) > 3 for stream in streams))
            return resident_bytes(gateway.process) - before

        async def together() -> int:
            return (await asyncio.gather(read_all(gateway, streams), asyncio.to_thread(measure)))[1]

        grown = asyncio.run(together())
    print(
        f"{sum(s.intact for s in streams)} of {count} streams intact, at "
        f"{grown / count / 1e3:.1f} KB each"
    )


def leftovers() -> None:
    with Cluster() as cluster:
        worker, gateway = cluster.cheap_worker("--step-ms", 1), cluster.gateway()
        gateway.await_workers(1)
        for done in range(2000, 12_001, 2000):
            asyncio.run(churn(gateway, 2000))
            time.sleep(0.5)
            megabytes = [resident_bytes(p) / 1e6 for p in (gateway.process, worker, cluster.redis)]
            print(
                "{:6} requests: gateway {:.1f} MB, worker {:.1f} MB, Redis {:.1f} MB".format(
                    done, *megabytes
                )
            )
        print("Redis holds", sorted(map(bytes.decode, cluster.client().keys())))


if __name__ == "__main__":
    raise_open_file_limit()
    for measurement in (chunks, requests, open_streams, leftovers):
        measurement()
