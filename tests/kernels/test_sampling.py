import pytest
import torch

from headrace_kernels.sampling.sample import (
    REJECTED,
    Draw,
    SamplerState,
    sample,
    sample_drafts,
    sample_reference,
)
from tests.kernels.support import needs_gpu

SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 1e-4},
    {"temperature": 2.0, "top_k": 1},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.0, "top_k": 10**6},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 2.0, "min_p": 0.3},
    {"temperature": 2.0, "min_p": 1.0},
    {"temperature": 1.8, "top_k": 40, "top_p": 0.7, "min_p": 0.01},
    {"biased": True},
    {"mask_start": 3, "mask_words": 9},
    {"mask_start": 1, "mask_words": 16, "temperature": 1.0, "top_k": 5},
    {"penalized": True, "presence": 1.5, "frequency": -0.7, "repetition": 1.4},
]


def packed(draws):
    words = torch.frombuffer(bytearray(b"".join(d.pack() for d in draws)), dtype=torch.int32)
    return words.to(torch.get_default_device())


def random_state(slots, vocab):
    torch.manual_seed(1)
    seen = torch.randint(7, (slots, vocab), dtype=torch.int32)
    runs, accepted = torch.zeros(slots, 5, dtype=torch.int32), seen[:, 0].clone()
    return SamplerState(runs, accepted, seen, 3 * torch.randn(slots, vocab))


@pytest.mark.parametrize("vocab", [512, 5003, pytest.param(128256, marks=needs_gpu)])
def test_the_kernel_draws_what_the_reference_draws(vocab, device):
    rows = 3 * len(SETTINGS)
    draws = packed(
        Draw(position=row, slot=rows - 1 - row, key_low=2**32 - 1 - row, key_high=7, **settings)
        for row, settings in enumerate(3 * SETTINGS)
    )
    logits = 3 * torch.randn(rows, vocab)
    state, expected_state = random_state(rows, vocab), random_state(rows, vocab)

    masks = torch.randint(-(2**31), 2**31, (20,), dtype=torch.int32)
    expected = sample_reference(logits, draws, expected_state, masks)
    assert sample(logits, draws, state, masks).tolist() == expected.tolist()
    assert torch.equal(state.runs, expected_state.runs)
    assert torch.equal(state.seen, expected_state.seen)


@pytest.mark.parametrize("spoiled", [None, 1, 3, "end"])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 50}], ids=str)
def test_drafts_from_the_same_logits_are_accepted_up_to_a_wrong_one(settings, spoiled, device):
    """Equal logits and a heavy penalty make each draw depend on those before it."""
    logits = torch.randn(512).expand(4, -1)
    draw = Draw(slot=1, penalized=True, frequency=9.0, key_low=5, **settings)
    one_by_one, state = random_state(2, 512), random_state(2, 512)
    lag, none = int(state.accepted[1]), torch.zeros(0, dtype=torch.int32)
    draws = [draw._replace(position=20 + row - lag, row=row, rows=4, lags=True) for row in range(4)]
    for own in draws[:3]:
        sample_drafts(logits[:1].clone(), packed([own]), state)
    kept = {None: 4, "end": 2}.get(spoiled, spoiled)
    if spoiled == "end":
        draws = [own._replace(end_tokens=(600, int(state.runs[1, 2]))) for own in draws]
    elif spoiled:
        state.runs[1, spoiled] ^= 1

    expected = [
        int(sample_reference(logits[:1], packed([draw._replace(position=p)]), one_by_one, none))
        for p in range(20, 20 + kept)
    ]
    found = sample(logits.clone(), packed(draws), state, none).tolist()
    assert found == expected + [REJECTED] * (4 - kept)
    assert (int(state.runs[1, 0]), int(state.accepted[1])) == (expected[-1], kept - 1)
    assert torch.equal(state.seen, one_by_one.seen)


@pytest.mark.parametrize("sampler", [sample, sample_reference])
def test_logits_that_are_not_numbers_spoil_only_their_row(sampler, device):
    logits = torch.zeros(5, 512)
    logits[0, 9], logits[1, 9], logits[2], logits[3, 1:] = torch.nan, torch.inf, *[-torch.inf] * 2
    draws = packed(Draw(slot=slot, temperature=float(slot < 4)) for slot in range(5))
    state = random_state(5, 512)
    assert sampler(logits, draws, state, draws[:0]).tolist() == [-1, -1, -1, 0, 0]
    assert state.runs[:, 0].tolist() == [0] * 5


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 3}, [4, 3, 2, 0]),
        ({"top_p": 0.5}, [4, 3, 0, 0]),
        ({"min_p": 0.3}, [4, 3, 2, 0]),
    ],
)
@pytest.mark.parametrize("varied", ["position", "key_low"])
def test_draws_follow_the_distribution(settings, weights, varied):
    count = 2000
    draw = Draw(**{"temperature": 1.0} | settings)
    draws = packed(draw._replace(**{varied: i}) for i in range(count))
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(count, -1)
    shares = (
        sample_reference(logits, draws, random_state(1, 4), draws[:0]).bincount(minlength=4) / count
    )
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], rel=0.25, abs=0)
