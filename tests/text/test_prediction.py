"""The counts of accepted and rejected prediction tokens."""

import random

import pytest

from headrace_workers.text.prediction import accepted_and_rejected


@pytest.mark.parametrize(
    ("prediction", "answer", "accepted"),
    [
        ("abcdef", "abcdef", 6),
        ("abcdef", "", 0),
        ("abcdef", "aX", 1),  # any length counts at the start
        ("abcdef", "XabYde", 0),  # and elsewhere two do not
        ("abcdef", "Xdef", 3),
        ("abcdefg", "abcXefg", 6),
        ("abcdef", "defabc", 6),
        ("abcd" * 30, "XY" + "abcd" * 30, 120),
        ("abcd" * 30, "abcd", 4),
        ("abcd", "abcd" * 30, 4),
    ],
)
def test_tokens_count_at_the_start_or_in_runs_of_three(prediction, answer, accepted):
    counts = accepted_and_rejected(list(prediction.encode()), list(answer.encode()))
    assert counts == (accepted, len(prediction) - accepted)


def test_a_quoted_part_is_accepted_and_no_more_than_the_answer_holds():
    chance = random.Random(0)
    for _ in range(300):
        tokens = [0, 1, 2, 262_143][: chance.randint(1, 4)]
        prediction = chance.choices(tokens, k=chance.randint(3, 40))
        start = chance.randrange(len(prediction) - 2)
        quoted = prediction[start : start + chance.randint(3, 40)]
        answer = [*chance.choices(tokens, k=chance.randrange(5)), *quoted, 7]
        accepted, rejected = accepted_and_rejected(prediction, answer)
        assert len(quoted) <= accepted < len(answer)
        assert rejected == len(prediction) - accepted >= 0
