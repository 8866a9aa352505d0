"""Activations times weights. The reference is torch's own gemm, with `Quantized.dense`."""

from dataclasses import dataclass
from functools import cache

import torch

from headrace_kernels import runtime
from headrace_kernels.gemm import gemm_hopper
from headrace_kernels.gemm.packing import Packed
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.gemm.w8a8 import W8A8Matrix
from headrace_kernels.runtime import Gpu, ceil_div, require
from headrace_kernels.runtime.kernel import Kernel

MAX_PACKED_ROWS = 128
"""With more rows than this it pays to dequantize the weights and call cuBLAS."""

DENSE_CAPABILITY = 90
"""Older cards cannot start a kernel early, so their unquantized weights are left to cuBLAS."""

_NARROW_OUTPUTS = 288  # enough for a router of 256 experts and a shared one
MAX_NARROW_ROWS = 256
_NEXT_BYTES = 3 << 20  # a microsecond's worth on an H100, where more gained nothing


@dataclass(frozen=True)
class Tiling:
    """How `gemm.cu` divides its work."""

    n_tiles: int  # of 8 rows, in a block
    m_tiles: int  # of 16 outputs, in a block
    warps: int
    depth: int  # how many tiles ahead a warp fetches
    resident: int = 1  # blocks that must fit on a multiprocessor together
    staged: bool = False  # x is one row, and is read through shared memory

    @property
    def constants(self) -> dict[str, int]:
        return {
            "N_TILES": self.n_tiles,
            "M_TILES": self.m_tiles,
            "WARPS": self.warps,
            "DEPTH": self.depth,
            "RESIDENT": self.resident,
            "STAGED": self.staged,
        }


# Fitted on an H100, inside whole steps.
DENSE_TILINGS = (Tiling(1, 1, 16, 1, resident=2), Tiling(2, 1, 8, 1), Tiling(4, 2, 16, 1))
MAX_DENSE_ROWS = 8 * DENSE_TILINGS[-1].n_tiles
# A matrix with few outputs cannot fill the GPU, so only latency counts. Its blocks fetch as much
# as they can hold while the previous kernel still runs.
NARROW_TILING = Tiling(1, 1, 16, 4)
# For up to 8 rows of 4-bit weights whose shape is uneven, as `packed_tiling` explains.
STAGED_TILING = Tiling(1, 1, 8, 5, resident=3, staged=True)
ONE_WAVE_TILING = Tiling(1, 1, 8, 5, resident=3)
MANY_WAVES_TILING = Tiling(1, 1, 8, 3, resident=4)
_MAX_STAGED_INPUTS = 20_480  # which fit in static shared memory, beside the sums


def gemm(
    x: torch.Tensor,
    weight: Packed,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    next_weights: torch.Tensor | None = None,
) -> None:
    """out = x @ weight.T + bias. `out` may be float32, and some columns of a wider matrix.

    `next_weights` is a hint of what the next gemm will read.
    """
    gpu, rows = runtime.gpu_of(x), len(x)
    if gpu is None:
        raise ValueError("packed weights need a GPU")
    _require_operands(x, bias, out, weight.outputs, weight.inputs)

    if weight.order is not None:
        x = gather(x, weight.order)
    constants = weight.constants | _out_constants(out)
    if gemm_hopper.suits(gpu, weight, rows, out):
        gemm_hopper.gemm_hopper(gpu, x, weight, constants, bias, out)
    elif rows > MAX_PACKED_ROWS:
        _torch_gemm(x, dequantize(gpu, weight, x.dtype), bias, out)
    else:
        tiling = packed_tiling(gpu, rows, weight.m_tiles, weight.padded_inputs, weight.kind)
        kernel = gpu.kernel("gemm", x.dtype, **constants, **tiling.constants)
        _launch(
            kernel, tiling, weight.m_tiles, x, weight.codes, weight.scales, bias, out, next_weights
        )


