from dataclasses import replace

import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.attention import Scoring, _division, attend, attend_reference
from headrace_kernels.norm import Norm
from headrace_kernels.paged import (
    BLOCK_TOKENS,
    SPAN_ROWS,
    Batch,
    Heads,
    rotate_and_store,
    rotate_and_store_reference,
)
from tests.kernels.support import assert_close, needs_gpu


def scattered_batch(sequences, padding=0, long_rows=0):
    """A batch of (cached tokens, new rows), with its blocks in random places."""
    positions, tables, spans, listed = [], [], [], 0
    for cached, rows in sequences:
        for start in range(0, rows * (rows > 1), SPAN_ROWS):
            spans += [len(positions) + start, min(SPAN_ROWS, rows - start)]
        positions += range(cached, cached + rows)
        tables += [listed] * rows
        listed += -(-(cached + rows) // BLOCK_TOKENS)
    singles = sum(rows == 1 for _, rows in sequences)
    counts = [singles, len(spans) // 2, 0, long_rows]
    lists = counts, positions + [-1] * padding, tables + [0] * padding, spans
    tensors = (torch.tensor(values, dtype=torch.int32) for values in lists)
    return Batch(*tensors, torch.randperm(listed).int(), singles + padding, bool(spans))


def empty_cache(batch, heads, dtype):
    """NaN stands for what another sequence left behind."""
    return torch.full((len(batch.blocks), *heads.block_shape), torch.nan, dtype=dtype)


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
    return torch.randn(len(batch.positions), (heads.queries + 2 * heads.kv) * heads.dim).to(dtype)


def check_attention(sequences, heads, scoring, dtype, padding=0, common=0, long_rows=0):
    batch = scattered_batch(sequences, padding, long_rows)
    cache = cache_with_contexts(batch, heads, dtype)
    if common:
        batch, batch.counts[2] = replace(batch, has_common=True), common
        for table in batch.tables[: batch.counts[0]].tolist():
            batch.blocks[table:][: common // BLOCK_TOKENS] = batch.blocks[
                : common // BLOCK_TOKENS
            ].clone()
    queries = 2 * rotate_and_store_reference(random_qkv(batch, heads, dtype), cache, batch, heads)

    real = batch.positions >= 0
    expected = attend_reference(queries.float(), cache, batch, heads, scoring)[real]
    for _ in range(2):  # a launch must leave its workspace fit for the next
        assert_close(attend(queries, cache, batch, heads, scoring)[real], expected, roundings=3)


@pytest.mark.parametrize("heads", [Heads(4, 2, 64), Heads(3, 1, 80), Heads(2, 2, 256)], ids=str)
@pytest.mark.parametrize("plain", [False, True])
def test_rotate_and_store(heads, plain, dtype):
    batch = scattered_batch([(40, 1), (13, 21)], padding=2)
    qkv, real = random_qkv(batch, heads, dtype), batch.positions >= 0
    norms = tuple(Norm(torch.randn(heads.dim).to(dtype), None, 1e-6) for _ in range(2))
    extras = () if plain else (torch.randn(41, heads.dim // 2, 2), norms)
    cache, expected_cache = (empty_cache(batch, heads, dtype) for _ in range(2))

    expected = rotate_and_store_reference(qkv, expected_cache, batch, heads, *extras)
    assert_close(rotate_and_store(qkv, cache, batch, heads, *extras)[real], expected[real])
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_close(cache.nan_to_num(), expected_cache.nan_to_num())


@pytest.mark.parametrize(
    "heads", [Heads(4, 1, 128), Heads(9, 3, 64), Heads(11, 1, 32), Heads(2, 2, 80)], ids=str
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
    [(Heads(9, 3, 64), None), (Heads(11, 1, 32), None), (Heads(9, 3, 64), 100)],
    ids=str,
)
def test_a_common_prefix(heads, window, device):
    sequences = [(192 + 9 * i, 1) for i in range(7)] + [(5, 9)]
    check_attention(sequences, heads, Scoring(0.125, window), torch.float16, padding=1, common=192)


@pytest.mark.parametrize(
    ("long_rows", "rows", "window", "common"),
    [(1, 3, None, 0), (2, 7, None, 0), (3, 3, None, 0), (2, 7, 300, 0), (1, 9, None, 64)],
)
def test_long_rows_are_shared_out(long_rows, rows, window, common, device):
    lengths = [900 - 250 * i for i in range(long_rows)] + [64 + 31 * i for i in range(rows)]
    sequences = [(length, 1) for length in lengths[:rows]] + [(5, 9)]
    scoring = Scoring(0.125, window)
    check_attention(sequences, Heads(9, 3, 64), scoring, torch.float16, 2, common, long_rows)


def test_more_spans_than_blocks(device):
    check_attention([(i, 2) for i in range(9)], Heads(9, 3, 64), Scoring(0.2), torch.float16)


@needs_gpu
@pytest.mark.parametrize(
    "sequences", [[(8191, 1)], [(37 * i, 1) for i in range(130)], [(700, 1), (3000, 1100)]]
)
@pytest.mark.parametrize(
    "heads", [Heads(32, 8, 128), Heads(71, 1, 64), Heads(28, 4, 128), Heads(3, 3, 128)], ids=str
)
def test_long_contexts(sequences, heads, device):
    check_attention(sequences, heads, Scoring(heads.dim**-0.5), torch.float16)


@needs_gpu
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(71, 1, 64)], ids=str)
def test_each_side_of_every_change_of_splits(heads, device):
    teams, card = heads.kv * -(-heads.sharing // 8), runtime.card_of(torch.empty(0))

    def dispatch(rows):
        return _division(teams * rows, card.multiprocessors, heads.padded_dim)

    edges = [n for n in range(1, 256) if dispatch(n) != dispatch(n + 1)]
    for rows in sorted({n + extra for n in edges for extra in (0, 1)}):
        sequences = [(4200, 1), (1500, 1), *((11 * i, 1) for i in range(rows))][:rows]
        check_attention(sequences, heads, Scoring(0.1), torch.float16, long_rows=min(rows // 3, 2))
