"""Any packed weights on FP8 tensor cores: each large step rounds them to FP8 afresh."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import Rounding, quantize_rows_reference
from headrace_kernels.gemm.gemm import dequantize
from headrace_kernels.gemm.packing import OUTPUT_MULTIPLE, Packed
from headrace_kernels.gemm.quantized import Quantized
from headrace_kernels.gemm.w8a8 import W8A8Matrix

_OUTPUTS_AT_ONCE = 2048


@dataclass(frozen=True)
class Requantized:
    weight: Packed | torch.Tensor  # a CPU has it expanded
    scales: torch.Tensor  # for each output, and any that pad it

    rounding = Rounding()
    min_rows = 512  # with fewer, writing the copy takes longer than it saves. Measured on an H100.

    @classmethod
    def of(cls, source: Quantized, weight: Packed | torch.Tensor) -> "Requantized | None":
        """None unless it has a shape that cuBLAS takes."""
        outputs, inputs = source.shape
        if outputs % 32 or inputs % 64:
            return None
        runs = torch.arange(outputs, device=source.codes.device).split(_OUTPUTS_AT_ONCE)
        scales = [quantize_rows_reference(source[run].dense(), cls.rounding).scales for run in runs]
        return cls(weight, pad(torch.cat(scales, 1)[0], (0, -outputs % OUTPUT_MULTIPLE), value=1))

    def matrix(self) -> W8A8Matrix:
        """Its columns are in the packed order."""
        weight = self.weight
        if isinstance(weight, Packed):
            gpu = runtime.gpu_of(weight.codes)
            assert gpu
            codes = dequantize(gpu, weight, weight.dtype, self.scales)
        else:
            codes = quantize_rows_reference(weight, self.rounding).codes
        return W8A8Matrix(codes, self.scales[: len(codes), None])
