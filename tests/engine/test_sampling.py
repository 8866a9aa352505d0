"""The sampler as the engine drives it, on the GPU too where there is one."""

import pytest
import torch

from headrace_workers.engine.interface import Request, Sampling
from tests.support.models import TINY, generate, run, small_engine, tokens_of

PROMPT = list(range(40, 70))


@pytest.fixture(scope="module", params=["cpu", *["cuda"] * torch.cuda.is_available()])
def engine(request):
    return small_engine(TINY, device=request.param)


def test_a_resumed_request_draws_what_it_would_have(engine):
    sampling = Sampling(1.5, top_p=0.95, frequency_penalty=1.0, repetition_penalty=1.3, seed=5)
    [whole] = generate(engine, [PROMPT], 12, sampling=sampling)
    [rest] = generate(engine, [PROMPT], 12, sampling=sampling, generated=whole[:7])
    assert rest == whole[7:]


def test_each_choice_and_seed_has_its_own_draws(engine):
    settings = [Sampling(2.0, seed=seed, choice=choice) for seed in (1, -1) for choice in (0, 1)]
    requests = (Request(str(i), PROMPT, 12, sampling) for i, sampling in enumerate(settings))
    assert len({tuple(tokens_of(outputs)) for outputs in run(engine, *requests)}) == 4


def test_a_slot_keeps_nothing_of_its_last_sequence(engine):
    [plain] = generate(engine, [PROMPT], 6)
    assert generate(engine, [PROMPT], 6, sampling=Sampling(logit_bias={9: 100})) == [[9] * 6]
    assert generate(engine, [PROMPT], 6, sampling=Sampling(logit_bias={8: -1e-3})) == [plain]


def test_absurd_neighbours_harm_nobody(engine):
    [alone] = generate(engine, [PROMPT], 8)
    absurd = [
        Sampling(temperature=1e-300),
        Sampling(2.0, top_p=0.0, top_k=2**31 - 1, min_p=1.0),
        Sampling(2.0, min_p=1e-320, repetition_penalty=0.01, frequency_penalty=-2.0),
        Sampling(1.0, logit_bias=dict.fromkeys(range(512), -100.0), seed=-(2**63)),
    ]
    others = (Request(f"absurd-{i}", PROMPT, 8, sampling) for i, sampling in enumerate(absurd))
    healthy, *rest = run(engine, Request("healthy", PROMPT, 8), *others)
    assert tokens_of(healthy) == alone
    assert [outputs[-1].finish for outputs in rest] == ["length"] * 4


def test_logprobs_are_the_models_own(engine):
    plain, bent = run(
        engine,
        Request("plain", PROMPT, 1, logprobs=3),
        Request("bent", PROMPT, 1, Sampling(0.3, logit_bias={9: 100}), logprobs=1),
    )
    [first], [forced] = plain[0].logprobs, bent[0].logprobs
    assert first.top[0] == (plain[0].tokens[0], first.chosen)
    assert (len(first.top), len(forced.top), forced.top[0][0]) == (3, 1, first.top[0][0])
    assert forced.chosen < first.chosen < 0


def test_an_end_token_ends_it(engine):
    [tokens] = generate(engine, [PROMPT], 6)
    [outputs] = run(engine, Request("one", PROMPT, 6, end_tokens=frozenset(tokens[2:3])))
    assert (tokens_of(outputs), outputs[-1].finish) == (
        tokens[: tokens.index(tokens[2]) + 1],
        "stop",
    )
    assert engine.load.free_blocks == engine.load.total_blocks
