"""8-bit weights times 8-bit activations. With very few rows, `gemm.py` reads the same weights."""

import logging
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import (
    FP8,
    QuantizedRows,
    Rounding,
    quantize_rows_reference,
)
from headrace_kernels.gemm import gemm_w8a8_hopper as hopper
from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_kernels.runtime import Gpu, ceil_div

log = logging.getLogger(__name__)

FP8_CAPABILITY = 89
_BLOCK = 128
_INT8_ROWS_AT_ONCE = 2048  # bounds the memory of cuBLAS's int32 sums


@dataclass(frozen=True)
class W8A8Matrix:
    """As `w8a8_rows.cuh` describes it."""

    codes: torch.Tensor  # FP8 or int8 [outputs, inputs]
    scales: torch.Tensor
    block: int = 0  # 0: a scale for each output

    @classmethod
    def of(cls, weight: Quantized) -> "W8A8Matrix | None":
        """None unless it has a shape and scales that cuBLAS takes."""
        (outputs, inputs), groups = weight.shape, weight.scales.shape[1]
        if outputs % 32 or inputs % 64:
            return None
        if weight.is_symmetric_int8:
            return cls(
                (weight.codes ^ 128).contiguous().view(torch.int8), weight.scales.contiguous()
            )
        if weight.kind is not Kind.FP8:
            return None
        codes = weight.codes.contiguous().view(FP8)
        if groups == 1:
            return cls(codes, weight.scales.contiguous())
        scales = weight.scales[::_BLOCK].contiguous()
        in_blocks = outputs % _BLOCK == 0 and inputs == groups * _BLOCK and groups % 4 == 0
        if in_blocks and torch.equal(scales.repeat_interleave(_BLOCK, dim=0), weight.scales):
            return cls(codes, scales, _BLOCK)
        return None

    @property
    def rounding(self) -> Rounding:
        """Of the activations that it takes."""
        return Rounding(self.codes.dtype, self.block)

    @property
    def suits_hopper_gemm(self) -> bool:
        gpu = runtime.gpu_of(self.codes)
        return bool(gpu and gpu.is_hopper) and not self.block and self.codes.shape[1] % 128 == 0

    @cached_property
    def min_rows(self) -> int:
        """With fewer, 16-bit activations are faster. Measured on an H100."""
        return 9 if self.suits_hopper_gemm else 33

    def dense(self) -> torch.Tensor:
        scales = self.scales
        if self.block:
            scales = scales.repeat_interleave(self.block, 0).repeat_interleave(self.block, 1)
        return self.codes.float() * scales


def w8a8_gemm(
    x: QuantizedRows, weight: W8A8Matrix, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """x @ weight.T + bias, with a row for each of x's spare ones too."""
    gpu, rows = runtime.gpu_of(x.codes), len(x.codes)
    # torch's int8 product is no faster than its 16-bit one on Hopper, so ours takes any rows.
    is_faster = rows <= hopper.MAX_FP8_ROWS or weight.codes.dtype == torch.int8
    if gpu and is_faster and weight.suits_hopper_gemm:
        out = x.codes.new_empty(rows, len(weight.codes), dtype=dtype)
        hopper.gemm_w8a8_hopper(gpu, x, weight.codes, weight.scales, bias, out)
        return out
    if gpu and weight.codes.dtype == torch.int8:
        return _int8_gemm(gpu, x, weight, bias, dtype)
    out = _fp8_gemm(x, weight, dtype) if x.codes.is_cuda else x.dense() @ weight.dense().T
    return (out if bias is None else out.add_(bias)).to(dtype)


def _int8_gemm(
    gpu: Gpu, x: QuantizedRows, weight: W8A8Matrix, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    outputs, parts = len(weight.codes), ceil_div(len(x.codes), _INT8_ROWS_AT_ONCE)
    out = x.codes.new_empty(len(x.codes), outputs, dtype=dtype)
    split = (whole.tensor_split(parts) for whole in (out, x.codes, x.scales[0]))
    for target, codes, scales in zip(*split, strict=True):
        gpu.kernel("scale_sums", dtype).launch(
            (len(codes), ceil_div(outputs, 1024), 1),
            256,
            out=target,
            sums=torch._int_mm(codes, weight.codes.T),
            x_scales=scales,
            weight_scales=weight.scales,
            bias=bias,
            outputs=outputs,
        )
    return out


def _fp8_gemm(x: QuantizedRows, weight: W8A8Matrix, dtype: torch.dtype) -> torch.Tensor:
    x_scales = x.scales.T if weight.block else x.scales.view(-1, 1)
    weight_scales = weight.scales.T if weight.block else weight.scales.view(1, -1)
    return torch._scaled_mm(
        x.codes,
        weight.codes.T,
        x_scales,
        weight_scales,
        out_dtype=dtype,
        use_fast_accum=not weight.block,
    )


@cache
def can_multiply(device: torch.device, dtype: torch.dtype, rounding: Rounding) -> bool:
    """Which scales and dtypes torch takes depends on the card and the release, so it is asked."""
    ones = torch.ones(4 * _BLOCK, 4 * _BLOCK, device=device)
    scales = ones.new_ones((4, 4) if rounding.block else (len(ones), 1))
    weight = W8A8Matrix(ones.to(rounding.dtype), scales, rounding.block)
    try:
        w8a8_gemm(quantize_rows_reference(ones, rounding), weight, None, dtype)
    except (RuntimeError, ValueError) as error:
        log.warning(
            "%s weights with scales by %s keep 16-bit activations here, since torch says: %s",
            "FP8" if rounding.dtype == FP8 else "int8",
            "block" if rounding.block else "output",
            str(error).strip().partition("\n")[0],
        )
        return False
    return True
