"""Quantizing activations to FP8 or int8, with scales taken from the values themselves."""

from typing import NamedTuple

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.activation import Activation, activate_reference
from headrace_kernels.runtime import require, round_up

FP8 = torch.float8_e4m3fn
_ROW_MULTIPLE = 4  # that cuBLAS needs for scales by block


class Rounding(NamedTuple):
    dtype: torch.dtype = FP8  # or int8
    block: int = 0  # how many values of a row share a scale; 0 is all

    @property
    def constants(self) -> dict[str, int]:
        return {"SCALE_BLOCK": self.block, "INT8_CODES": self.dtype == torch.int8}


class QuantizedRows(NamedTuple):
    """There may be up to three spare rows at the end, which hold anything."""

    codes: torch.Tensor  # [rows, width]
    scales: torch.Tensor  # float32 [runs, rows]

    @classmethod
    def empty(
        cls, rows: int, width: int, rounding: Rounding, device: torch.device
    ) -> "QuantizedRows":
        dtype, block = rounding
        rows = round_up(rows, _ROW_MULTIPLE) if block else rows
        scales = torch.empty(width // (block or width), rows, dtype=torch.float32, device=device)
        return cls(torch.empty(rows, width, dtype=dtype, device=device), scales)

    def dense(self) -> torch.Tensor:
        runs: torch.Tensor = self.codes.float().unflatten(1, (len(self.scales), -1))
        return (runs * self.scales.T[..., None]).flatten(1)


def quantize_rows(
    x: torch.Tensor, rounding: Rounding, function: Activation | None = None, gated: bool = False
) -> QuantizedRows:
    """With a `function`, the rows first pass that activation."""
    gpu = runtime.gpu_of(x)
    if gpu is None:
        return quantize_rows_reference(
            activate_reference(x.float(), function, gated) if function else x, rounding
        )

    rows, width = len(x), x.shape[1] // (1 + gated)
    require(x, x.dtype, rows, width * (1 + gated))
    out = QuantizedRows.empty(rows, width, rounding, x.device)
    threads = 512 if width > 2048 else 128
    kernel = gpu.kernel(
        "quantize_rows",
        x.dtype,
        WIDTH=width,
        THREADS=threads,
        LANE=8,
        **rounding.constants,
        ACTIVATES=function is not None,
        FUNCTION=(function or "silu").upper(),
        GATED=gated,
    )
    kernel.launch(
        (rows, 1, 1), threads, out=out.codes, scales=out.scales, x=x, scale_stride=len(out.codes)
    )
    return out


def quantize_rows_reference(x: torch.Tensor, rounding: Rounding) -> QuantizedRows:
    runs, is_fp8 = x.float().unflatten(1, (-1, rounding.block or x.shape[1])), rounding.dtype == FP8
    scales = (runs.abs().amax(2) / (448 if is_fp8 else 127)).clamp(min=1e-30)
    codes = (runs / scales[..., None]).flatten(1)
    return QuantizedRows(
        (codes if is_fp8 else codes.round()).to(rounding.dtype), scales.T.contiguous()
    )
