"""Reading many streams from the cheap worker at once, and checking each against its checksum."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from harness.cheap_worker import expected_text
from harness.cluster import Gateway


@dataclass
class Stream:
    tokens: int
    prompt: list[int] = field(default_factory=lambda: random.choices(range(3, 500), k=24))
    text: str = ""
    chunks: int = 0
    ended_well: bool = False
    longest_stall_s: float = 0.0  # the wait for the first token counts too
    first_token_s: float = 0.0

    @property
    def intact(self) -> bool:
        return self.ended_well and self.text == expected_text(self.prompt, self.tokens)

    async def read(self, http: aiohttp.ClientSession) -> None:
        body = {"model": "cheap", "prompt": self.prompt, "max_tokens": self.tokens, "stream": True}
        last_s = time.monotonic()
        async with http.post("/v1/completions", json=body) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {") and (choices := json.loads(line[6:]).get("choices")):
                    now_s = time.monotonic()
                    self.first_token_s = self.first_token_s or now_s - last_s
                    self.longest_stall_s, last_s = max(self.longest_stall_s, now_s - last_s), now_s
                    self.text += choices[0]["text"]
                    self.chunks += 1
                self.ended_well |= line == b"data: [DONE]\n"


def session(gateway: Gateway, key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        gateway.url,
        headers={"Authorization": f"Bearer {key}"} if key else gateway.headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=300),
    )


async def read_all(gateway: Gateway, streams: list[Stream], at_once: int | None = None) -> None:
    waiting = iter(streams)
    async with session(gateway) as http:

        async def client() -> None:
            for stream in waiting:
                await stream.read(http)

        await asyncio.gather(*(client() for _ in range(at_once or len(streams))))


async def keep_reading(
    http: aiohttp.ClientSession,
    clients: int,
    new_stream: Callable[[], Stream],
    over: Callable[[], bool],
) -> list[Stream]:
    """Each client begins one stream after another, until it is over."""
    streams = []

    async def client() -> None:
        while not over():
            streams.append(new_stream())
            await streams[-1].read(http)

    await asyncio.gather(*(client() for _ in range(clients)))
    return streams


async def churn(gateway: Gateway, count: int) -> None:
    """Requests that finish, that are abandoned part-way, and that a worker refuses, in turn."""
    waiting = iter(range(count))
    async with session(gateway) as http:

        async def client() -> None:
            for number in waiting:
                limit = (2, 10_000, 10**9)[number % 3]
                body = {
                    "model": "cheap",
                    "prompt": [3 + number % 500],
                    "max_tokens": limit,
                    "stream": True,
                }
                async with http.post("/v1/completions", json=body) as reply:
                    await (reply.content.readline() if limit == 10_000 else reply.read())

        await asyncio.gather(*(client() for _ in range(32)))
