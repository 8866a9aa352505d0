"""Causal, grouped-query attention over the paged cache."""

from dataclasses import dataclass
from functools import cache as memoize

import torch
from torch.nn.functional import scaled_dot_product_attention

from headrace_kernels import runtime
from headrace_kernels.paged import BLOCK_TOKENS, SPAN_ROWS, Batch, Heads
from headrace_kernels.runtime import Card, blocks_for, require

_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32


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
    shared = (out, queries, cache, batch.counts, batch.positions, batch.tables, batch.blocks)
    constants = heads.constants | {"CAPPED": scoring.cap is not None}

    if batch.most_singles:
        teams = heads.kv * blocks_for(heads.queries // heads.kv, 8)
        # About one wave of blocks: few sequences split their contexts, and many need not.
        splits = max(1, min(_MOST_SPLITS, _wave(card) // (teams * batch.most_singles)))
        grid = (splits, teams, batch.most_singles)
        workspace = _workspace(card, queries.device, heads.padded_dim)
        kernel = card.kernel("attend_decode", cache.dtype, **constants, WARPS=4)
        kernel(grid, 128, *shared, *workspace, *scoring.arguments)
    if batch.has_spans:
        grid = (heads.queries, blocks_for(rows, SPAN_ROWS) + 4, 1)  # blocks loop over any more
        kernel = card.kernel("attend_prefill", cache.dtype, **constants)
        kernel(grid, 128, *shared, batch.spans, *scoring.arguments)
    return out


def _wave(card: Card) -> int:
    return 4 * card.multiprocessors


@memoize
def _workspace(card: Card, device: torch.device, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Partial results and arrival counts. Contexts are split only within one wave of blocks."""
    partials = torch.empty(_wave(card), 8, dim + 2, dtype=torch.float32, device=device)
    return partials, torch.zeros(_wave(card), dtype=torch.int32, device=device)


def attend_reference(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    singles, spans = batch.counts.tolist()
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
