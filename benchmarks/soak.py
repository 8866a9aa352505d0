"""Mixed load with cancels, on a cache small enough to force preemption.

python -m benchmarks.soak MODEL [--seconds 180]
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

import aiohttp

from harness.cluster import Cluster, Gateway
from harness.streams import session

PREFIXES = [random.choices(range(3, 500), k=length) for length in (0, 0, 100, 900)]


async def one_request(http: aiohttp.ClientSession, model: str) -> str:
    wanted, choices = random.choice([1, 20, 200, 600]), random.choice([1, 1, 1, 2])
    body = {
        "model": model,
        "prompt": random.choice(PREFIXES)
        + random.choices(range(3, 500), k=random.choice([1, 30, 400])),
        "max_tokens": wanted,
        "n": choices,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body |= random.choice(
        [
            {"temperature": 0},
            {"top_p": 0.9},
            {"top_k": 40, "frequency_penalty": 1},
            {"logprobs": 2, "echo": True},
        ]
    )
    try:
        async with asyncio.timeout(random.uniform(0, 2) if random.random() < 0.25 else None):
            async with http.post("/v1/completions", json=body) as reply:
                events = (await reply.read()).split(b"\n\n")
    except TimeoutError:
        return "cancelled"
    whole = events[-2:] == [b"data: [DONE]", b""]
    return (
        "finished"
        if whole and json.loads(events[-3][6:])["usage"]["completion_tokens"] == wanted * choices
        else "failed"
    )


async def drive(gateway: Gateway, model: str, seconds: float) -> Counter[str]:
    outcomes, end_s = Counter[str](), time.monotonic() + seconds

    async def client() -> None:
        while time.monotonic() < end_s:
            outcomes.update([await one_request(http, model)])

    async with session(gateway) as http:
        await asyncio.gather(*(client() for _ in range(48)))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=180)
    args = parser.parse_args()
    with Cluster(None) as cluster:
        gateway = cluster.serve(args.model, "--cache-tokens", 16_384)
        outcomes = asyncio.run(drive(gateway, args.model, args.seconds))
        time.sleep(1)
        (card,), resumed = gateway.workers(), gateway.metric("headrace_resumed_jobs_total")
    print(
        f"{dict(outcomes)}; {card['preemptions']} preemptions, {resumed:.0f} jobs resumed; "
        f"{card['free_blocks']} of {card['total_blocks']} blocks free"
    )
    sys.exit(bool(outcomes["failed"] or resumed or card["free_blocks"] < card["total_blocks"]))


if __name__ == "__main__":
    main()
