"""A layer's paged KV cache, and storing a step's rows in it. `paged.cuh` is the other half."""

from dataclasses import dataclass

import torch

from headrace_kernels import runtime
from headrace_kernels.batch import Batch
from headrace_kernels.elementwise.norm import Norm, normalize
from headrace_kernels.runtime import ceil_div, require, round_up

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries // self.kv

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, 32)

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """A layer's cache is a tensor of these, which need not be next to each other."""
        return (self.kv, 2, BLOCK_TOKENS, self.padded_dim)


def cache_constants(cache: torch.Tensor, heads: Heads) -> dict[str, int]:
    """Checks a layer's cache, and describes it for `paged.cuh`."""
    require(cache, cache.dtype, len(cache), *heads.block_shape, strided=True)
    return {
        "HEADS": heads.queries,
        "KV_HEADS": heads.kv,
        "HEAD_DIM": heads.dim,
        "BLOCK_STRIDE": cache.stride(0),
    }


def rotate_and_store(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rotations: torch.Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> torch.Tensor:
    """Put the rows' keys and values in the cache, and return [rows, heads, padded_dim] queries.

    Queries and keys first pass their RMS `norms`. Then `rotations`, which is float32
    [position, n, (cos, sin)], turns the first 2n values of each head, pairing i with i + n.
    """
    gpu = runtime.gpu_of(qkv)
    if gpu is None:
        return rotate_and_store_reference(qkv, cache, batch, heads, rotations, norms)

    all_heads = heads.queries + 2 * heads.kv
    require(qkv, cache.dtype, batch.rows, all_heads * heads.dim, strided=True)
    queries = qkv.new_empty(batch.rows, heads.queries, heads.padded_dim)
    pairs = 0 if rotations is None else rotations.shape[1]
    constants = cache_constants(cache, heads)
    kernel = gpu.kernel("rotate_and_store", qkv.dtype, **constants, ROTARY_PAIRS=pairs)
    kernel.launch(
        (batch.rows, ceil_div(all_heads, 8), 1),
        256,
        queries=queries,
        cache=cache,
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        positions=batch.positions,
        tables=batch.tables,
        blocks=batch.blocks,
        rotations=rotations,
        query_norm=norms[0].weight if norms else None,
        key_norm=norms[1].weight if norms else None,
        norm_offset=norms[0].offset if norms else 0.0,
        epsilon=norms[0].epsilon if norms else 0.0,
    )
    return queries


def rotate_and_store_reference(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rotations: torch.Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> torch.Tensor:
    def rotate(x: torch.Tensor) -> torch.Tensor:
        if rotations is None:
            return x
        cos, sin = rotations[batch.positions, None].unbind(-1)
        pairs = rotations.shape[1]
        first, second, rest = x.split([pairs, pairs, heads.dim - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    def finish(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, (0, heads.padded_dim - heads.dim)).to(qkv.dtype)

    q, k, v = qkv.float().unflatten(1, (-1, heads.dim)).split([heads.queries, *[heads.kv] * 2], 1)
    if norms:
        q, k = normalize(q, norms[0]), normalize(k, norms[1])
    real = batch.positions >= 0
    positions = batch.positions[real]
    blocks = batch.blocks[batch.tables[real] + positions // BLOCK_TOKENS]
    cache[blocks, :, :, positions % BLOCK_TOKENS] = finish(torch.stack([rotate(k), v], 2)[real])
    return finish(rotate(q))
