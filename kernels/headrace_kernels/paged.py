"""The paged KV cache, and where a step's rows belong in it. `cuda/paged.cuh` is the other half."""

from dataclasses import dataclass

import torch

from headrace_kernels import runtime
from headrace_kernels.norm import Norm, normalize
from headrace_kernels.runtime import blocks_for, require, round_up

BLOCK_TOKENS = 16
SPAN_ROWS = 64


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int

    @property
    def sharing(self) -> int:
        return self.queries // self.kv

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, 32)

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """A layer's cache is a tensor of these."""
        return (self.kv, 2, BLOCK_TOKENS, self.padded_dim)

    @property
    def constants(self) -> dict[str, int | str]:
        return {"HEADS": self.queries, "KV_HEADS": self.kv, "HEAD_DIM": self.dim}


@dataclass(frozen=True)
class Batch:
    """A step's rows: first the sequences with one row each, then the others, then padding.

    Whatever differs from step to step is in the int32 tensors, so a CUDA graph can be replayed.
    Two counts are hints about the sequences with one row: the tokens that they all have in common
    are read once, and the long rows, which come first, are shared out among more blocks.
    """

    counts: torch.Tensor  # [4]: sequences with one row; spans; common tokens; long rows
    positions: torch.Tensor  # [rows]: the place in its sequence, or -1 for padding
    tables: torch.Tensor  # [rows]: where its sequence's list starts in `blocks`
    spans: torch.Tensor  # (first row, count) for each run of up to SPAN_ROWS of the others
    blocks: torch.Tensor  # every sequence's block numbers, list after list
    most_singles: int  # bounds counts[0]
    has_spans: bool
    has_common: bool = False  # counts[2] is then a multiple of SPAN_ROWS, and below each position


def rotate_and_store(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rotations: torch.Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> torch.Tensor:
    """Put the rows' keys and values in the cache, and return [rows, heads, padded_dim] queries.

    Queries and keys first pass their RMS `norms`, then turn by `rotations`, which is float32
    [position, dim / 2, (cos, sin)] and pairs the two halves of a head.
    """
    card = runtime.card_of(qkv)
    if card is None:
        return rotate_and_store_reference(qkv, cache, batch, heads, rotations, norms)

    rows, all_heads = len(batch.positions), heads.queries + 2 * heads.kv
    require(qkv, cache.dtype, rows, all_heads * heads.dim)
    require(cache, cache.dtype, len(cache), *heads.block_shape)
    queries = qkv.new_empty(rows, heads.queries, heads.padded_dim)
    where = (batch.positions, batch.tables, batch.blocks)
    norming = (norms[0].weight, norms[1].weight, norms[0].epsilon) if norms else (None, None, 0.0)
    kernel = card.kernel("rotate_and_store", qkv.dtype, **heads.constants)
    grid = (rows, blocks_for(all_heads, 8), 1)
    kernel(grid, 256, queries, cache, qkv, *where, rotations, *norming)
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
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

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
