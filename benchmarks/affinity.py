"""The share of prompt tokens that is cached, on chats of many turns over four workers.

The workers are cheap ones with the real scheduler and block pool, at 25,000 prompt tokens a second.
32 users each hold two chats of 8 turns, with first prompts of 2,000 to 6,000 tokens. The chats in
progress hold about 150,000 tokens, and one worker's cache 65,536.

    python -m benchmarks.affinity
"""

import asyncio
import random
import string

from harness.cluster import Cluster, Gateway
from harness.streams import session


async def converse(gateway: Gateway) -> float:
    usages = []

    async def user(chance: random.Random) -> None:
        def says(length: int) -> dict[str, str]:  # a digit is one token
            return {"role": "user", "content": "".join(chance.choices(string.digits, k=length))}

        for _ in range(2):
            messages = [says(chance.randint(2000, 6000))]
            for _ in range(8):
                await asyncio.sleep(chance.uniform(0, 2))
                body = {"model": "cheap", "messages": messages, "max_tokens": 40}
                async with http.post("/v1/chat/completions", json=body) as reply:
                    answer = await reply.json()
                usages.append(answer["usage"])
                messages += [answer["choices"][0]["message"], says(60)]

    async with session(gateway) as http:
        await asyncio.gather(*(user(random.Random(seed)) for seed in range(32)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def main() -> None:
    for flag in ("--affinity", "--no-affinity"):
        with Cluster() as cluster:
            for _ in range(4):
                cluster.cheap_worker("--cache-tokens", 65_536, "--token-us", 40)
            gateway = cluster.gateway(flag)
            gateway.await_workers(4)
            print(f"{flag:14} {asyncio.run(converse(gateway)):.1%} of prompt tokens cached")


if __name__ == "__main__":
    main()
