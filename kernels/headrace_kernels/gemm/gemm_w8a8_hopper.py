"""The W8A8 gemm on Hopper: its tiling, and the launch."""

from functools import cache

import torch

from headrace_kernels.elementwise.quantize_rows import QuantizedRows
from headrace_kernels.gemm.gemm_hopper import HopperTiling
from headrace_kernels.runtime import HOPPER_SHARED_BYTES, Gpu, ceil_div, round_up
from headrace_kernels.runtime.kernel import ByValue
from headrace_kernels.runtime.tensor_map import tensor_map

BLOCK_ROWS = (16, 32, 64, 128)
MAX_FP8_ROWS = 256
LARGE_TILING = HopperTiling(128, warpgroups=4, splits=1, slice=1)


def gemm_w8a8_hopper(
    gpu: Gpu,
    x: QuantizedRows,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, (outputs, inputs) = len(out), codes.shape
    tiling = choose_tiling(rows, outputs, inputs, gpu.multiprocessors)
    block_outputs = 64 * tiling.warpgroups

    def in_slabs(matrix: torch.Tensor, box_rows: int) -> ByValue:
        axes = (64, 1, 64), (len(matrix), inputs // 2, box_rows), (inputs // 128, 64, tiling.slice)
        return tensor_map(matrix.view(torch.int16), axes, swizzled=True)

    constants = {"INPUTS": inputs, "INT8_CODES": codes.dtype == torch.int8} | constants_of(tiling)
    gpu.kernel("gemm_w8a8_hopper", out.dtype, **constants).launch(
        (tiling.splits, ceil_div(rows, tiling.rows), ceil_div(outputs, block_outputs)),
        128 * tiling.warpgroups,
        x=in_slabs(x.codes, tiling.rows),
        weights=in_slabs(codes, block_outputs),
        x_scales=x.scales,
        weight_scales=scales,
        out=out,
        bias=bias,
        rows=rows,
        outputs=outputs,
    )


@cache
def constants_of(tiling: HopperTiling) -> dict[str, int]:
    outputs = 64 * tiling.warpgroups
    stage, sums = 128 * tiling.slice * (outputs + tiling.rows), 4 * tiling.rows * (outputs + 4)
    stages = min(8, (HOPPER_SHARED_BYTES // tiling.resident - 3072) // stage)
    return {
        "ROWS": tiling.rows,
        "WARPGROUPS": tiling.warpgroups,
        "SPLITS": tiling.splits,
        "SLICE": tiling.slice,
        "RESIDENT": tiling.resident,
        "STAGES": stages,
        "SHARED_BYTES": round_up(max(stages * stage, sums), 1024) + 2048,
    }


@cache
def choose_tiling(rows: int, outputs: int, inputs: int, multiprocessors: int) -> HopperTiling:
    """Fitted on an H100. Unless the outputs give many blocks, splits make one wave of them."""
    if rows > MAX_FP8_ROWS:
        return LARGE_TILING
    block_rows = next((n for n in BLOCK_ROWS if rows <= n), BLOCK_ROWS[-1])
    row_blocks = ceil_div(rows, block_rows)
    warpgroups = row_blocks
    blocks = row_blocks * ceil_div(outputs, 64 * warpgroups)
    if blocks > multiprocessors:
        return HopperTiling(block_rows, warpgroups=2, splits=1, slice=1, resident=2)
    splits = max(1, min(4, multiprocessors // blocks, inputs // 512))
    return HopperTiling(block_rows, warpgroups, splits, resident=1 if block_rows == 128 else 2)
