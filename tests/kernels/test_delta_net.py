import random
from dataclasses import replace

import pytest
import torch

from harness.paged import scattered_batch
from headrace_kernels.recurrent.delta_net import DeltaWeights, delta_net, delta_net_reference
from headrace_kernels.recurrent.state import RING, DeltaHeads, StateCache
from tests.kernels.support import assert_close, needs_gpu

SMALL = DeltaHeads(keys=1, values=2, dim=32, conv_width=4)


def assert_same_state(found, expected, dtype):
    """Heads that decay at different rates differ in size, so each is held to its own."""
    largest = expected.abs().amax((1, 2), keepdim=True)
    assert ((found - expected).abs() <= 3 * torch.finfo(dtype).eps * largest).all()


def check(steps, heads, dtype, planes=3, slice_words=768, rate=0.1, alike=0.0):
    """Each step gives the rows of every sequence, or for a decode with drafts (rows, those kept).

    The kernels and the reference keep own pools. A third has only the kept rows, as prefills.
    """
    first_word = 1000
    table_blocks = -(-(first_word + heads.state_words + 500) // (planes * slice_words))
    tables = torch.randperm(len(steps[0]) * table_blocks).int().view(-1, table_blocks)
    # NaN stands for what another sequence left behind.
    caches = [
        StateCache(torch.full((planes, tables.numel(), slice_words), torch.nan), first_word)
        for _ in range(3)
    ]
    weights = DeltaWeights(
        torch.randn(heads.conv_width, heads.channels) / 2,
        rate * (2 * torch.randn(heads.values)).exp(),
        torch.randn(heads.values),
    )
    lengths, common = [0] * len(tables), alike * torch.randn(heads.channels + 8)
    for step in steps:
        step = [(1, 1) if rows == 1 else rows for rows in step]
        runs = [i for i, rows in enumerate(step) if isinstance(rows, tuple)]
        order = runs + [i for i, rows in enumerate(step) if rows and i not in runs]
        rows, kept = zip(*(step[i] if i in runs else [step[i]] * 2 for i in order), strict=True)

        def batch_of(counts, runs, order=order):
            sequences = [(lengths[i], count) for i, count in zip(order, counts, strict=True)]
            batch = scattered_batch(sequences, 2, table_blocks=table_blocks, runs=runs)
            return replace(batch, blocks=tables[order].flatten())

        batch = batch_of(rows, len(runs))
        qkv = (torch.randn(batch.rows, heads.channels + 8) + common).to(dtype)[:, :-8]
        gates = torch.randn(batch.rows, 2 * heads.values).to(dtype)
        found = delta_net(qkv, gates, caches[0], batch, heads, weights)
        expected = delta_net_reference(qkv.float(), gates, caches[1], batch, heads, weights)
        assert_close(found[:-2], expected[:-2], roundings=8)

        firsts = [own.start for own, _, _ in batch.sequences()]
        real = [first + n for first, count in zip(firsts, kept, strict=True) for n in range(count)]
        inputs = qkv[real].float(), gates[real], caches[2], batch_of(kept, 0)
        plain = delta_net_reference(*inputs, heads, weights)[:-2]
        assert_close(found[real], plain, roundings=8)
        for i, count in zip(order, kept, strict=True):
            lengths[i] += count
            with (
                caches[0].opened(tables[i], heads) as ours,
                caches[2].opened(tables[i], heads) as theirs,
            ):
                assert_same_state(ours.folded(lengths[i]), theirs.folded(lengths[i]), dtype)

    for table in tables:
        words = caches[0].pool[:, table].transpose(0, 1).flatten()
        assert words[:first_word].isnan().all(), "wrote in the layer before"
        assert words[first_word + heads.state_words :].isnan().all(), "wrote in the layer after"


@pytest.mark.parametrize(
    "heads", [SMALL, DeltaHeads(2, 2, 64, 2), DeltaHeads(1, 3, 128, 4)], ids=str
)
def test_prefills_and_decodes_in_any_order(heads, dtype):
    check([(1, 2, 70), (1, 1, 1), (33, 1, 2), (1, 5, 1)], heads, dtype)


def test_decoding_through_several_folds(device):
    check([(1, 5), *[(1, 1)] * (2 * RING + 3), (3, 32)], SMALL, torch.float16)


def test_a_prefill_after_every_filling_of_the_ring(device):
    decodes = [[int(step <= i) for i in range(RING + 1)] for step in range(RING + 1)]
    check([*decodes, [2] * (RING + 1), [1] * (RING + 1)], SMALL, torch.float16)


@pytest.mark.parametrize("heads", [SMALL, DeltaHeads(1, 2, 128, 4)], ids=str)
def test_rejected_drafts_leave_no_trace(heads, device):
    choose = random.Random(0).randint

    def run():
        rows = choose(1, RING)
        return rows, choose(1, rows)

    steps = [[run() for _ in range(3)] for _ in range(7)]
    check([((RING, 2), 1, 9), *steps, (1, 1, 1), (5, run(), 2)], heads, torch.float16)


def test_more_runs_than_blocks(device):
    check([[(2, 1 + i % 2) for i in range(40)], [(2, 2)] * 40], SMALL, torch.float16)


def test_more_prefills_than_blocks(device):
    check([[2 + i % 3 for i in range(20)], [1] * 20], SMALL, torch.float16)


@pytest.mark.parametrize("rate", [1e-4, 100.0], ids=["hardly", "at once"])
def test_a_state_that_decays(rate, device):
    check([(64, 97), (1, 1), (1, 1)], SMALL, torch.float16, rate=rate)


def test_keys_that_are_nearly_alike(device):
    """A repeated token makes a chunk's triangular system as ill-conditioned as it gets."""
    check([(100,), (1,)], SMALL, torch.float16, rate=1e-4, alike=10.0)


@needs_gpu
@pytest.mark.parametrize("sequences", [1, 7])
def test_real_shapes(sequences, dtype):
    steps = [[700 // sequences + i for i in range(sequences)], *[[1] * sequences] * (RING + 1)]
    steps += [[(4, 1 + i % 4) for i in range(sequences)]] * 3
    check([*steps, [40] * sequences], DeltaHeads(16, 48, 128, 4), dtype, 16, 16384)
