"""The gated delta net's convolution and recurrence.

For each head and token: S = decay * S, then S += key * (beta * (value - S^T key))^T, and the
output is S^T query.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import silu, softplus

from headrace_kernels import runtime
from headrace_kernels.batch import TILE_ROWS, Batch, Counts
from headrace_kernels.recurrent.state import RING, DeltaHeads, State, StateCache
from headrace_kernels.runtime import Gpu, ceil_div, require
from headrace_kernels.runtime.kernel import Argument, Kernel

_FACTOR_WORDS = 36  # the size of `Factors` in chunk.cuh
_SCANS_AT_ONCE = 16  # sequences; blocks loop over any more


@dataclass(frozen=True)
class DeltaWeights:
    """All in float32. A token's decay is exp(-rate * softplus(its logit + bias))."""

    convolution: torch.Tensor  # [conv_width, channels]; the last tap is the current token's
    decay_rates: torch.Tensor  # [heads]
    decay_biases: torch.Tensor  # [heads]


def delta_net(
    qkv: torch.Tensor,
    gates: torch.Tensor,
    cache: StateCache,
    batch: Batch,
    heads: DeltaHeads,
    weights: DeltaWeights,
) -> torch.Tensor:
    """Advances each sequence's state. Returns [rows, heads * dim], where padding holds anything.

    A row of `qkv` is all queries, all keys, all values. A row of `gates` is each head's decay
    logit, and then each head's beta logit.
    """
    gpu = runtime.gpu_of(qkv)
    if gpu is None:
        return delta_net_reference(qkv, gates, cache, batch, heads, weights)

    require(qkv, qkv.dtype, batch.rows, heads.channels, strided=True)
    require(gates, qkv.dtype, batch.rows, 2 * heads.values)
    require(cache.pool, torch.float32, *cache.pool.shape)
    require(weights.convolution, torch.float32, heads.conv_width, heads.channels)
    out = qkv.new_empty(batch.rows, heads.values * heads.dim)
    launch = _Launch(gpu, out, qkv, gates, cache, batch, heads, weights)
    if batch.max_decodes:
        launch.decode()
    if batch.has_prefill:
        launch.prefill()
    return out


