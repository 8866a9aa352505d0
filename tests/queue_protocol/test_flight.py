"""Which entries a gateway forwards."""

import pytest

from headrace_queue.flight import Flight, Verdict
from headrace_queue.jobs import Job, Settings, Text
from headrace_queue.messages import Accepted, Alive, HandedBack, Tokens


@pytest.fixture
def flight():
    flight = Flight("m", Job("j", Text("x"), Settings(), 0), print, score=0, scope="m")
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


def die(flight, worker, steps=0):
    flight.begin_attempt(0)
    flight.judge(worker, Alive("j", flight.job.attempt, 0, steps), 0)
    flight.worker_died()


@pytest.mark.parametrize(
    ("steps", "guilty"),
    [
        ([0, 0], False),
        ([0, 0, 0], True),
        ([40, 41, 40], True),
        ([5, 60, 30], False),
        ([5, 60, 30, 30, 31], True),
        (range(0, 70, 10), False),
        (range(0, 80, 10), True),
    ],
)
def test_a_job_is_blamed_for_deaths_at_one_point_of_its_work(flight, steps, guilty):
    for worker, step in enumerate(steps):
        die(flight, f"w{worker}", step)
    assert (flight.suspicion.is_guilty, flight.suspicion.must_run_alone) == (guilty, True)


def test_a_worker_that_speaks_again_did_not_die(flight):
    die(flight, "frozen")
    flight.begin_attempt(0)
    assert flight.judge("frozen", Alive("j", 2, 0), 0) is Verdict.DROP
    assert not flight.suspicion.deaths


def test_progress_clears_the_suspicion(flight):
    die(flight, "first")
    flight.begin_attempt(0)
    flight.judge("second", Tokens("j", 3, 0, [7]), 0)
    flight.worker_died()
    assert not flight.suspicion.deaths


def test_pieces_of_an_echo_are_held_until_its_end(flight):
    assert flight.judge("w", Tokens("j", 1, 1, text="Hel", partial=True), 0) is Verdict.HOLD
    assert flight.judge("w", Tokens("j", 1, 2, [7]), 0) is Verdict.FORWARD
