"""Causal, grouped-query attention over the paged cache."""

from dataclasses import dataclass
from functools import cache as memoize

import torch
from torch.nn.functional import scaled_dot_product_attention

from headrace_kernels import runtime
from headrace_kernels.paged import BLOCK_TOKENS, SPAN_ROWS, Batch, Heads
from headrace_kernels.runtime import ByValue, Card, blocks_for, require
from headrace_kernels.tensor_map import tensor_map

_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32
_WAVE = 5  # blocks of four warps that fit a multiprocessor


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # counts the current token
    cap: float | None = None  # scores become cap * tanh(score / cap)

    @property
    def arguments(self) -> tuple[float, float, int]:
        return float(self.scale), float(self.cap or 0), min(self.window or _NO_WINDOW, _NO_WINDOW)


def attend(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    """Returns [rows, heads * dim], in which rows of padding hold anything."""
    card = runtime.card_of(queries)
    if card is None:
        return attend_reference(queries, cache, batch, heads, scoring)

    rows = len(batch.positions)
    require(queries, cache.dtype, rows, heads.queries, heads.padded_dim)
    require(cache, cache.dtype, len(cache), *heads.block_shape)
    out = queries.new_empty(rows, heads.queries * heads.dim)
    where = (batch.counts, batch.positions, batch.tables, batch.blocks)
    constants = heads.constants | {"CAPPED": scoring.cap is not None}

    if batch.most_singles:
        common = None
        if batch.has_common and scoring.window is None:
            sets = blocks_for(batch.most_singles * heads.queries // heads.kv, SPAN_ROWS)
            grid = (16 if 8 * heads.kv * sets <= card.multiprocessors else 8, heads.kv, sets)
            shape = (batch.most_singles, heads.queries, grid[0], heads.padded_dim + 2)
            common = queries.new_empty(shape, dtype=torch.float32)
            kernel = card.kernel("attend_common", cache.dtype, **constants)
            kernel(
                grid,
                128,
                common,
                queries,
                cache,
                batch.counts,
                batch.blocks,
                *scoring.arguments[:2],
            )
        teams = heads.kv * blocks_for(heads.queries // heads.kv, 8)
        warps, splits = _division(
            teams * batch.most_singles, card.multiprocessors, heads.padded_dim
        )
        workspace = _workspace(card, queries.device, heads.padded_dim)
        merged = (common, 0 if common is None else common.shape[2])
        kernel = card.kernel("attend_decode", cache.dtype, **constants, WARPS=warps)
        grid = (splits, teams, batch.most_singles)
        kernel(
            grid,
            32 * warps,
            out,
            queries,
            cache,
            *where,
            *workspace,
            *merged,
            *scoring.arguments,
        )

    if batch.has_spans:
        spans = blocks_for(rows, SPAN_ROWS) + 4  # blocks loop over any more
        rest = (*where, batch.spans, *scoring.arguments)
        if card.is_hopper and heads.padded_dim in (64, 128):
            ring = hopper_constants(heads)
            grid = (heads.kv * blocks_for(heads.queries // heads.kv, ring["TEAMS"]), spans, 1)
            kernel = card.kernel("attend_prefill_hopper", cache.dtype, **constants, **ring)
            kernel(grid, 128 * ring["TEAMS"], out, queries, _cache_map(cache), *rest)
        else:
            kernel = card.kernel("attend_prefill", cache.dtype, **constants)
            kernel((heads.queries, spans, 1), 128, out, queries, cache, *rest)
    return out


RING = (2, 128, 3, 1, 1)


def _division(contexts: int, multiprocessors: int, dim: int) -> tuple[int, int]:
    """Warps in a block and splits of a context, to make about one wave of blocks."""
    wide_wave = 2 * multiprocessors
    if dim <= 128 and (4 * contexts <= wide_wave or 0.8 * wide_wave <= contexts <= wide_wave):
        return 8, min(_MOST_SPLITS, wide_wave // contexts)  # fewer splits to merge, or none
    return 4, max(1, min(_MOST_SPLITS, _WAVE * multiprocessors // contexts))


def hopper_constants(heads: Heads) -> dict[str, int]:
    teams, keys, stages, resident, turns = RING if heads.queries > heads.kv else (1, 64, 3, 1, 0)
    shared_bytes = (4 * stages * keys + 128 * teams) * heads.padded_dim + 2048
    return {
        "TEAMS": teams,
        "KEYS": keys,
        "STAGES": stages,
        "RESIDENT": resident,
        "TAKE_TURNS": turns,
        "SHARED_BYTES": shared_bytes,
    }


def _cache_map(cache: torch.Tensor) -> ByValue:
    """A box is one KV head of one block, as [8 positions][key, value][64 dimensions] atoms."""
    dim = cache.shape[-1]
    axes = ((64, 1, 64), (8, dim, 8), (dim // 64, 64, dim // 64), (2, BLOCK_TOKENS * dim, 2))
    return tensor_map(cache, (*axes, (cache.numel() // (8 * dim) - 2, 8 * dim, 2)), swizzled=True)


@memoize
def _workspace(card: Card, device: torch.device, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Partial results and arrival counts. Contexts are split only within one wave of blocks."""
    partials = torch.empty(
        _WAVE * card.multiprocessors, 8, dim + 2, dtype=torch.float32, device=device
    )
    return partials, torch.zeros(_WAVE * card.multiprocessors, dtype=torch.int32, device=device)


def attend_reference(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    singles, spans, _ = batch.counts.tolist()
    runs = [(row, 1) for row in range(singles)] + batch.spans[: 2 * spans].view(-1, 2).tolist()
    positions, tables = batch.positions.tolist(), batch.tables.tolist()
    out = torch.zeros_like(queries)
    for row, count in runs:
        length = positions[row] + count
        blocks = batch.blocks[tables[row] :][: blocks_for(length, BLOCK_TOKENS)]
        k, v = cache[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
        # The heads that share a KV head become more rows of it.
        q = queries[row : row + count].float().transpose(0, 1).reshape(heads.kv, -1, k.shape[-1])
        context = torch.arange(length, device=q.device)
        distance = (context[-count:, None] - context).repeat(heads.queries // heads.kv, 1)
        visible = (distance >= 0) & (distance < (scoring.window or _NO_WINDOW))
        if scoring.cap is None:
            mixed = scaled_dot_product_attention(
                q[None], k[None], v[None], visible, scale=scoring.scale
            )
        else:
            scores = torch.tanh(q @ k.mT * (scoring.scale / scoring.cap)) * scoring.cap
            mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
        out[row : row + count] = mixed.reshape(heads.queries, count, -1).transpose(0, 1)
    return out[..., : heads.dim].flatten(1).contiguous()
