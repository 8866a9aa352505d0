"""Cancels, limits and idle work, under a model that audits the cache that it is given."""

import pytest

from harness.cheap_worker import VOCAB, expected_tokens
from headrace_workers.engine.interface import Request
from tests.cache.audit import audited_engine


@pytest.mark.parametrize("kind", ["plain", "window", "hybrid"])
@pytest.mark.parametrize("steps", [0, 2, 20], ids=["waiting", "prefill", "decode"])
def test_a_cancel_frees_the_blocks_by_the_next_step(steps, kind):
    engine = audited_engine(kind)
    engine.add(Request("one", [5] * 500, 100))
    for _ in range(steps):
        engine.step()
    engine.cancel("one")
    assert engine.step() == []
    assert (engine.load.free_blocks, engine.busy) == (64, False)


@pytest.mark.parametrize(
    ("prompt", "count", "words"), [([], 1, "empty"), ([VOCAB], 1, "token ids"), ([1], 1024, "1025")]
)
def test_requests_outside_the_limits_are_refused(prompt, count, words):
    with pytest.raises(ValueError, match=words):
        audited_engine().add(Request("one", prompt, count))


@pytest.mark.parametrize("scarce", [{"slots": 1}, {"blocks": 8}], ids=str)
def test_idle_work_gives_way_to_live_work_and_then_finishes(scarce):
    engine = audited_engine(**scarce)
    engine.add(Request("idle", [5] * 70, 50, idle=True))
    outputs = [output for _ in range(10) for output in engine.step()]
    engine.add(Request("live", [6] * 70, 5))
    while engine.busy:
        outputs += engine.step()
    assert [output.id for output in outputs if output.finish] == ["live", "idle"]
    assert [o.tokens[0] for o in outputs if o.id == "idle"] == expected_tokens([5] * 70, 50)
