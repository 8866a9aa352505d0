"""On the 8B checkpoint: a JSON schema's cost at 32 clients, and a batch's cost to live requests.

    python -m benchmarks.features FOLDER

With random weights a model never closes a string, so the schema bounds them. Prompts are chats of
about 512 tokens, and answers 256.
"""

import asyncio
import json
import random
import statistics
import string
import sys
import time
from typing import Any

import aiohttp

from harness.batches import jsonl, submit
from harness.cluster import Cluster, Gateway, wait_for
from harness.streams import session

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["miller", "pilot"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}


def people(count: int) -> dict[str, Any]:
    schema = {"type": "array", "items": PERSON, "minItems": count, "maxItems": count}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chat(model: str, tokens: int, **fields: Any) -> dict[str, Any]:
    text = "".join(random.choices(string.ascii_letters, k=494))  # a token for each
    messages = [{"role": "user", "content": text}]
    return {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0} | fields


async def stream(http: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[float, int]:
    """The seconds to its first text, and the tokens that it made."""
    started_s, first_s, last = time.monotonic(), None, b""
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {") and b'"role":"assistant"' not in line:
                first_s, last = first_s or time.monotonic(), line
    return first_s - started_s, json.loads(last[6:])["usage"]["completion_tokens"]


async def throughput(gateway: Gateway, bodies: list[dict[str, Any]]) -> float:
    async def client() -> int:
        total = 0
        while bodies:
            total += (await stream(http, bodies.pop()))[1]
        return total

    async with session(gateway) as http:
        started_s = time.monotonic()
        return sum(await asyncio.gather(*(client() for _ in range(32)))) / (
            time.monotonic() - started_s
        )


async def first_token_ms(gateway: Gateway, model: str) -> float:
    waits = []
    async with session(gateway) as http:
        for _ in range(25):
            await asyncio.sleep(random.uniform(0.05, 0.15))
            waits.append((await stream(http, chat(model, 4, ignore_eos=True)))[0])
    return 1e3 * statistics.median(waits)


def main(model: str) -> None:
    with Cluster(None) as cluster:
        gateway = cluster.serve(model)
        reply = gateway.http.post(
            "/v1/chat/completions", json=chat(model, 400, temperature=1, n=8, **people(2))
        )
        answers = [json.loads(choice["message"]["content"]) for choice in reply.json()["choices"]]
        print(f"{len(answers)} answers parsed as JSON, such as {answers[0][0]}")

        for _ in range(3):
            free, held = (
                asyncio.run(throughput(gateway, [chat(model, 256, **fields) for _ in range(96)]))
                for fields in ({"ignore_eos": True}, people(30))
            )
            print(
                f"32 clients: {free:.0f} tokens/s free, {held:.0f} under a schema "
                f"({held / free - 1:+.1%})"
            )

        alone = asyncio.run(first_token_ms(gateway, model))
        url = "/v1/chat/completions"
        batch = submit(
            gateway, jsonl((chat(model, 64, ignore_eos=True) for _ in range(3000)), url), url
        )

        def completed() -> int:
            return gateway.http.get(f"/v1/batches/{batch}").json()["request_counts"]["completed"]

        before = wait_for(completed)
        beside = asyncio.run(first_token_ms(gateway, model))
        print(
            f"First token: {alone:.1f} ms on an idle pool, {beside:.1f} ms beside a batch "
            f"({beside / alone:.2f} times), which did {completed() - before} lines meanwhile"
        )


if __name__ == "__main__":
    main(sys.argv[1])
