"""Adding x @ A.T @ B.T to a linear layer's result, in two kernels around the layer's own gemm."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from headrace_kernels import runtime
from headrace_kernels.lora.tiles import LARGE_TILE_ROWS, SMALL_TILE_ROWS, AdapterTiles
from headrace_kernels.runtime import ceil_div, require

RANK_MULTIPLE = 16
MAX_RANK = 512  # at which a large tile's x @ A.T takes most of the static shared memory


@dataclass(frozen=True)
class LoraTiling:
    """How the two kernels divide their work."""

    shrink_warps: int
    depth: int  # runs of 32 inputs that a warp has in flight
    max_splits: int  # of the inputs, among blocks
    expand_warps: int


# Fitted on an H100. With few rows only latency counts, so the blocks together hold all of A before
# x is ready.
TILINGS = {SMALL_TILE_ROWS: LoraTiling(16, 4, 8, 4), LARGE_TILE_ROWS: LoraTiling(8, 2, 4, 8)}
_BLOCKS_A_MULTIPROCESSOR = 4  # beyond which more splits gain nothing


class LoraStack:
    """One linear layer's A and B, for every slot.

    A fused layer has parts, such as q, k and v. Each has its own A, its own rank and some columns
    of B. A rank of 0 leaves the part alone.
    """

    def __init__(
        self, slots: int, rank: int, inputs: int, widths: Sequence[int], like: torch.Tensor
    ) -> None:
        if rank % RANK_MULTIPLE or not 0 < rank <= MAX_RANK:
            raise ValueError(f"rank {rank} is no multiple of {RANK_MULTIPLE} up to {MAX_RANK}")
        starts = [0, *accumulate(widths)]
        self.a = like.new_zeros(slots, len(widths), rank, inputs)
        self.b = like.new_zeros(slots, rank, starts[-1])  # transposed
        self.ranks = like.new_zeros(slots, len(widths), dtype=torch.int32)
        self._columns = [slice(start, end) for start, end in pairwise(starts)]
        self._starts = like.new_tensor(starts, dtype=torch.int32)
        self._widest = max(widths)
        self._aligned = not any(width % 8 for width in (inputs, *widths))
        self._kept_inputs: torch.Tensor | None = None
        self._kept_outputs: Sequence[torch.Tensor | None] = [None] * len(widths)

    def keep(self, inputs: torch.Tensor | None, outputs: Sequence[torch.Tensor | None]) -> None:
        """Which of an adapter's inputs, and of each part's outputs, the layer has. None is all."""
        self._kept_inputs, self._kept_outputs = inputs, outputs

    def write(self, slot: int, pairs: Sequence[tuple[torch.Tensor, torch.Tensor] | None]) -> None:
        """For each part, A as [rank, inputs] and B as [outputs, rank], with any scale in B."""
        a, b, ranks = (torch.zeros_like(x[slot], device="cpu") for x in self._by_slot)
        for part, (pair, columns) in enumerate(zip(pairs, self._columns, strict=True)):
            if pair:
                ranks[part] = rank = len(pair[0])
                a[part, :rank] = _columns(pair[0], self._kept_inputs)
                b[:rank, columns] = _columns(pair[1].T, self._kept_outputs[part])
        for target, source in zip(self._by_slot, (a, b, ranks), strict=True):
            target[slot] = source

    def shrink(self, x: torch.Tensor, tiles: AdapterTiles) -> torch.Tensor:
        """x @ A.T, in a layout that only `expand` knows."""
        gpu, (_, parts, rank, inputs) = runtime.gpu_of(x), self.a.shape
        if gpu is None:
            return self.shrink_reference(x, tiles)

        require(x, self.a.dtype, tiles.rows, inputs)
        tiling = TILINGS[tiles.tile_rows]
        splits = min(
            tiling.max_splits,
            ceil_div(inputs, 32 * tiling.depth * tiling.shrink_warps),
            ceil_div(_BLOCKS_A_MULTIPROCESSOR * gpu.multiprocessors, len(tiles) * parts),
        )
        shape = (len(tiles), parts, splits, rank * tiles.tile_rows)
        partials = x.new_empty(shape, dtype=torch.float32)
        constants = shrink_constants(tiles.tile_rows, rank, self._aligned)
        gpu.kernel("lora_shrink", x.dtype, **constants).launch(
            (parts * rank // RANK_MULTIPLE, splits, len(tiles)),
            32 * tiling.shrink_warps,
            partials=partials,
            x=x,
            a=self.a,
            ranks=self.ranks,
            tiles=tiles.words,
            inputs=inputs,
        )
        return partials

    def expand(self, shrunk: torch.Tensor, tiles: AdapterTiles, out: torch.Tensor) -> None:
        """out += shrunk @ B.T"""
        gpu, (_, rank, outputs) = runtime.gpu_of(out), self.b.shape
        if gpu is None:
            self.expand_reference(shrunk, tiles, out)
            return

        require(out, self.b.dtype, tiles.rows, outputs)
        warps = TILINGS[tiles.tile_rows].expand_warps
        constants = expand_constants(tiles.tile_rows, rank, self._aligned)
        gpu.kernel("lora_expand", out.dtype, **constants).launch(
            (ceil_div(self._widest, 64 * warps), len(self._columns), len(tiles)),
            32 * warps,
            out=out,
            partials=shrunk,
            b=self.b,
            ranks=self.ranks,
            starts=self._starts,
            tiles=tiles.words,
            outputs=outputs,
            splits=shrunk.shape[2],
        )

    def shrink_reference(self, x: torch.Tensor, tiles: AdapterTiles) -> torch.Tensor:
        """[parts, rows, rank]"""
        _, parts, rank, _ = self.a.shape
        shrunk = x.new_zeros(parts, len(x), rank)
        for slot, rows in tiles.rows_by_slot().items():
            shrunk[:, rows] = (x[rows].float() @ self.a[slot].float().mT).to(x.dtype)
        return shrunk

    def expand_reference(
        self, shrunk: torch.Tensor, tiles: AdapterTiles, out: torch.Tensor
    ) -> None:
        for slot, rows in tiles.rows_by_slot().items():
            by_part = zip(shrunk[:, rows].float(), self._columns, strict=True)
            update = torch.cat([own @ self.b[slot, :, at].float() for own, at in by_part], dim=1)
            out[rows] = (out[rows] + update).to(out.dtype)

    @property
    def _by_slot(self) -> tuple[torch.Tensor, ...]:
        return self.a, self.b, self.ranks


def _columns(matrix: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
    return matrix if kept is None else matrix[:, kept]


def shrink_constants(tile_rows: int, rank: int, aligned: bool) -> dict[str, int]:
    tiling = TILINGS[tile_rows]
    own = {"WARPS": tiling.shrink_warps, "DEPTH": tiling.depth}
    return {"N_TILES": tile_rows // 8, "RANK": rank, "ALIGNED": aligned} | own


def expand_constants(tile_rows: int, rank: int, aligned: bool) -> dict[str, int]:
    tiling = TILINGS[tile_rows]
    own = {"WARPS": tiling.expand_warps, "MAX_SPLITS": tiling.max_splits}
    return {"N_TILES": tile_rows // 8, "RANK": rank, "ALIGNED": aligned} | own
