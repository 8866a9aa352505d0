import pytest
import torch

from harness.paged import scattered_batch
from headrace_kernels import runtime
from headrace_kernels.attention.attend import Scoring, attend, attend_reference, decode_tiling
from headrace_kernels.attention.paged import (
    BLOCK_TOKENS,
    Heads,
    rotate_and_store,
    rotate_and_store_reference,
)
from headrace_kernels.elementwise.norm import Norm
from tests.kernels.support import assert_close, needs_gpu


def empty_cache(batch, heads, dtype):
    """NaN stands for what another sequence left behind. Blocks lie apart, as in a shared plane."""
    blocks = len(batch.blocks) + 1
    return torch.full((blocks, 2, *heads.block_shape), torch.nan, dtype=dtype)[:, 1]


def cache_with_contexts(batch, heads, dtype):
    """Random keys and values, with NaN after each sequence's last."""
    cache = empty_cache(batch, heads, dtype).normal_()
    cache[..., heads.dim :] = 0
    rows = zip(batch.tables.tolist(), batch.positions.tolist(), strict=True)
    for table, last in {table: position for table, position in rows if position >= 0}.items():
        block = batch.blocks[table + last // BLOCK_TOKENS]
        cache[block, :, :, last % BLOCK_TOKENS + 1 :] = torch.nan
    return cache


def random_qkv(batch, heads, dtype):
    wider = torch.randn(batch.rows, 8 + (heads.queries + 2 * heads.kv) * heads.dim)
    return wider.to(dtype)[:, 8:]


def check_attention(sequences, heads, scoring, dtype, padding=0, shared=0, long_decodes=0):
    batch = scattered_batch(sequences, padding, long_decodes, shared)
    cache = cache_with_contexts(batch, heads, dtype)
    queries = 2 * rotate_and_store_reference(random_qkv(batch, heads, dtype), cache, batch, heads)
    prefix = batch.blocks[: shared // BLOCK_TOKENS].clone()
    cache[-1] = torch.nan
    for rows, start, table in batch.sequences():
        if rows.stop - rows.start == 1:
            table[: len(prefix)] = prefix
        if scoring.window:  # blocks behind it have gone to other sequences
            table[: max(0, start - scoring.window + 1) // BLOCK_TOKENS] = len(cache) - 1

    real = batch.positions >= 0
    expected = attend_reference(queries.float(), cache, batch, heads, scoring)[real]
    for _ in range(2):  # a launch must leave its workspace fit for the next
        assert_close(attend(queries, cache, batch, heads, scoring)[real], expected, roundings=3)


@pytest.mark.parametrize("heads", [Heads(4, 2, 64), Heads(3, 1, 80), Heads(2, 2, 256)], ids=str)
@pytest.mark.parametrize("rotated", [0, 0.25, 1])
def test_rotate_and_store(heads, rotated, dtype):
    batch = scattered_batch([(40, 1), (13, 21)], padding=2)
    qkv, real = random_qkv(batch, heads, dtype), batch.positions >= 0
    norms = tuple(Norm(torch.randn(heads.dim).to(dtype), None, 1e-6, offset=1) for _ in range(2))
    extras = (torch.randn(41, int(rotated * heads.dim / 2), 2), norms) if rotated else ()
    cache, expected_cache = (empty_cache(batch, heads, dtype) for _ in range(2))

    expected = rotate_and_store_reference(qkv, expected_cache, batch, heads, *extras)
    assert_close(rotate_and_store(qkv, cache, batch, heads, *extras)[real], expected[real])
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_close(cache.nan_to_num(), expected_cache.nan_to_num())


@pytest.mark.parametrize(
    "heads",
    [Heads(4, 1, 128), Heads(9, 3, 64), Heads(11, 1, 32), Heads(2, 2, 80), Heads(3, 1, 256)],
    ids=str,
)
def test_a_mixed_batch(heads, dtype):
    sequences = [(0, 1), (15, 1), (16, 1), (300, 1), (0, 2), (0, 65), (70, 30)]
    check_attention(sequences, heads, Scoring(heads.dim**-0.5), dtype, padding=2)


@pytest.mark.parametrize("window", [1, 16, 100])
def test_a_sliding_window(window, device):
    scoring = Scoring(0.125, window)
    check_attention([(5, 1), (333, 1), (150, 70)], Heads(9, 3, 64), scoring, torch.float16)


def test_wide_heads_with_capped_scores(device):
    check_attention([(90, 1), (20, 40)], Heads(2, 1, 256), Scoring(0.1, cap=2.0), torch.float16)


@pytest.mark.parametrize(
    ("heads", "window"),
    [
        (Heads(9, 3, 64), None),
        (Heads(11, 1, 32), None),
        (Heads(2, 1, 256), None),
        (Heads(9, 3, 64), 100),
    ],
    ids=str,
)
def test_a_shared_prefix(heads, window, device):
    sequences = [(192 + 9 * i, 1) for i in range(7)] + [(5, 9)]
    check_attention(sequences, heads, Scoring(0.125, window), torch.float16, padding=1, shared=192)


@pytest.mark.parametrize(
    ("long_decodes", "rows", "window", "shared"),
    [(1, 3, None, 0), (2, 7, None, 0), (3, 3, None, 0), (2, 7, 300, 0), (1, 9, None, 64)],
)
def test_long_decodes_are_shared_out(long_decodes, rows, window, shared, device):
    lengths = [900 - 250 * i for i in range(long_decodes)] + [64 + 31 * i for i in range(rows)]
    sequences = [(length, 1) for length in lengths[:rows]] + [(5, 9)]
    scoring = Scoring(0.125, window)
    check_attention(sequences, Heads(9, 3, 64), scoring, torch.float16, 2, shared, long_decodes)


def test_more_tiles_than_blocks(device):
    check_attention([(i, 2) for i in range(9)], Heads(9, 3, 64), Scoring(0.2), torch.float16)


@needs_gpu
@pytest.mark.parametrize(
    "sequences", [[(8191, 1)], [(37 * i, 1) for i in range(130)], [(700, 1), (3000, 1100)]]
)
@pytest.mark.parametrize(
    "heads",
    [
        Heads(32, 8, 128),
        Heads(71, 1, 64),
        Heads(28, 4, 128),
        Heads(3, 3, 128),
        Heads(24, 4, 256),
        Heads(2, 2, 256),
    ],
    ids=str,
)
def test_long_contexts(sequences, heads, device):
    check_attention(sequences, heads, Scoring(heads.dim**-0.5), torch.float16)


@needs_gpu
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(71, 1, 64), Heads(24, 4, 256)], ids=str)
def test_each_side_of_every_change_of_splits(heads, device):
    head_tiles, gpu = heads.kv * -(-heads.group // 8), runtime.gpu_of(torch.empty(0))

    def dispatch(rows):
        return decode_tiling(head_tiles * rows, gpu.multiprocessors, heads.padded_dim)

    edges = [n for n in range(1, 256) if dispatch(n) != dispatch(n + 1)]
    for rows in sorted({n + extra for n in edges for extra in (0, 1)}):
        sequences = [(4200, 1), (1500, 1), *((11 * i, 1) for i in range(rows))][:rows]
        check_attention(
            sequences, heads, Scoring(0.1), torch.float16, long_decodes=min(rows // 3, 2)
        )
