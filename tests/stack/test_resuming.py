"""With a real model, a client cannot tell that its worker was killed."""

import json
import signal
from collections import defaultdict

import jsonschema
import pytest

from harness.cluster import Cluster
from tests.support.clients import events, user
from tests.support.models import SMOL

# One token a step, so that a kill lands within a word and whole chunks can be compared.
# test_speculation.py kills a worker that drafts.
WORKER = SMOL, "--device", "cpu", "--speculate", "off"
STORY = {"messages": [user("Invent a story.")], "temperature": 1.0, "seed": 7}
CRABS = [user("Again."), {"role": "assistant", "content": "🦀" * 6}]
COUNTING = [user("Count."), {"role": "assistant", "content": "one two three four five six seven"}]


def holds_text(choices):
    return choices[-1]["token_ids"] and not choices[-1]["delta"].get("content")


def calls_are_under_way(choices):
    return sum("tool_calls" in choice["delta"] for choice in choices) > 2


PORTS = {
    "type": "object",
    "properties": {
        "ports": {
            "type": "array",
            "items": {"enum": ["Oslo", "Troms\u00f8"]},
            "minItems": 2,
            "maxItems": 3,
        }
    },
    "required": ["ports"],
    "additionalProperties": False,
}
ROOMY = STORY | {"max_tokens": 80}
TOOL = {"type": "function", "function": {"name": "tides", "parameters": PORTS}}

# Each is a request, and the point in its stream at which the worker is killed.
CASES = {
    "greedy": (STORY | {"temperature": 0}, lambda choices: len(choices) > 4),
    "seeded": (STORY | {"frequency_penalty": 1.0}, lambda choices: len(choices) > 4),
    "two choices": (STORY | {"n": 2}, lambda choices: len(choices) > 8),
    "within a stop string": (
        {
            "messages": [*COUNTING * 2, COUNTING[0]],
            "temperature": 0,
            "stop": " two three four five six",
        },
        holds_text,
    ),
    "under a schema": (
        ROOMY | {"response_format": {"type": "json_schema", "json_schema": {"schema": PORTS}}},
        lambda choices: len(choices) > 4,
    ),
    "within a tool call": (
        ROOMY | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        calls_are_under_way,
    ),
    "within a character": ({"messages": [*CRABS * 2, CRABS[0]], "temperature": 0}, holds_text),
}


@pytest.fixture(scope="module")
def pool():
    with Cluster() as cluster:
        yield cluster, cluster.gateway("--model", SMOL), [cluster.worker(*WORKER)]


def answer(gateway, fields, on_choices=lambda choices: None):
    body = {"model": SMOL, "max_tokens": 14, "stream": True, "return_token_ids": True} | fields
    choices, by_index = [], defaultdict(list)
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        for event in events(reply):
            choices.append({"token_ids": []} | event["choices"][0])
            for call in choices[-1]["delta"].get("tool_calls", ()):
                call["id"] = "id" in call  # each request has its own
            by_index[choices[-1]["index"]].append(choices[-1])
            on_choices(choices)
    return by_index


@pytest.mark.parametrize("case", CASES)
def test_a_stream_is_unchanged_by_a_sigkill(pool, case):
    (cluster, gateway, workers), (fields, is_time) = pool, CASES[case]
    expected, victim = answer(gateway, fields), workers[-1]
    resumed = gateway.metric("headrace_resumed_jobs_total")

    def kill(choices):
        if victim is workers[-1] and is_time(choices):
            victim.crash()
            workers.append(cluster.worker(*WORKER))

    assert answer(gateway, fields, kill) == expected
    assert victim.returncode == -signal.SIGKILL
    assert gateway.metric("headrace_resumed_jobs_total") > resumed
    if "max_tokens" in fields:
        deltas = [choice["delta"] for choice in expected[0]]
        calls = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ())]
        jsonschema.validate(
            json.loads("".join(calls or [d.get("content", "") for d in deltas])), PORTS
        )
