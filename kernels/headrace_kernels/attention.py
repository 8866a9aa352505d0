"""Causal, grouped-query attention over the paged cache."""

from dataclasses import dataclass
from functools import cache as memoize

import torch
from torch.nn.functional import scaled_dot_product_attention

from headrace_kernels import runtime
from headrace_kernels.paged import BLOCK_TOKENS, SPAN_ROWS, Batch, Heads
from headrace_kernels.runtime import Argument, Card, Kernel, blocks_for, require
from headrace_kernels.tensor_map import tensor_map

_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32
_RESIDENT_WARPS = 16  # of attend_decode, on a multiprocessor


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
    launch = _Launch(card, out, queries, cache, batch, heads, scoring)
    if batch.most_singles:
        launch.decode(launch.common() if batch.has_common and scoring.window is None else None)
    if batch.has_spans and card.is_hopper and heads.padded_dim in (64, 128):
        launch.prefill_on_hopper()
    elif batch.has_spans:
        launch.prefill()
    return out


@dataclass(slots=True)
class _Launch:
    card: Card
    out: torch.Tensor
    queries: torch.Tensor
    cache: torch.Tensor
    batch: Batch
    heads: Heads
    scoring: Scoring

    def common(self) -> torch.Tensor:
        batch, heads = self.batch, self.heads
        sets = blocks_for(batch.most_singles * heads.sharing, SPAN_ROWS)
        splits = 16 if 8 * heads.kv * sets <= self.card.multiprocessors else 8
        shape = (batch.most_singles, heads.queries, splits, heads.padded_dim + 2)
        partials = self.queries.new_empty(shape, dtype=torch.float32)
        arguments = (partials, self.queries, self.cache, batch.counts, batch.blocks)
        self._kernel("attend_common")(
            (splits, heads.kv, sets), 128, *arguments, *self.scoring.arguments[:2]
        )
        return partials

    def decode(self, common: torch.Tensor | None) -> None:
        card, heads, rows = self.card, self.heads, self.batch.most_singles
        teams = heads.kv * blocks_for(heads.sharing, 8)
        warps, splits = _division(teams * rows, card.multiprocessors, heads.padded_dim)
        # A block has a slot for its own row's partial result, and one for a long row's.
        shape = (2 * rows * teams * splits, 8, heads.padded_dim + 2)
        partials = self.queries.new_empty(shape, dtype=torch.float32)
        arrivals = _arrivals(self.out.device, 1 << (rows * teams).bit_length())
        merging = (partials, arrivals, common, 0 if common is None else common.shape[2])
        arguments = (self.out, self.queries, self.cache, *self._where, *merging)
        kernel = self._kernel("attend_decode", WARPS=warps, MOST_SPLITS=_MOST_SPLITS)
        kernel((splits, teams, rows), 32 * warps, *arguments, *self.scoring.arguments)

    def prefill(self) -> None:
        spans = blocks_for(len(self.out), SPAN_ROWS) + 4  # blocks loop over any more
        self._kernel("attend_prefill")(
            (self.heads.queries, spans, 1),
            128,
            self.out,
            self.queries,
            self.cache,
            *self._for_spans,
        )

    def prefill_on_hopper(self) -> None:
        constants, dim = hopper_constants(self.heads), self.heads.padded_dim
        teams, atoms = constants["TEAMS"], dim // 64
        rows = (len(self.out), self.heads.queries * dim, SPAN_ROWS)
        queries = ((64, 1, 64), rows, (self.heads.queries * atoms, 64, teams * atoms))
        # One KV head of one cache block, as [8 positions][key, value][64 dimensions] atoms.
        octaves = (self.cache.numel() // (8 * dim) - 2, 8 * dim, 2)
        cache = ((64, 1, 64), (8, dim, 8), (atoms, 64, atoms), (2, BLOCK_TOKENS * dim, 2), octaves)
        maps = tensor_map(self.queries, queries, True), tensor_map(self.cache, cache, True)
        kernel = self._kernel("attend_prefill_hopper", **constants)
        kernel(
            (self.card.multiprocessors, 1, 1), 128 * (teams + 1), self.out, *maps, *self._for_spans
        )

    @property
    def _where(self) -> tuple[torch.Tensor, ...]:
        return self.batch.counts, self.batch.positions, self.batch.tables, self.batch.blocks

    @property
    def _for_spans(self) -> tuple[Argument, ...]:
        return *self._where, self.batch.spans, *self.scoring.arguments

    def _kernel(self, name: str, **constants: int) -> Kernel:
        capped = self.scoring.cap is not None
        return self.card.kernel(
            name, self.cache.dtype, **self.heads.constants, CAPPED=capped, **constants
        )


def _division(contexts: int, multiprocessors: int, dim: int) -> tuple[int, int]:
    """Warps in a block and splits of a context, to make about one wave of blocks.

    Half a wave is as quick when timed alone, but far slower between the Hopper products of a step.
    """
    wave = _RESIDENT_WARPS * multiprocessors
    warps = 8 if dim <= 128 and 8 * contexts <= wave else 4
    return warps, max(1, min(_MOST_SPLITS, wave // (warps * contexts)))


def hopper_constants(heads: Heads) -> dict[str, int]:
    teams = min(2, heads.sharing)
    ring, queries = 3 * 128 * 4 * heads.padded_dim, teams * SPAN_ROWS * 2 * heads.padded_dim
    return {"TEAMS": teams, "SHARED_BYTES": ring + queries + 2048}


@memoize
def _arrivals(device: torch.device, count: int) -> torch.Tensor:
    """Counters that each launch leaves at zero for the next."""
    return torch.zeros(count, dtype=torch.int32, device=device)


def attend_reference(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    singles, spans, *_ = batch.counts.tolist()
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
        distance = (context[-count:, None] - context).repeat(heads.sharing, 1)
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
