"""The cache manager as the scheduler drives it, under a model that audits what it is given."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cheap_worker import expected_tokens
from headrace_workers.cache.manager import CacheManager
from headrace_workers.engine.interface import Request, Sampling
from tests.cache.audit import LAYOUTS, audited_engine
from tests.support.models import run, tokens_of
from tests.support.traffic import LONGEST, assert_serves, traffic


def text(seed, length):
    return random.Random(seed).choices(range(100, 400), k=length)


def cached(engine, prompt, count=1, **fields):
    [outputs] = run(engine, Request("one", prompt, count, **fields))
    return outputs[0].cached_tokens


@pytest.mark.parametrize("kind", LAYOUTS)
@given(traffic(12), st.sampled_from([0, 1, 3, 8, 40]), st.integers(1, 6), st.integers(1, 70))
def test_any_traffic_gets_the_right_tokens_and_frees_every_block(
    kind, arrivals, spare, slots, budget
):
    blocks = LAYOUTS[kind].blocks_to_run(LONGEST, budget) + spare
    engine = audited_engine(kind, blocks, slots, budget, LONGEST)
    assert_serves(engine, arrivals, expected_tokens)
    # Blocks that only count as free would be missed by a request that needs them all.
    prompt = text(0, LONGEST - 1)
    assert tokens_of(*run(engine, Request("last", prompt, 1))) == expected_tokens(prompt, 1)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_small_cache_preempts_and_loses_nothing(kind):
    engine = audited_engine(kind, LAYOUTS[kind].blocks_to_run(LONGEST, 64) + 4)
    prompts = [text(seed, 10) for seed in range(6)]
    outputs = run(engine, *(Request(str(i), p, 150) for i, p in enumerate(prompts)))
    assert list(map(tokens_of, outputs)) == [expected_tokens(p, 150) for p in prompts]
    assert engine.load.preemptions > 0 or kind == "recurrent"  # whose sequences never grow


@pytest.mark.parametrize("kind", LAYOUTS)
def test_only_equal_salts_share(kind):
    engine, prompt = audited_engine(kind), text(0, 65)
    tenants = [{"cache_salt": bytes(n), "sampling": Sampling(seed=n)} for n in (0, 1, 2, 1, 0)]
    assert [cached(engine, prompt, **fields) for fields in tenants] == [0, 0, 0, 64, 64]


@pytest.mark.parametrize(("kind", "reused"), [("plain", 32), ("window", 32), ("hybrid", 39)])
def test_requests_that_arrive_together_share_their_prompt(kind, reused):
    outputs = run(audited_engine(kind), *(Request(name, [5] * 40, 1) for name in "abc"))
    assert [first.cached_tokens for first, *_ in outputs] == [0, reused, reused]


@pytest.mark.parametrize(("kind", "reused"), [("plain", 32), ("window", 32), ("hybrid", 39)])
def test_an_answer_is_cached_for_the_next_turn(kind, reused):
    engine, prompt = audited_engine(kind), [5] * 10
    run(engine, Request("first", prompt, 30))
    assert cached(engine, prompt + expected_tokens(prompt, 30) + [6] * 9) == reused


@pytest.mark.parametrize("length", range(30, 46))
def test_a_hybrids_answer_is_cached_with_its_end_token(length):
    engine, prompt = audited_engine("hybrid"), text(0, length)
    answer = expected_tokens(prompt, 2)
    run(engine, Request("first", prompt, 9, end_tokens=frozenset(answer[1:])))
    assert cached(engine, [*prompt, *answer, 7]) == length + 2


def test_a_hybrids_next_turn_hits_at_the_header_that_its_template_changed():
    engine, history = audited_engine("hybrid"), text(0, 203)
    cached(engine, history + text(1, 5), 30, header_tokens=5)
    assert cached(engine, history + text(1, 3) + text(2, 50), header_tokens=5) == 203


def test_a_hybrids_system_prompt_hits_from_the_third_chat_on():
    engine, system = audited_engine("hybrid", 200), text(0, 330)
    assert [cached(engine, system + text(n, 8 * n)) for n in range(1, 6)] == [0, 0, 320, 320, 320]


def test_a_burst_computes_a_hybrids_system_prompt_only_twice():
    engine, system = audited_engine("hybrid", 200, step_tokens=1024), text(0, 330)
    outputs = run(engine, *(Request(str(n), system + text(n, 30), 1) for n in range(1, 7)))
    assert [first.cached_tokens for first, *_ in outputs] == [0, 0, 320, 320, 320, 320]


def test_blocks_behind_a_window_are_freed():
    engine, held = audited_engine("window", 100, step_tokens=32), []
    engine.add(Request("long", text(0, 500), 400))
    while engine.busy:
        engine.step()
        held.append(100 - engine.load.free_blocks)
    assert (max(held), max(held[-100:])) == (5, 3)


def test_a_window_needs_only_its_last_blocks_for_a_hit():
    engine, prompt = audited_engine("window", 5, step_tokens=32), text(0, 500)
    assert [cached(engine, prompt) for _ in range(2)] == [0, 496]


def test_a_prefix_that_a_hybrid_computes_again_is_held_once():
    engine, system = audited_engine("hybrid", 200, step_tokens=1024), text(0, 320)
    for n in (1, 2):
        engine.add(Request(str(n), system + text(n, 8), 8))
    for _ in range(5):
        engine.step()
    assert 200 - engine.load.free_blocks == 20 + 2 * (1 + LAYOUTS["hybrid"].state_blocks)


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_preempted_sequence_goes_on_from_where_it_was(kind, monkeypatch):
    engine, prompt, rows = audited_engine(kind, 200, slots=1), text(0, 20), []
    launch = engine._runner.launch
    monkeypatch.setattr(
        engine._runner, "launch", lambda plan: rows.append(plan.chunks[0].rows) or launch(plan)
    )
    engine.add(Request("idle", prompt, 300, idle=True))
    outputs = [output for _ in range(250) for output in engine.step()]
    engine.add(Request("live", [6], 1))
    while engine.busy:
        outputs += engine.step()
    assert tokens_of(o for o in outputs if o.id == "idle") == expected_tokens(prompt, 300)
    assert engine.load.preemptions == 1
    assert sum(rows) <= 320 + (16 if kind == "plain" else 0)


def test_a_prompt_that_must_wait_for_room_is_not_looked_up_at_every_step(monkeypatch):
    engine, limits, find = audited_engine("plain", 20), [], CacheManager.find
    monkeypatch.setattr(
        CacheManager, "find", lambda *given: limits.append(given[2]) or find(*given)
    )
    run(engine, Request("first", text(0, 100), 100), Request("second", text(1, 250), 1))
    assert limits.count(249) == 2
