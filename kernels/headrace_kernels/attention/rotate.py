"""Preparing a step's queries, and storing its keys and values in the paged cache."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad, rms_norm

from headrace_kernels import runtime
from headrace_kernels.attention.paged import BLOCK_TOKENS, Heads, cache_constants, to_cached
from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.norm import Norm, normalize
from headrace_kernels.runtime import ceil_div, require

_FEW_ROWS = 256


class Rotary(NamedTuple):
    """Value i of a head pairs with value i + span. Only the pairs in the table turn."""

    table: torch.Tensor  # float32 [position, pair, (cos, sin)]
    span: int
    query_scales: torch.Tensor | None = None  # float32 [position]
    # With three axes of positions, pair i follows axis i % 3 until that axis has this many pairs.
    # The others follow axis 0.
    axis_pairs: tuple[int, int] = (0, 0)


class HeadNorms(NamedTuple):
    """RMS norms of each head, with one epsilon and offset."""

    query: Norm
    key: Norm | None
    value: bool = False  # it has no weight


def rotate_and_store(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rotary: Rotary | None = None,
    norms: HeadNorms | None = None,
) -> torch.Tensor:
    """Normalizes, rotates, fills the cache, and returns [rows, heads, padded_dim] queries.

    A row of `qkv` is the queries, then the keys, then the values. Without values, they start as
    copies of the keys. Without keys too, nothing is stored, as another layer has filled this cache.
    """
    gpu = runtime.gpu_of(qkv)
    if gpu is None:
        return rotate_and_store_reference(qkv, cache, batch, heads, rotary, norms)

    kv_parts = (qkv.shape[1] // heads.dim - heads.queries) // heads.kv
    columns = (heads.queries + kv_parts * heads.kv) * heads.dim
    require(qkv, qkv.dtype, batch.rows, columns, strided=True)
    queries = qkv.new_empty(batch.rows, heads.queries, heads.padded_dim)
    rotary_positions = _rotary_positions(batch)
    axis_pairs = rotary.axis_pairs if rotary and rotary_positions.ndim == 2 else (0, 0)
    # With many rows, a warp needs several heads to keep enough loads in flight.
    warp_heads = ceil_div(512, max(heads.dim, 64)) if batch.rows > _FEW_ROWS else 1
    kernel = gpu.kernel(
        "rotate_and_store",
        qkv.dtype,
        **cache_constants(cache, heads, qkv.dtype),
        KV_PARTS=kv_parts,
        WARP_HEADS=warp_heads,
        ROTARY_PAIRS=rotary.table.shape[1] if rotary else 0,
        SPAN=rotary.span if rotary else 0,
        AXIS_1_PAIRS=axis_pairs[0],
        AXIS_2_PAIRS=axis_pairs[1],
        NORMS_VALUES=bool(norms and norms.value),
    )
    kernel.launch(
        (batch.rows, ceil_div(heads.queries + 2 * heads.kv, 8 * warp_heads), 1),
        256,
        queries=queries,
        cache=cache,
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        positions=batch.positions,
        tables=batch.tables,
        blocks=batch.blocks,
        rotary_positions=rotary_positions,
        rotations=rotary.table if rotary else None,
        query_scales=rotary.query_scales if rotary else None,
        query_norm=norms.query.weight if norms else None,
        key_norm=norms.key.weight if norms and norms.key else None,
        norm_offset=norms.query.offset if norms else 0.0,
        epsilon=norms.query.epsilon if norms else 0.0,
    )
    return queries


def rotate_and_store_reference(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rotary: Rotary | None = None,
    norms: HeadNorms | None = None,
) -> torch.Tensor:
    def prepare(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        x = normalize(x, norm) if norm else x.clone()
        if rotary:
            cos, sin = _turns(rotary, _rotary_positions(batch))[:, None].unbind(-1)
            first, second = (x.narrow(-1, start, cos.shape[-1]) for start in (0, rotary.span))
            first[:], second[:] = first * cos - second * sin, second * cos + first * sin
        return x

    def padded(x: torch.Tensor) -> torch.Tensor:
        return pad(x, (0, heads.padded_dim - heads.dim))

    q, kv = qkv.float().unflatten(1, (-1, heads.dim)).tensor_split([heads.queries], dim=1)
    if kv.numel():
        k, v = prepare(kv[:, : heads.kv], norms.key if norms else None), kv[:, -heads.kv :]
        if norms and norms.value:
            v = rms_norm(v, [heads.dim], eps=norms.query.epsilon)
        real = batch.positions >= 0
        positions = batch.positions[real]
        blocks = batch.blocks[batch.tables[real] + positions // BLOCK_TOKENS]
        kept = torch.stack([k] if heads.latent else [k, v], 2)
        cache[blocks, :, :, positions % BLOCK_TOKENS] = to_cached(padded(kept[real]), cache.dtype)
    q = prepare(q, norms.query if norms else None)
    if rotary and rotary.query_scales is not None:
        q *= rotary.query_scales[batch.positions, None, None]
    return padded(q).to(qkv.dtype)


def _turns(rotary: Rotary, positions: torch.Tensor) -> torch.Tensor:
    """[rows, pairs, (cos, sin)]"""
    if positions.ndim == 1:
        return rotary.table[positions]
    turns = rotary.table[positions[0]]
    for axis, count in enumerate(rotary.axis_pairs, 1):
        pairs = slice(axis, 3 * count, 3)
        turns[:, pairs] = rotary.table[positions[axis], pairs]
    return turns


def _rotary_positions(batch: Batch) -> torch.Tensor:
    return batch.positions if batch.rotary_positions is None else batch.rotary_positions
