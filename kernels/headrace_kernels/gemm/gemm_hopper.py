"""The gemm for many rows on Hopper: how to divide the work, and the launch."""

from dataclasses import dataclass
from functools import cache

import torch

from headrace_kernels.gemm.packing import Packed
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.runtime import HOPPER_SHARED_BYTES, Gpu, ceil_div, round_up
from headrace_kernels.runtime.gpu import Constants
from headrace_kernels.runtime.tensor_map import tensor_map

MIN_ROWS, MAX_ROWS = 9, 3072

_ROW_BLOCKS_A_SWEEP = 16


@dataclass(frozen=True)
class HopperTiling:
    """How `gemm_hopper.cu` divides its work."""

    rows: int
    warpgroups: int
    splits: int  # of the inputs, among the blocks of a cluster
    slice: int = 2  # tiles of 64 inputs in one stage
    resident: int = 1  # blocks that fit a multiprocessor together


def takes(kind: Kind) -> bool:
    return kind is Kind.INT4 or kind.in_bit_planes


def suits(gpu: Gpu, weight: Packed, rows: int, out: torch.Tensor) -> bool:
    aligned = not (weight.outputs % 4 or out.stride(0) % 4 or out.data_ptr() % (4 * out.itemsize))
    return gpu.is_hopper and takes(weight.kind) and aligned and MIN_ROWS <= rows <= MAX_ROWS


def gemm_hopper(
    gpu: Gpu,
    x: torch.Tensor,
    weight: Packed,
    layout: Constants,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """`layout` has the constants for `weight` and `out`."""
    rows, inputs = x.shape
    tiles, lines = inputs // 64, _tile_lines(layout)
    _compile_ahead(gpu, x.dtype, weight.m_tiles, tiles, **layout)
    tiling = choose_tiling(rows, weight.m_tiles, tiles, gpu.multiprocessors, lines)
    constants = constants_of(tiling, **layout)
    m_tiles = 4 * tiling.warpgroups
    x_axes = (64, 1, 64), (rows, inputs, tiling.rows), (tiles, 64, tiling.slice)
    code_axes = (
        (32, 1, 32),
        (lines * tiles, 32, lines * tiling.slice),
        (weight.m_tiles, 32 * lines * tiles, m_tiles),
    )
    codes = scales = tensor_map(weight.codes, code_axes, swizzled=True)
    if weight.scales is not None:
        groups, in_slice = weight.scales.shape[1], constants["SLICE_GROUPS"]
        scale_axes = (16, 1, 16), (groups, 16, in_slice), (weight.m_tiles, 16 * groups, m_tiles)
        scales = tensor_map(weight.scales, scale_axes, swizzled=False)
    kernel = gpu.kernel("gemm_hopper", x.dtype, **layout, **constants)
    row_blocks = ceil_div(rows, tiling.rows)
    sweeps = ceil_div(row_blocks, _ROW_BLOCKS_A_SWEEP)
    grid = (
        tiling.splits,
        ceil_div(row_blocks, sweeps),
        sweeps * ceil_div(weight.m_tiles, m_tiles),
    )
    kernel.launch(
        grid,
        128 * tiling.warpgroups,
        x=tensor_map(x, x_axes, swizzled=True),
        codes=codes,
        scales=scales,
        out=out,
        bias=bias,
        rows=rows,
        outputs=weight.outputs,
        out_stride=out.stride(0),
    )


@cache
def _compile_ahead(
    gpu: Gpu, dtype: torch.dtype, m_tiles: int, tiles: int, **layout: int | str
) -> None:
    """Compiling a tiling when a step first needs it would stall every stream."""
    tilings = every_tiling(m_tiles, tiles, gpu.multiprocessors, _tile_lines(layout))
    choices = [{**layout, **constants_of(tiling, **layout)} for tiling in tilings]
    gpu.compile_ahead("gemm_hopper", dtype, choices)


def every_tiling(m_tiles: int, tiles: int, multiprocessors: int, lines: int) -> set[HopperTiling]:
    row_counts = (16, 32, 64, *range(128, MAX_ROWS + 1, 128))
    return {choose_tiling(rows, m_tiles, tiles, multiprocessors, lines) for rows in row_counts}


def _tile_lines(layout: Constants) -> int:
    """How many lines of 128 bytes a tile has in `Packed.codes`."""
    return int(layout.get("TILE_LINES", 4))


@cache
def constants_of(tiling: HopperTiling, **layout: int | str) -> dict[str, int]:
    inputs, m_tiles, group = 64 * tiling.slice, 4 * tiling.warpgroups, int(layout["GROUP"])
    aligned = inputs % group == 0 or group % inputs == 0
    slice_groups = 0 if "CODE_BITS" in layout else ceil_div(inputs, group) + (not aligned)
    m_tile_bytes = 128 * _tile_lines(layout) * tiling.slice + 64 * slice_groups
    stage = round_up(2 * inputs * tiling.rows + m_tiles * m_tile_bytes, 1024)
    stages = min(8, (HOPPER_SHARED_BYTES // tiling.resident - 3072) // stage)
    sums = 4 * tiling.rows * (16 * m_tiles + 4)
    return {
        "ROWS": tiling.rows,
        "WARPGROUPS": tiling.warpgroups,
        "SPLITS": tiling.splits,
        "SLICE": tiling.slice,
        "RESIDENT": tiling.resident,
        "SLICE_GROUPS": slice_groups,
        "STAGES": stages,
        "SHARED_BYTES": round_up(max(stages * stage, sums), 1024) + 2048,
    }


@cache
def choose_tiling(
    rows: int, m_tiles: int, tiles: int, multiprocessors: int, lines: int
) -> HopperTiling:
    """The constants were fitted on an H100, inside whole steps."""
    choices = [splits for splits in range(1, 8) if splits == 1 or tiles >= 4 * splits]
    if rows <= 64:
        # Memory sets the pace. Half a block's room is left for the next kernel to fetch ahead in.
        room, block_rows = 1.5 * multiprocessors, next(n for n in (16, 32, 64) if rows <= n)
        warpgroups = 1 if rows <= 32 and tiles <= 128 and m_tiles / 2 <= room else 2
        splits = max(s for s in choices if s == 1 or s * ceil_div(m_tiles, 4 * warpgroups) <= room)
        # A ring needs three stages to fetch ahead, and three long ones of large tiles do not fit.
        stage_tiles = 4 if rows <= 32 and lines <= 5 else 2
        return HopperTiling(block_rows, warpgroups, splits, slice=stage_tiles, resident=2)

    def cost(tiling: HopperTiling) -> float:
        """In the time that one warpgroup takes over one tile."""
        warpgroups, splits = tiling.warpgroups, tiling.splits
        blocks = ceil_div(rows, 128) * ceil_div(m_tiles, 4 * warpgroups) * splits
        ending = 10 + 6 * warpgroups if splits == 1 else 15 * warpgroups + 2 * splits
        usable = int(multiprocessors * (1 if splits <= 2 else 0.85))  # large clusters leave gaps
        return ceil_div(blocks, usable) * (tiles / splits * (warpgroups + 0.65) + ending)

    return min(
        (HopperTiling(128, warpgroups, splits) for warpgroups in (2, 3, 4) for splits in choices),
        key=cost,
    )
