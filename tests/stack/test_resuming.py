"""With a real model, a client cannot tell that its worker was killed."""

import signal
from collections import defaultdict

import pytest

from benchmarks.cluster import Cluster
from tests.support.clients import events, user
from tests.support.models import SMOL

STORY = {"messages": [user("Invent a story.")], "temperature": 1.0, "seed": 7}
CRABS = [user("Again."), {"role": "assistant", "content": "🦀" * 6}]
COUNTING = [user("Count."), {"role": "assistant", "content": "one two three four five six seven"}]


def holds_text(choices):
    return choices[-1]["token_ids"] and not choices[-1]["delta"].get("content")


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
    "within a character": ({"messages": [*CRABS * 2, CRABS[0]], "temperature": 0}, holds_text),
}


@pytest.fixture(scope="module")
def pool():
    with Cluster() as cluster:
        yield cluster, cluster.gateway("--model", SMOL), [cluster.worker(SMOL, "--device", "cpu")]


def answer(gateway, fields, on_choices=lambda choices: None):
    body = {"model": SMOL, "max_tokens": 14, "stream": True, "return_token_ids": True} | fields
    choices, by_index = [], defaultdict(list)
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        for event in events(reply):
            choices.append({"token_ids": []} | event["choices"][0])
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
            workers.append(cluster.worker(SMOL, "--device", "cpu"))

    assert answer(gateway, fields, kill) == expected
    assert victim.returncode == -signal.SIGKILL
    assert gateway.metric("headrace_resumed_jobs_total") > resumed
