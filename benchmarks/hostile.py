"""64 streams of one key, beside each kind of hostile request from another. It needs Linux.

Each is sent at its limit and at ten times that, to a gateway and a cheap worker whose memory is
capped. A stall is the longest wait for a token, the first included.

    python -m benchmarks.hostile [KIND ...]
"""

import asyncio
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import httpx

from harness.batches import ended, submit
from harness.cluster import Cluster, Gateway
from harness.hostile import HOSTILE
from harness.streams import Stream, keep_reading, session

BYSTANDERS = 64
MEMORY_CAP_BYTES = 3 << 30
REDIS_CAP_BYTES = 512 << 20


def post(cluster: Cluster, gateway: Gateway, route: str, body: bytes) -> Callable[[], str]:
    """curl sends it, so that this process has only the bystanders to attend to."""
    path = cluster.folder / "body.json"
    path.write_bytes(body)
    command = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    command += ["-H", f"Authorization: Bearer {gateway.key}", "--data-binary", f"@{path}"]
    command.append(f"{gateway.url}/v1/{route}")
    return lambda: subprocess.run(command, capture_output=True, text=True).stdout


def run_batch(gateway: Gateway, line: bytes) -> str:
    try:
        batch = ended(gateway, submit(gateway, line, "/v1/chat/completions"))
    except httpx.HTTPStatusError as refusal:  # the largest line is more than a file may hold
        return str(refusal.response.status_code)
    return "failed" if batch["errors"] or batch["request_counts"]["failed"] else "answered"


async def beside_bystanders(
    gateway: Gateway, attack: Callable[[], str]
) -> tuple[str, float, list[Stream]]:
    async def timed() -> tuple[str, float]:
        await asyncio.sleep(0.5)
        started_s = time.monotonic()
        return await asyncio.to_thread(attack), time.monotonic() - started_s

    attacking = asyncio.create_task(timed())
    async with session(gateway, "bystander") as http:
        streams = await keep_reading(
            http, BYSTANDERS, lambda: Stream(random.randint(50, 150)), attacking.done
        )
    return *attacking.result(), streams


def main() -> None:
    with Cluster() as cluster:
        cluster.client().config_set("maxmemory", REDIS_CAP_BYTES)
        worker = cluster.cheap_worker()
        gateway = cluster.gateway("--keys-file", cluster.keys_file(bystander=1))
        processes = worker, gateway.process, cluster.redis
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES,) * 2)
        gateway.await_workers(1)

        def attack_of(kind: str, times: int) -> Callable[[], str]:
            if kind != "batch line":
                return post(cluster, gateway, HOSTILE[kind].route, HOSTILE[kind].body(times))
            line = b'{"custom_id":"0","method":"POST","url":"/v1/chat/completions","body":%b}'
            return partial(run_batch, gateway, line % HOSTILE["invalid parts"].body(times))

        lost, longest_stall_s = 0, 0.0
        for kind in sys.argv[1:] or [*HOSTILE, "batch line"]:
            for times in (1, 10):
                attack = attack_of(kind, times)
                status, seconds, streams = asyncio.run(beside_bystanders(gateway, attack))
                intact = sum(stream.intact for stream in streams)
                longest_stall_s = max(longest_stall_s, *(s.longest_stall_s for s in streams))
                lost += len(streams) - intact
                print(
                    f"{kind:22} x{times:<2} {status:6} in {seconds:4.1f} s;  intact "
                    f"{intact}/{len(streams)}, longest stall "
                    f"{max(stream.longest_stall_s for stream in streams):.2f} s",
                    flush=True,
                )
        dead = sum(process.poll() is not None for process in processes)
        resumed = gateway.metric("headrace_resumed_jobs_total")
        print(f"{dead} processes died, {lost} streams were lost, {resumed:.0f} jobs were resumed")
    sys.exit(bool(dead or lost or longest_stall_s >= 1))


if __name__ == "__main__":
    main()
