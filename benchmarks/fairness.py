"""One key's wait for its first token, while another key keeps 2,000 requests queued.

The worker is the cheap one, with 8 slots and 10 ms steps.

    python -m benchmarks.fairness
"""

import asyncio
import random
import statistics
import time

import aiohttp

from harness.cluster import Cluster, Gateway, wait_for
from harness.streams import Stream, keep_reading, session
from headrace.process import raise_open_file_limit

BACKLOG = 2000
SAMPLES = 30
# The prompt and output tokens of each request in the backlog.
LOADS = {"long answers": (24, 50), "long prompts": (8000, 2)}


async def first_tokens_s(http: aiohttp.ClientSession) -> list[float]:
    streams = [Stream(5) for _ in range(SAMPLES)]
    for stream in streams:
        await asyncio.sleep(random.uniform(0, 0.3))
        await stream.read(http)
    if not all(stream.intact for stream in streams):
        raise SystemExit("a stream was not intact")
    return [stream.first_token_s for stream in streams]


async def measure(gateway: Gateway, name: str, prompt_tokens: int, output_tokens: int) -> None:
    common = random.choices(range(3, 500), k=prompt_tokens - 4)

    def heavy_stream() -> Stream:
        return Stream(output_tokens, random.choices(range(3, 500), k=4) + common)

    async with session(gateway, "light") as light, session(gateway, "heavy") as heavy:
        idle = await first_tokens_s(light)
        started_s = time.monotonic()
        await heavy_stream().read(heavy)
        request_s = time.monotonic() - started_s

        backlog = asyncio.create_task(
            keep_reading(heavy, BACKLOG + 32, heavy_stream, over=lambda: False)
        )
        await asyncio.to_thread(wait_for, lambda: gateway.models()[0]["queued"] >= BACKLOG)
        busy = await first_tokens_s(light)
        backlog.cancel()
    print(
        f"{name}: one request takes {request_s:.2f} s. The other key's first token, median and "
        f"longest: {statistics.median(idle):.2f} and {max(idle):.2f} s on an idle pool, "
        f"{statistics.median(busy):.2f} and {max(busy):.2f} s beside the backlog"
    )


def main() -> None:
    raise_open_file_limit()
    for name, tokens in LOADS.items():
        with Cluster() as cluster:
            cluster.cheap_worker("--max-sequences", 8, "--token-us", 50)
            gateway = cluster.gateway("--keys-file", cluster.keys_file(light=1, heavy=1))
            gateway.await_workers(1)
            asyncio.run(measure(gateway, name, *tokens))


if __name__ == "__main__":
    main()
