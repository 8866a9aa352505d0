from dataclasses import replace

import pytest
import torch

from harness.paged import scattered_batch
from headrace_kernels import runtime
from headrace_kernels.attention.attend import Scoring, attend, attend_reference, decode_tiling
from headrace_kernels.attention.hints import SharedPrefix
from headrace_kernels.attention.paged import BLOCK_TOKENS, Heads
from headrace_kernels.attention.rotate import (
    HeadNorms,
    Rotary,
    rotate_and_store,
    rotate_and_store_reference,
)
from headrace_kernels.elementwise.norm import Norm
from headrace_kernels.elementwise.quantize_rows import FP8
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


def random_qkv(batch, heads, dtype, kv_parts=2):
    kv_parts = 1 if heads.latent else kv_parts
    wider = torch.randn(batch.rows, 8 + (heads.queries + kv_parts * heads.kv) * heads.dim)
    return wider.to(dtype)[:, 8:]


def check_attention(
    sequences,
    heads,
    scoring,
    dtype,
    padding=0,
    shared=0,
    long_decodes=0,
    cache_dtype=None,
    images=(),
):
    """`shared` is the tokens that all decodes share, or a list of prefixes.

    Each of `images` is a range of the step's rows.
    """
    decodes = range(sum(rows == 1 for _, rows in sequences))
    prefixes = (
        [SharedPrefix(decodes, shared)] if shared and isinstance(shared, int) else shared or ()
    )
    batch = scattered_batch(sequences, padding, long_decodes, prefixes)
    if images:
        batch = replace(batch, lookahead=torch.zeros_like(batch.positions))
    for rows in images:
        batch.lookahead[rows.start : rows.stop] = torch.arange(len(rows)).flip(0)
    cache = cache_with_contexts(batch, heads, dtype)
    queries = 2 * rotate_and_store_reference(random_qkv(batch, heads, dtype), cache, batch, heads)
    tables = [table for _, _, table in batch.sequences()]
    for (first, *others), tokens in prefixes:
        for row in others:
            tables[row][: tokens // BLOCK_TOKENS] = tables[first][: tokens // BLOCK_TOKENS]
    cache[-1] = torch.nan
    for _, start, table in batch.sequences():
        if scoring.window:  # blocks behind it have gone to other sequences
            table[: max(0, start - scoring.window + 1) // BLOCK_TOKENS] = len(cache) - 1

    real, cache = batch.positions >= 0, cache.to(cache_dtype or dtype)
    expected = attend_reference(queries.float(), cache, batch, heads, scoring)[real]
    for _ in range(2):  # a launch must leave its workspace fit for the next
        assert_close(attend(queries, cache, batch, heads, scoring)[real], expected, roundings=3)


def random_norms(heads, dtype, value=False):
    norms = (Norm(torch.randn(heads.dim).to(dtype), None, 1e-6, offset=1) for _ in range(2))
    return HeadNorms(*norms, value)


@pytest.mark.parametrize("heads", [Heads(4, 2, 64), Heads(3, 1, 80), Heads(2, 2, 256)], ids=str)
@pytest.mark.parametrize("rotated", [0, 0.25, 1])
def test_rotate_and_store(heads, rotated, dtype):
    pairs = int(rotated * heads.dim / 2)
    extras = Rotary(torch.randn(41, pairs, 2), pairs), random_norms(heads, dtype)
    check_rotating(heads, dtype, extras if rotated else ())


@pytest.mark.parametrize(
    ("heads", "kv_parts"), [(Heads(4, 2, 512), 1), (Heads(4, 2, 64), 0), (Heads(3, 1, 80, 64), 1)]
)
def test_values_from_keys_a_shared_cache_and_a_latent(heads, kv_parts, device):
    rotary = Rotary(torch.randn(91, 8, 2), heads.dim // 2, query_scales=torch.rand(41) + 1)
    extras = rotary, random_norms(heads, torch.float16, value=True)
    check_rotating(heads, torch.float16, extras, kv_parts, shift=50)


def test_three_axes_of_positions(device):
    rotary = Rotary(torch.randn(91, 32, 2), 32, axis_pairs=(11, 10))
    for shift in (torch.randint(1, 50, (3, 24), dtype=torch.int32), 7):  # with images, and without
        check_rotating(Heads(2, 1, 256), torch.float16, [rotary], shift=shift)


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(3, 1, 80), Heads(3, 1, 256)], ids=str)
def test_many_rows_give_each_warp_several_heads(heads, device):
    extras = Rotary(torch.randn(41, 16, 2), 16), random_norms(heads, torch.float16, value=True)
    check_rotating(heads, torch.float16, extras, padding=250)


def check_rotating(heads, dtype, extras, kv_parts=2, shift=None, padding=2):
    batch = scattered_batch([(40, 1), (13, 21)], padding)
    batch = replace(batch, rotary_positions=None if shift is None else batch.positions + shift)
    qkv, real = random_qkv(batch, heads, dtype, kv_parts), batch.positions >= 0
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


@pytest.mark.parametrize(
    "heads", [Heads(2, 1, 512), Heads(9, 1, 576, latent=512), Heads(3, 1, 80, latent=64)], ids=str
)
def test_wide_heads_and_latents(heads, device):
    sequences = [(64, 1), (64 + 15, 1), (150, 1), (0, 2), (30, 20)]
    for shared in (0, 64):
        check_attention(sequences, heads, Scoring(0.05), torch.float16, padding=1, shared=shared)


@pytest.mark.parametrize(
    "heads", [Heads(4, 2, 128), Heads(2, 1, 512), Heads(3, 1, 80, latent=64)], ids=str
)
def test_a_cache_in_fp8(heads, dtype):
    sequences = [(64, 1), (64 + 15, 1), (150, 1), (0, 2), (30, 70)]
    check_attention(sequences, heads, Scoring(0.05), dtype, 1, shared=64, cache_dtype=FP8)


def test_keys_and_values_are_rounded_to_fp8_as_torch_rounds_them(device):
    """Every float16 that is finite, large ones included."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num(0, 0, 0)
    heads, batch = Heads(2, 2, 64), scattered_batch([(0, 256)])
    qkv = torch.cat([every.new_zeros(256, 128), every.view(256, -1)], 1)
    cache, expected = (empty_cache(batch, heads, torch.float16).zero_().to(FP8) for _ in range(2))
    rotate_and_store(qkv, cache, batch, heads)
    rotate_and_store_reference(qkv, expected, batch, heads)
    assert torch.equal(cache.float(), expected.float())


@pytest.mark.parametrize("heads", [Heads(4, 2, 128), Heads(2, 1, 256)], ids=str)
@pytest.mark.parametrize("window", [None, 24])
def test_an_images_tokens_see_its_later_ones(heads, window, device):
    """One image spans three tiles of rows, one began before the step, and one ends its prefill."""
    scoring, sequences = Scoring(0.1, window, looks_ahead=True), [(40, 1), (0, 170), (50, 70)]
    images = range(5, 150), range(171, 190), range(200, 241)
    check_attention(sequences, heads, scoring, torch.float16, padding=1, images=images)


@pytest.mark.parametrize("window", [None, 16])
def test_sinks(window, device):
    scoring = Scoring(0.125, window, sinks=torch.tensor([-200, -1, 0, 1, 2, 3, 4, 5, 200.0]))
    check_attention([(0, 1), (333, 1), (150, 70)], Heads(9, 3, 64), scoring, torch.float16)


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


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(11, 1, 32)], ids=str)
def test_several_prefixes_beside_rows_that_share_none(heads, device):
    """There are more of them than the grid has room for, and one needs two sets of queries."""
    pairs = [SharedPrefix([row, row + 7], 64 * (1 + row % 3)) for row in range(1, 8)]
    prefixes = [*pairs, SharedPrefix(range(16, 23), 128)]
    sequences = [(192 + 5 * i, 1) for i in range(23)] + [(5, 9)]
    check_attention(sequences, heads, Scoring(0.125), torch.float16, 1, prefixes, long_decodes=2)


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
        Heads(32, 4, 512),
        Heads(20, 1, 576, latent=512),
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
