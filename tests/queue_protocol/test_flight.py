"""Which entries a gateway forwards."""

import pytest

from headrace_queue.flight import Flight, Verdict
from headrace_queue.jobs import Job, Settings, Text
from headrace_queue.messages import Accepted, Alive, HandedBack, Tokens


@pytest.fixture
def flight():
    flight = Flight("m", Job("j", Text("x"), Settings(), 0), print, score=0)
    flight.begin_attempt(0)
    assert flight.judge("w", Accepted("j", 1, 0, fingerprint="f"), 0) is Verdict.FORWARD
    return flight


@pytest.mark.parametrize(
    ("worker", "entry", "verdict"),
    [
        ("w", Tokens("j", 1, 1, [7]), Verdict.FORWARD),
        ("w", Tokens("j", 1, 0, [7]), Verdict.IGNORE),
        ("w", Tokens("j", 1, 2, [7]), Verdict.RETRY),
        ("w", Tokens("j", 0, 1, [7]), Verdict.DROP),
        ("other", Tokens("j", 1, 1, [7]), Verdict.DROP),
        ("w", Alive("j", 1, 1), Verdict.IGNORE),
        ("w", Alive("j", 1, 2), Verdict.RETRY),
        ("w", HandedBack("j", 1, 1), Verdict.RETRY),
    ],
)
def test_only_the_next_entry_of_the_current_attempt_counts(flight, worker, entry, verdict):
    assert flight.judge(worker, entry, 0) is verdict
    assert flight.job.delivered == [7] * (verdict is Verdict.FORWARD)


def test_a_retry_is_accepted_in_silence_and_bound_to_the_same_weights(flight):
    flight.begin_attempt(0)
    assert flight.queue == "hr1:{m}:q"
    assert flight.judge("v", Accepted("j", 2, 0, fingerprint="g"), 0) is Verdict.IGNORE
    flight.judge("v", Tokens("j", 2, 1, [7]), 0)
    flight.begin_attempt(0)
    assert flight.queue == "hr1:{m}:q:@g"


def test_progress_clears_the_strikes(flight):
    flight.worker_died()
    assert flight.strikes == 1
    flight.judge("w", Tokens("j", 1, 1, [7]), 0)
    flight.worker_died()
    assert flight.strikes == 0
