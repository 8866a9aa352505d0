"""The fault benchmark, in short. Its stalls are measured there, and not asserted here."""

import pytest

from harness.faults import FAULTS, run


@pytest.mark.parametrize("fault", FAULTS)
def test_every_stream_is_intact(fault):
    outcome = run(fault, 24, tokens=150)
    assert outcome.intact == 24
    if fault != "subscriptions-cut":  # which may be mended between two steps, losing nothing
        assert (outcome.resumed > 0) == (fault != "gateway-frozen")


def test_without_recovery_streams_break():
    assert run("worker-drained", 24, tokens=150, recovery=False).intact < 24
