"""Lookup, and how many tokens are drafted, under a model whose costs a test sets."""

import random
from array import array

import pytest

from harness.cheap_worker import expected_tokens
from headrace_workers.engine.interface import Request
from headrace_workers.engine.lookup import Lookup
from tests.cache.audit import audited_engine
from tests.support.models import run, tokens_of


def lookup_after(prompt, output, prediction=()):
    tokens = array("i", prompt)
    lookup = Lookup(tokens, [array("i", prediction), tokens] if prediction else [tokens])
    for token in output:
        tokens.append(token)
        lookup.follow()
        if lookup.is_lost:
            lookup.search()
    return lookup


@pytest.mark.parametrize(
    ("output", "guess"),
    [
        ([12, 13], None),
        ([12, 13, 14], [15, 16, 17]),
        ([12, 13, 14, 15, 99], [17, 18, 19]),  # one token was replaced
        ([12, 13, 14, 15, 99, 98], None),
        ([12, 13, 14, 99, 98, 30, 31, 32], [33, 34, 35]),
        ([7, 8, 7, 8, 7], [8, 7, 8]),  # a loop
    ],
)
def test_lookup_follows_the_prompt(output, guess):
    lookup = lookup_after(range(10, 60), output)
    assert (lookup.text and lookup.guess(3).tolist()) == guess


def test_the_longest_match_wins_and_then_the_latest():
    prompt = [4, 5, 6, 1, 2, 3, 70, 1, 2, 3, 71, 1, 2, 3, 72, 4, 5, 6, 1, 2]
    assert lookup_after(prompt, [3]).guess(1)[0] == 70
    assert lookup_after([*prompt, 9], [1, 2, 3]).guess(1)[0] == 72


def test_a_match_of_bytes_that_are_not_whole_tokens_is_none():
    assert lookup_after([0x100, 0x200, 0x300, 0, 9], [1, 2, 3]).text is None


def test_a_prediction_is_followed_from_its_start_and_found_again():
    assert lookup_after([1], [], range(10, 60)).guess(2).tolist() == [10, 11]
    assert lookup_after([1], [10, 5, 5, 5, 30, 31, 32], range(10, 60)).guess(1)[0] == 33
    assert lookup_after([1], [10, 11], [10, 11]).text is None


def seconds_to_serve(row_s, accuracy, clients, drafts):
    """Each answer is predicted, with some tokens wrong. A step costs 1, and `row_s` a row."""
    chance, requests = random.Random(0), []
    for number in range(clients):
        answer = expected_tokens([number], 500)
        prediction = [token if chance.random() < accuracy else 5 for token in answer]
        requests.append(Request(str(number), [number], 500, prediction=prediction))
    engine = audited_engine(blocks=1024, slots=16, step_tokens=256, drafts=drafts, row_s=row_s)
    outputs = run(engine, *requests)
    assert list(map(tokens_of, outputs)) == [expected_tokens([n], 500) for n in range(clients)]
    return engine._runner.seconds


@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize(
    ("row_s", "accuracy", "least_gain"),
    [
        (0.01, 1, 6),
        (0.01, 0.9, 2.5),
        (0.1, 0.9, 1.4),
        (5, 0.8, 0.97),
        (0.3, 0.3, 0.97),
        (1, 0, 0.97),
    ],
)
def test_drafts_are_made_when_they_pay(row_s, accuracy, least_gain, clients):
    without, with_drafts = (seconds_to_serve(row_s, accuracy, clients, n) for n in (0, 15))
    assert without / with_drafts >= least_gain