@dataclass(slots=True)
class _Launch:
    gpu: Gpu
    out: torch.Tensor
    qkv: torch.Tensor
    gates: torch.Tensor
    cache: StateCache
    batch: Batch
    heads: DeltaHeads
    weights: DeltaWeights

    def decode(self) -> None:
        heads, rows = self.heads, self.batch.max_decodes
        multiprocessors, has_drafts = self.gpu.multiprocessors, self.batch.has_drafts
        tiling = decode_constants(heads, rows, multiprocessors, has_drafts)
        # Runs are fewer than rows, and even a block that finds none takes a microsecond.
        one_wave = ceil_div(2 * multiprocessors, heads.values)
        runs = min(rows, max(rows // 4, one_wave)) if has_drafts else rows
        self._kernel("delta_decode", **tiling).launch(
            (heads.values, runs, 1),
            2 * heads.dim,
            out=self.out,
            qkv=self.qkv,
            qkv_stride=self.qkv.stride(0),
            gates=self.gates,
            conv_weights=self.weights.convolution,
            decay_rates=self.weights.decay_rates,
            decay_biases=self.weights.decay_biases,
            runs=self.batch.runs,
            **self._state_arguments(),
        )

    def prefill(self) -> None:
        batch, heads, qkv = self.batch, self.heads, self.qkv
        tiles = ceil_div(batch.rows, TILE_ROWS) + 4  # blocks loop over any more
        mixed = qkv.new_empty(batch.rows, heads.channels)
        factors = qkv.new_empty(batch.rows, heads.values, _FACTOR_WORDS, dtype=torch.int32)
        self._kernel("delta_convolve").launch(
            (heads.channels // heads.dim, tiles, 1),
            128,
            mixed=mixed,
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            conv_weights=self.weights.convolution,
            prefills=batch.prefills,
            tiles=batch.tiles,
            **self._state_arguments(),
        )
        self._kernel("delta_solve").launch(
            (heads.keys, tiles, 1),
            64,
            factors=factors,
            mixed=mixed,
            gates=self.gates,
            decay_rates=self.weights.decay_rates,
            decay_biases=self.weights.decay_biases,
            counts=batch.counts,
            tiles=batch.tiles,
        )
        self._kernel("delta_scan").launch(
            (heads.values, min(batch.rows // 2, _SCANS_AT_ONCE), 1),
            2 * heads.dim,
            out=self.out,
            mixed=mixed,
            factors=factors,
            prefills=batch.prefills,
            **self._state_arguments(),
        )

    def _state_arguments(self) -> dict[str, Argument]:
        cache, batch = self.cache, self.batch
        return {
            "pool": cache.pool,
            "pool_blocks": cache.pool.shape[1],
            "first_word": cache.first_word,
            "counts": batch.counts,
            "positions": batch.positions,
            "tables": batch.tables,
            "blocks": batch.blocks,
        }

    def _kernel(self, name: str, **constants: int) -> Kernel:
        planes, _, slice_words = self.cache.pool.shape
        constants |= state_constants(self.heads, planes, slice_words)
        return self.gpu.kernel(name, self.qkv.dtype, **constants)


def state_constants(heads: DeltaHeads, planes: int, slice_words: int) -> dict[str, int]:
    return {
        "KEY_HEADS": heads.keys,
        "HEADS": heads.values,
        "DIM": heads.dim,
        "CONV_WIDTH": heads.conv_width,
        "RING": RING,
        "PLANES": planes,
        "SLICE_WORDS": slice_words,
    }


def decode_constants(
    heads: DeltaHeads, rows: int, multiprocessors: int, has_drafts: bool
) -> dict[str, int]:
    """With one wave of blocks, each fetches its whole matrix early. With more, occupancy counts."""
    part_rows = heads.dim // 8
    if has_drafts or heads.values * rows <= 2 * multiprocessors:
        return {"DEPTH": part_rows, "RESIDENT": 2, "DRAFTS": has_drafts}
    return {"DEPTH": min(part_rows, 8), "RESIDENT": 3, "DRAFTS": False}


def delta_net_reference(
    qkv: torch.Tensor,
    gates: torch.Tensor,
    cache: StateCache,
    batch: Batch,
    heads: DeltaHeads,
    weights: DeltaWeights,
) -> torch.Tensor:
    out = qkv.new_zeros(batch.rows, heads.values, heads.dim)
    decodes = Counts(*batch.counts.tolist()).decodes
    for rows, start, table in batch.sequences():
        decay_logits, beta_logits = gates[rows].float().chunk(2, dim=1)
        log_decays = -weights.decay_rates * softplus(decay_logits + weights.decay_biases)
        with cache.opened(table, heads) as state:
            mixed = _convolve(qkv[rows].float(), weights.convolution, state, start)
            q, k, v = mixed.view(len(mixed), -1, heads.dim).split(
                [heads.keys, heads.keys, heads.values], 1
            )
            q, k = (_unit(x).repeat_interleave(heads.values // heads.keys, dim=1) for x in (q, k))

            matrices, outputs, updates = state.folded(start), [], []
            is_decode = rows.start < decodes
            if is_decode and (start == 0 or state.pending(start) + len(k) > RING):
                _save(state, matrices, start)
            for query, key, value, decay, beta in zip(
                q, k, v, log_decays.exp(), beta_logits.sigmoid(), strict=True
            ):
                matrices *= decay[:, None, None]
                updates.append(beta[:, None, None] * (value[:, None] - key[:, None] @ matrices))
                matrices.baddbmm_(key[:, :, None], updates[-1])
                outputs.append((query[:, None] @ matrices)[:, 0])
            out[rows] = torch.stack(outputs) * heads.dim**-0.5
            if is_decode:
                _add_to_ring(state, start, k.transpose(0, 1), torch.cat(updates, 1), log_decays.T)
            else:
                _save(state, matrices, start + len(k))
    return out.flatten(1)


def _save(state: State, matrices: torch.Tensor, tokens: int) -> None:
    state.matrices.copy_(matrices)
    state.folded_tokens.fill_(tokens)


def _add_to_ring(
    state: State, start: int, keys: torch.Tensor, updates: torch.Tensor, log_decays: torch.Tensor
) -> None:
    """Each is [heads, rows, ...]."""
    pending, (_, count, dim) = state.pending(start), keys.shape
    decays = log_decays.cumsum(1) / math.log(2)
    if pending:
        decays += state.rings[:, pending - 1, 2 * dim, None]
    entries = torch.cat([keys, updates, decays[..., None]], -1)
    state.rings[:, pending : pending + count, : 2 * dim + 1] = entries


def _convolve(inputs: torch.Tensor, taps: torch.Tensor, state: State, start: int) -> torch.Tensor:
    count, kept = len(inputs), len(state.history)
    positions = torch.arange(start - len(taps) + 1, start + count, device=inputs.device)
    before = positions[: len(taps) - 1]
    earlier = state.history[before % kept].masked_fill(before[:, None] < 0, 0)
    padded = torch.cat([earlier, inputs])
    state.history[positions[-kept:] % kept] = padded[-kept:]
    return silu(torch.stack([tap * padded[i : i + count] for i, tap in enumerate(taps)]).sum(0))


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
