"""Whatever the cache does, a real model says what it would say with no cache at all."""

from functools import cache
from itertools import count

import pytest
import torch
from hypothesis import given, settings

from headrace_workers.engine.interface import Request
from tests.support.models import HYBRID, TINY, WINDOWED, run, small_engine, tokens_of
from tests.support.traffic import LONGEST, assert_serves, traffic

SALTS = (str(number).encode() for number in count())


@cache
def engines(folder):
    options = {"max_total_tokens": LONGEST, "cache_tokens": LONGEST + 64, "step_tokens": 40}
    return small_engine(folder, max_sequences=4, **options), small_engine(folder)


@pytest.mark.parametrize("folder", [TINY, WINDOWED, HYBRID], ids=lambda path: path.name)
@settings(max_examples=15)
@given(traffic(7))
def test_greedy_text_equals_an_uncached_runs(folder, arrivals):
    crowded, roomy = engines(folder)

    def alone(prompt, tokens):
        return tokens_of(*run(roomy, Request("alone", prompt, tokens, cache_salt=next(SALTS))))

    assert_serves(crowded, arrivals, alone)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_hybrid_goes_on_from_its_snapshots(device):
    """From a prompt's, an answer's and a branch's, each in the middle of a block and a ring."""
    engine = small_engine(
        HYBRID, cache_tokens=8192, device=device, dtype="float16" if device == "cuda" else None
    )

    def answer(prompt, **fields):
        [outputs] = run(engine, Request("one", prompt, 12, logprobs=0, **fields))
        return tokens_of(outputs), [o.logprobs[0].chosen for o in outputs], outputs[0].cached_tokens

    first = list(range(100, 175))
    said = answer(first)[0]
    answer([*first[:50], 7, 8, 9])
    for prompt, reused in ((first, 74), ([*first, *said, 7], 86), ([*first[:50], 9, 9], 48)):
        tokens, logprobs, cached = answer(prompt)
        expected_tokens, expected_logprobs, _ = answer(prompt, cache_salt=next(SALTS))
        assert (tokens, cached) == (expected_tokens, reused)
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3 if device == "cpu" else 0.05)
