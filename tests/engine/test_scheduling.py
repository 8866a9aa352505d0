"""The scheduler and block pool, under a model whose every token checks the cache it was given."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cheap_worker import VOCAB, ChecksumRunner, expected_tokens
from headrace_kernels import paged
from headrace_workers.engine.blocks import BLOCK_TOKENS, BlockPool
from headrace_workers.engine.core import BatchingEngine
from headrace_workers.engine.interface import Limits, Request
from tests.support.models import run


def checksum_engine(blocks=64, slots=8, step_tokens=64):
    limits = Limits(blocks * BLOCK_TOKENS, slots, step_tokens, VOCAB)
    return BatchingEngine(ChecksumRunner(blocks), limits, blocks)


def test_the_pool_and_the_kernels_agree_on_a_block():
    assert BLOCK_TOKENS == paged.BLOCK_TOKENS


# Prompts are runs of two values, so that they often share prefixes.
prompts = st.lists(st.sampled_from([[1] * 16, [2] * 16, [1], [2] * 5]), min_size=1, max_size=4)
arrivals = st.tuples(
    prompts, st.integers(0, 40), st.integers(0, 40), st.none() | st.integers(0, 30)
)


@given(st.lists(arrivals, max_size=12), st.integers(7, 16), st.integers(1, 6), st.integers(1, 70))
def test_any_traffic_gets_the_right_tokens_and_frees_every_block(traffic, blocks, slots, budget):
    engine, expected, found = checksum_engine(blocks, slots, budget), {}, defaultdict(list)
    actions, finished, cancelled = defaultdict(list), set(), set()
    for number, (runs, count, start, lifetime) in enumerate(traffic):
        name, prompt = str(number), [token for part in runs for token in part]
        tokens, resumed = expected_tokens(prompt, count), count // 2 * (number % 2)
        expected[name] = tokens[resumed:]
        actions[start].append(
            Request(name, prompt, count, generated=tokens[:resumed], idle=start % 3 == 0)
        )
        if lifetime is not None:
            actions[start + lifetime].append(name)

    for step in range(3000):
        for action in actions.pop(step, ()):
            if isinstance(action, Request):
                engine.add(action)
            else:
                engine.cancel(action)
                cancelled.add(action)
        for output in engine.step():
            assert output.id not in finished | cancelled
            found[output.id] += output.tokens
            finished |= {output.id} if output.finish else set()
        if not actions and not engine.busy:
            break

    assert finished | cancelled == set(expected)
    for name, tokens in expected.items():
        assert found[name] == (tokens if name in finished else tokens[: len(found[name])])
    assert engine.load.free_blocks == blocks


@given(st.lists(st.tuples(st.text("ab", max_size=4), st.booleans()), max_size=40))
def test_the_pool_never_gives_away_a_held_block(actions):
    pool, held, contents = BlockPool(8), [], {}
    for word, releases in actions:
        names = [word[: i + 1].encode() for i in range(len(word))]
        hits = pool.find(names)
        assert [contents[block] for block in hits] == names[: len(hits)]
        in_use = {block for blocks in held for block in blocks}
        blocks = pool.acquire(hits, len(names) - len(hits))
        assert (blocks is not None) == (len(in_use | set(hits)) + len(names) - len(hits) <= 8)
        if blocks is not None:
            assert not in_use & set(blocks[len(hits) :])
            assert max(Counter(blocks).values(), default=1) == 1
            for block, name in zip(blocks, names, strict=True):
                pool.name(block, name)
                contents[block] = name
            held.append(blocks)
        if releases and held:
            pool.release(held.pop(0))
        assert pool.free == 8 - len({block for blocks in held for block in blocks})


def test_requests_that_arrive_together_share_their_prefix():
    first, second = run(checksum_engine(), *(Request(n, [5] * 40, 1) for n in "ab"))
    assert (first[0].cached_tokens, second[0].cached_tokens) == (0, 32)


def test_an_answer_is_cached_for_the_next_turn():
    engine, prompt = checksum_engine(), [5] * 10
    run(engine, Request("first", prompt, 30))
    [outputs] = run(engine, Request("second", prompt + expected_tokens(prompt, 30), 1))
    assert outputs[0].cached_tokens == 32


@pytest.mark.parametrize("steps", [0, 2, 20], ids=["waiting", "prefill", "decode"])
def test_a_cancel_frees_the_blocks_by_the_next_step(steps):
    engine = checksum_engine()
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
        checksum_engine().add(Request("one", prompt, count))


@pytest.mark.parametrize("scarce", [{"slots": 1}, {"blocks": 8}], ids=str)
def test_idle_work_gives_way_to_live_work_and_then_finishes(scarce):
    engine = checksum_engine(**scarce)
    engine.add(Request("idle", [5] * 70, 50, idle=True))
    outputs = [output for _ in range(10) for output in engine.step()]
    engine.add(Request("live", [6] * 70, 5))
    while engine.busy:
        outputs += engine.step()
    assert [output.id for output in outputs if output.finish] == ["live", "idle"]
    assert [o.tokens[0] for o in outputs if o.id == "idle"] == expected_tokens([5] * 70, 50)