def dense_gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    next_weights: torch.Tensor | None = None,
) -> None:
    """The same for a weight that is not quantized, on any device."""
    gpu = runtime.gpu_of(x)
    tiling = _dense_tiling(gpu, x, weight) if gpu else None
    if gpu is None or tiling is None:
        _torch_gemm(x, weight, bias, out)
        return
    outputs, inputs = weight.shape
    _require_operands(x, bias, out, outputs, inputs)
    constants = _out_constants(out) | tiling.constants
    kernel = gpu.kernel("gemm", x.dtype, DENSE=True, INPUTS=inputs, **constants)
    _launch(kernel, tiling, outputs // 16, x, weight, None, bias, out, next_weights)


def w8a16_gemm(
    x: torch.Tensor,
    weight: W8A8Matrix,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    next_weights: torch.Tensor | None = None,
) -> None:
    """The same for a few rows, on the weights that `w8a8_gemm` uses for many."""
    gpu, (outputs, inputs) = runtime.gpu_of(x), weight.codes.shape
    if gpu is None:
        _torch_gemm(x, weight.dense().to(x.dtype), bias, out)
        return
    _require_operands(x, bias, out, outputs, inputs)
    tiling = packed_tiling(gpu, len(x), outputs // 16, inputs, Kind.FP8)
    constants = _out_constants(out) | tiling.constants
    kernel = gpu.kernel("gemm", x.dtype, **weight.rounding.constants, INPUTS=inputs, **constants)
    _launch(kernel, tiling, outputs // 16, x, weight.codes, weight.scales, bias, out, next_weights)


def dequantize(
    gpu: Gpu, weight: Packed, dtype: torch.dtype, fp8_scales: torch.Tensor | None = None
) -> torch.Tensor:
    """With `fp8_scales`, one for each padded output, the result is FP8 in those units."""
    in_fp8 = {} if fp8_scales is None else {"FP8_OUT": True}
    shape = 16 * weight.m_tiles, weight.padded_inputs
    dense = weight.codes.new_empty(shape, dtype=torch.float8_e4m3fn if in_fp8 else dtype)
    grid = (ceil_div(weight.padded_inputs, 8 * 64), weight.m_tiles, 1)
    kernel = gpu.kernel("dequantize", dtype, **weight.constants, **in_fp8)
    kernel.launch(
        grid, 256, dense=dense, codes=weight.codes, scales=weight.scales, units=fp8_scales
    )
    return dense[: weight.outputs]


def _launch(
    kernel: Kernel,
    tiling: Tiling,
    m_tiles: int,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    next_weights: torch.Tensor | None,
) -> None:
    rows, outputs = out.shape
    grid = (ceil_div(rows, 8 * tiling.n_tiles), m_tiles // tiling.m_tiles, 1)
    kernel.launch(
        grid,
        32 * tiling.warps,
        out=out,
        x=x,
        codes=codes,
        scales=scales,
        bias=bias,
        rows=rows,
        outputs=outputs,
        out_stride=out.stride(0),
        next_weights=next_weights,
        next_bytes=0 if next_weights is None else min(next_weights.nbytes, _NEXT_BYTES),
    )


def _torch_gemm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    if out.dtype != x.dtype:
        sums = torch.mm(x, weight.T, out.dtype) if x.is_cuda else x.float() @ weight.T.float()
        torch.add(sums, 0 if bias is None else bias, out=out)
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _require_operands(
    x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, outputs: int, inputs: int
) -> None:
    rows = x.shape[0]
    require(x, x.dtype, rows, inputs)
    require(bias, x.dtype, outputs)
    require(out, out.dtype if _out_constants(out) else x.dtype, rows, outputs, strided=True)


def _out_constants(out: torch.Tensor) -> dict[str, int]:
    return {"FLOAT_OUT": True} if out.dtype == torch.float32 else {}


def _dense_tiling(gpu: Gpu, x: torch.Tensor, weight: torch.Tensor) -> Tiling | None:
    """None leaves the gemm to cuBLAS."""
    rows, (outputs, inputs) = len(x), weight.shape
    narrow = outputs <= _NARROW_OUTPUTS
    max_rows = MAX_NARROW_ROWS if narrow else MAX_DENSE_ROWS
    if gpu.capability < DENSE_CAPABILITY or not 0 < rows <= max_rows:
        return None
    halves = x.dtype == weight.dtype and x.dtype.itemsize == 2
    in_vectors = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight))
    in_tiles = outputs % 32 == 0 and inputs % 64 == 0
    if not (halves and in_vectors and in_tiles):
        return None
    if narrow:
        return NARROW_TILING
    return next(tiling for tiling in DENSE_TILINGS if rows <= 8 * tiling.n_tiles)


@cache
def packed_tiling(gpu: Gpu, rows: int, m_tiles: int, inputs: int, kind: Kind) -> Tiling:
    multiprocessors = gpu.multiprocessors
    # The tiles that fit in 64 registers. Codes in two bit planes take more to decode.
    depth = 2 if kind.bits == 8 else 3 if kind.bits.bit_count() == 2 else 4
    n_tiles = next((n for n in (1, 2, 4) if rows <= 8 * n), 8)
    warps = 16 if inputs >= 2048 and n_tiles < 8 else 8
    # Sixteen warps take 4,096 inputs in one trip to memory. Blocks that need a short second trip,
    # or a short second wave, do better in another shape. These were fitted on an H100.
    uneven = inputs > 4096 and inputs % 4096 and m_tiles > 2 * multiprocessors
    if n_tiles == 1 and kind is Kind.INT4 and uneven and gpu.is_hopper:
        if rows == 1 and inputs <= _MAX_STAGED_INPUTS:
            return STAGED_TILING
        return ONE_WAVE_TILING if m_tiles <= 3 * multiprocessors else MANY_WAVES_TILING
    if n_tiles == 1:  # warps in flight count most, so 32 must run together
        return Tiling(1, 1, warps, depth, resident=32 // warps)
    # Wide blocks read the activations less often, but there must be enough to fill the GPU.
    wide = m_tiles * ceil_div(rows, 8 * n_tiles) >= 1.4 * multiprocessors
    if n_tiles == 2:
        return Tiling(n_tiles, 2 if wide else 1, warps, depth // 2)
    # With more rows, any more depth, or more than 12 warps in a wide block, would spill registers.
    return Tiling(n_tiles, 2, min(warps, 12), 1) if wide else Tiling(n_tiles, 1, warps, 1)


def gather(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The columns of x in a packed weight's order."""
    gpu = runtime.gpu_of(x)
    assert gpu
    out = x.new_empty(len(x), len(order))
    grid = (len(x), ceil_div(len(order), 1024), 1)
    kernel = gpu.kernel("gather", x.dtype)
    kernel.launch(grid, 256, out=out, x=x, order=order, width=x.shape[1], out_width=len(order))
    return out
