"""Causal, grouped-query attention over the paged cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from headrace_kernels import runtime
from headrace_kernels.attention.paged import BLOCK_TOKENS, Heads, cache_constants
from headrace_kernels.batch import TILE_ROWS, Batch
from headrace_kernels.runtime import Gpu, ceil_div, require
from headrace_kernels.runtime.arrivals import arrivals
from headrace_kernels.runtime.kernel import Argument, ByValue, Kernel
from headrace_kernels.runtime.tensor_map import tensor_map

MAX_SPLITS = 32
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # counts the current token
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: torch.Tensor | None = None  # float32: one more score for each head, with no value
    earliest: int = 0  # keys before it are not seen; only for decodes that share no prefix
    looks_ahead: bool = False  # a prefill's row also sees the tokens in `Batch.lookahead`


def attend(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    """Returns [rows, heads * value_dim], in which rows of padding hold anything.

    Blocks that lie wholly behind the window are never read, so a table may hold anything there.
    """
    gpu = runtime.gpu_of(queries)
    if gpu is None:
        return attend_reference(queries, cache, batch, heads, scoring)

    require(queries, queries.dtype, batch.rows, heads.queries, heads.padded_dim)
    require(scoring.sinks, torch.float32, heads.queries)
    out = queries.new_empty(batch.rows, heads.queries * heads.value_dim)
    launch = _Launch(gpu, out, queries, cache, batch, heads, scoring)
    if batch.max_decodes:
        shares = batch.prefixes is not None and scoring.window is None
        launch.decode(launch.shared_prefix() if shares else None)
    if batch.has_prefill and launch.suits_wgmma:
        launch.prefill_on_hopper()
    elif batch.has_prefill:
        launch.prefill()
    return out


@dataclass(slots=True)
class _Launch:
    gpu: Gpu
    out: torch.Tensor
    queries: torch.Tensor
    cache: torch.Tensor
    batch: Batch
    heads: Heads
    scoring: Scoring

    @property
    def suits_wgmma(self) -> bool:
        has_usual_heads = self.heads.padded_dim in (64, 128, 256) and not self.heads.latent
        return self.gpu.is_hopper and has_usual_heads and self.cache.itemsize == 2

    def shared_prefix(self) -> torch.Tensor:
        """Partial softmaxes over the prefixes that decodes have in common."""
        batch, heads = self.batch, self.heads
        query_tiles = ceil_div(batch.max_decodes * heads.group, TILE_ROWS)
        splits = 16 if 8 * heads.kv * query_tiles <= self.gpu.multiprocessors else 8
        shape = (batch.max_decodes, heads.queries, splits, heads.padded_value_dim + 2)
        partials = self.queries.new_empty(shape, dtype=torch.float32)
        cache: Argument = self.cache
        if self.suits_wgmma:
            kernel = self._kernel("attend_shared_prefix_hopper", **prefix_constants(heads))
            cache = self._cache_map()
        else:
            kernel = self._kernel("attend_shared_prefix")
        kernel.launch(
            (splits, heads.kv, query_tiles + 3),  # each further prefix may start a tile
            _prefill_threads(self.heads),
            partials=partials,
            queries=self.queries,
            cache=cache,
            counts=batch.counts,
            prefixes=batch.prefixes,
            rows=batch.rows,
            tables=batch.tables,
            blocks=batch.blocks,
            scale=self.scoring.scale,
            cap=self.scoring.cap or 0.0,
        )
        return partials

    def decode(self, prefix_partials: torch.Tensor | None) -> None:
        heads, rows = self.heads, self.batch.max_decodes
        head_tiles = heads.kv * ceil_div(heads.group, 8)
        warps, splits, is_one_wave = decode_tiling(
            head_tiles * rows, self.gpu.multiprocessors, heads.padded_dim
        )
        # A block has a slot for its own row's partial result, and one for a long row's.
        shape = (2 * rows * head_tiles * splits, 8, heads.padded_value_dim + 2)
        self._kernel("attend_decode", WARPS=warps, MAX_SPLITS=MAX_SPLITS).launch(
            (splits, head_tiles, rows),
            32 * warps,
            queries=self.queries,
            cache=self.cache,
            partials=self.queries.new_empty(shape, dtype=torch.float32),
            arrivals=arrivals(self.out.device, rows * head_tiles),
            prefixes=self.batch.prefixes,
            prefix_partials=prefix_partials,
            prefix_splits=0 if prefix_partials is None else prefix_partials.shape[2],
            earliest=self.scoring.earliest,
            # It pays only while memory idles: not in a later wave, nor after a prefix's kernel.
            prefetches=is_one_wave and prefix_partials is None,
            **self._arguments(),
        )

    def prefill(self) -> None:
        tiles = ceil_div(self.batch.rows, TILE_ROWS) + 4  # blocks loop over any more
        self._kernel("attend_prefill", LOOKS_AHEAD=self._lookahead is not None).launch(
            (self.heads.queries, tiles, 1),
            _prefill_threads(self.heads),
            queries=self.queries,
            cache=self.cache,
            tiles=self.batch.tiles,
            lookahead=self._lookahead,
            **self._arguments(),
        )

    def prefill_on_hopper(self) -> None:
        heads, dim = self.heads, self.heads.padded_dim
        constants = hopper_constants(heads) | {"LOOKS_AHEAD": self._lookahead is not None}
        warpgroups, atoms = constants["WARPGROUPS"], dim // 64
        query_axes = (
            (64, 1, 64),
            (self.batch.rows, heads.queries * dim, TILE_ROWS),
            (heads.queries * atoms, 64, warpgroups * atoms),
        )
        self._kernel("attend_prefill_hopper", **constants).launch(
            (self.gpu.multiprocessors, 1, 1),
            128 * (warpgroups + 1),
            queries=tensor_map(self.queries, query_axes, swizzled=True),
            cache=self._cache_map(),
            tiles=self.batch.tiles,
            lookahead=self._lookahead,
            **self._arguments(),
        )

    def _cache_map(self) -> ByValue:
        """A box is one KV head of one block. It lands as [8 positions][key, value][atom]."""
        cache, dim = self.cache, self.heads.padded_dim
        extent = (len(cache) - 1) * cache.stride(0) + self.heads.kv * cache.stride(1)
        axes = (
            (64, 1, 64),
            (8, dim, 8),
            (dim // 64, 64, dim // 64),
            (2, BLOCK_TOKENS * dim, 2),
            (extent // (8 * dim) - 2, 8 * dim, 2),
        )
        return tensor_map(cache, axes, swizzled=True)

    @property
    def _lookahead(self) -> torch.Tensor | None:
        return self.batch.lookahead if self.scoring.looks_ahead else None

    def _arguments(self) -> dict[str, Argument]:
        batch, scoring = self.batch, self.scoring
        return {
            "out": self.out,
            "counts": batch.counts,
            "positions": batch.positions,
            "tables": batch.tables,
            "blocks": batch.blocks,
            "sinks": scoring.sinks,
            "scale": scoring.scale,
            "cap": scoring.cap or 0.0,
            "window": min(scoring.window or _NO_WINDOW, _NO_WINDOW),
        }

    def _kernel(self, name: str, **constants: int) -> Kernel:
        half = self.queries.dtype
        constants |= cache_constants(self.cache, self.heads, half)
        capped, sinks = self.scoring.cap is not None, self.scoring.sinks is not None
        return self.gpu.kernel(name, half, CAPPED=capped, SINKS=sinks, **constants)


def _prefill_threads(heads: Heads) -> int:
    return 256 if heads.padded_dim > 256 else 128


class DecodeTiling(NamedTuple):
    warps: int  # in a block
    splits: int  # of a context
    is_one_wave: bool  # all the blocks run at once


def decode_tiling(contexts: int, multiprocessors: int, dim: int) -> DecodeTiling:
    """Makes about one wave of blocks, unless the contexts are too many.

    Half a wave is as quick when timed alone, but far slower between the Hopper gemms of a step.
    """
    resident_warps = 16 if dim <= 128 else 8
    wave = resident_warps * multiprocessors
    warps = 8 if dim <= 128 and 8 * contexts <= wave else 4
    fitting_splits = wave // (warps * contexts)
    return DecodeTiling(warps, max(1, min(MAX_SPLITS, fitting_splits)), fitting_splits > 0)


def hopper_constants(heads: Heads) -> dict[str, int]:
    warpgroups = min(2, heads.group)
    keys = 128 if heads.padded_dim <= 128 else 48  # three stages must fit beside the queries
    ring_bytes = 3 * keys * 4 * heads.padded_dim
    query_bytes = warpgroups * TILE_ROWS * 2 * heads.padded_dim
    return {"WARPGROUPS": warpgroups, "KEYS": keys, "SHARED_BYTES": ring_bytes + query_bytes + 2048}


def prefix_constants(heads: Heads) -> dict[str, int]:
    stages, row_bytes = 3 if heads.padded_dim <= 64 else 2, 2 * heads.padded_dim
    shared_bytes = (2 * stages + 1) * TILE_ROWS * row_bytes + 2048
    return {"KEYS": TILE_ROWS, "STAGES": stages, "SHARED_BYTES": shared_bytes}


def attend_reference(
    queries: torch.Tensor, cache: torch.Tensor, batch: Batch, heads: Heads, scoring: Scoring
) -> torch.Tensor:
    window = scoring.window or _NO_WINDOW
    out = queries.new_zeros(len(queries), heads.queries, heads.padded_value_dim)
    for rows, start, table in batch.sequences():
        count = rows.stop - rows.start
        first_block = max(0, start - window + 1) // BLOCK_TOKENS
        context = torch.arange(first_block * BLOCK_TOKENS, start + count, device=queries.device)
        blocks = table[first_block : ceil_div(start + count, BLOCK_TOKENS)]
        kept = cache[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, : len(context)].float()
        k = kept[0]
        v = k[..., heads.dim - heads.latent : heads.dim] if heads.latent else kept[1]
        # The heads that share a KV head become more rows of it.
        q = queries[rows].float().transpose(0, 1).reshape(heads.kv, -1, k.shape[-1])
        distance = (context[-count:, None] - context).repeat(heads.group, 1)
        ahead: torch.Tensor | int = 0
        if scoring.looks_ahead and batch.lookahead is not None:
            ahead = batch.lookahead[rows, None].repeat(heads.group, 1)
        visible = (distance >= -ahead) & (distance < window) & (context >= scoring.earliest)
        if scoring.cap is None and scoring.sinks is None:
            mixed = scaled_dot_product_attention(
                q[None], k[None], v[None], visible, scale=scoring.scale
            )
        else:
            mixed = _weights(q @ k.mT, visible, scoring) @ v
        out[rows] = mixed.reshape(heads.queries, count, -1).transpose(0, 1)
    return out[..., : heads.value_dim].flatten(1).contiguous()


def _weights(products: torch.Tensor, visible: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """From [KV heads, their heads x rows, context] products of queries and keys."""
    scores = products * scoring.scale
    if scoring.cap is not None:
        scores = torch.tanh(scores / scoring.cap) * scoring.cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.view(len(scores), -1, 1)
    sinks = sinks.repeat_interleave(scores.shape[1] // sinks.shape[1], dim=1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
