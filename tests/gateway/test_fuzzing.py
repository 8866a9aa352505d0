"""Seeded damage to good requests and batch files. None may cause a 5xx, a crash or a hang."""

import copy
import json
import random

import pytest

from harness.batches import ended, jsonl, submit
from tests.support.clients import user

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": '{"a": 1}'}
SAMPLED = {"model": "cheap", "stop": ["x"], "logit_bias": {"9": 1}, "seed": 1, "cache_salt": "s"}
GOOD = {
    "chat/completions": SAMPLED
    | {
        "messages": [
            user([{"type": "text", "text": "Hi"}]),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 8,
        "logprobs": True,
    },
    "completions": SAMPLED | {"prompt": [[9], [8]], "echo": True, "logprobs": 2, "n": 2},
    "embeddings": {"model": "cheap", "input": ["a", "b"], "dimensions": 2},
    "responses": SAMPLED
    | {
        "input": [
            user([{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "content": []},
            {"type": "function_call", "call_id": "c"} | CALL,
            {"type": "function_call_output", "call_id": "c", "output": "2"},
        ],
        "tools": [{"type": "function"} | FUNCTION],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "previous_response_id": None,
        "metadata": {"a": "b"},
        "max_output_tokens": 8,
    },
}
ODD_VALUES = [None, True, 0, -1, 2**63, 10**30, 0.5, "", "\0", "<|im_end|>", "🦀", [], [[]], {}]
ODD_VALUES += [{"type": []}, {"$ref": "#"}, [None], "[" * 3000]
ODD_BYTES = [
    b"",
    b'"',
    b"\\",
    b"\n",
    b"\r",
    b"\xff",
    b"\0",
    b"[",
    b"}",
    b"\xef\xbb\xbf",
    b"\\ud800",
]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield value, key
        yield from places(value[key])


def with_odd_values(good, chance):
    damaged = json.loads(json.dumps(good))
    for _ in range(chance.randint(1, 2)):
        holder, key = chance.choice(list(places(damaged)))
        holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return damaged


def with_odd_bytes(content, chance):
    at = chance.randrange(len(content))
    return content[:at] + chance.choice(ODD_BYTES) + content[at + chance.randrange(3) :]


@pytest.mark.parametrize("route", GOOD)
def test_bodies(gateway, route):
    chance, statuses = random.Random(route), set()
    for number in range(600):
        body = with_odd_values(GOOD[route], chance) | {"stream": number % 2 == 0}
        content = json.dumps(body).encode()
        content = with_odd_bytes(content, chance) if number % 3 == 0 else content
        reply = gateway.http.post(f"/v1/{route}", content=content, timeout=30)
        assert reply.status_code < 500, content
        assert '"type":"server_error"' not in reply.text, content
        statuses.add(reply.status_code)
    assert statuses >= {400} if route == "embeddings" else statuses >= {200, 400}


@pytest.mark.parametrize("route", GOOD)
def test_batch_lines(gateway, route):
    chance, url = random.Random(route), f"/v1/{route}"
    content = jsonl([with_odd_values(GOOD[route], chance) for _ in range(200)], url)
    counts = ended(gateway, submit(gateway, content, url), 60)["request_counts"]
    assert counts["completed"] + counts["failed"] == 200

    good = jsonl([GOOD[route]], url)
    files = [json.dumps(with_odd_values(json.loads(good), chance)).encode() for _ in range(15)]
    files += [with_odd_bytes(good, chance) for _ in range(15)]
    files += [with_odd_bytes(good.decode().encode("utf-16"), chance) for _ in range(10)]
    for batch in [submit(gateway, file, url) for file in files]:
        assert ended(gateway, batch, 60)["status"] in ("completed", "failed")
    assert "met an error" not in gateway.process.log
