"""Quantizing a dense matrix as it loads. No calibration data is used."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from headrace_kernels.gemm.quantized import Kind, Quantized

_ELEMENTS_AT_ONCE = 1 << 24  # bounds the memory that a large layer needs on its way in

# The quantiles of a normal distribution, from the QLoRA paper (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
)
_FP4 = tuple(
    sorted(sign * size / 12 for sign in (-1, 1) for size in (0, 1 / 16, 2, 3, 4, 6, 8, 12))
)

_Coded = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Codes, scales and zero points for an [outputs, groups, size] tensor."""


@dataclass(frozen=True)
class Mode:
    name: str
    kind: Kind
    group: int | None  # None: one scale for each output
    codebook: tuple[float, ...] = ()

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))


MODES = {
    mode.name: mode
    for mode in (
        Mode("int4", Kind.INT4, 64),
        Mode("int8", Kind.INT8, 128),
        Mode("nf4", Kind.CODEBOOK, 64, _NF4),
        Mode("fp4", Kind.CODEBOOK, 64, _FP4),
        Mode("fp8", Kind.FP8, None),
    )
}


def quantize(weight: torch.Tensor, mode: Mode, device: torch.device) -> Quantized:
    inputs = weight.shape[1]
    size = mode.group or inputs
    groups = torch.arange(inputs, device=device) // size
    parts = []
    for rows in weight.split(max(1, _ELEMENTS_AT_ONCE // inputs)):
        grouped = pad(rows.to(device).float(), (0, -inputs % size)).unflatten(1, (-1, size))
        codes, scales, zeros = _CODERS[mode.kind](grouped, mode)
        codes = codes.flatten(1)[:, :inputs].byte()
        parts.append(
            Quantized(mode.kind, codes, scales[..., 0], zeros[..., 0].byte(), groups, mode.codebook)
        )
    return Quantized.stack(parts)


def _integers(x: torch.Tensor, mode: Mode) -> _Coded:
    """Each group's range is narrowed a little where that lowers its squared error."""
    top = 2**mode.kind.bits - 1
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)

    def coded(narrowing: torch.Tensor | float) -> _Coded:
        scales = _nonzero((high - low) * narrowing / top)
        zeros = (-low * narrowing / scales).round().clamp(0, top)
        return (x / scales + zeros).round().clamp(0, top), scales, zeros

    def error(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        return ((codes - zeros) * scales - x).square().sum(-1, keepdim=True)

    narrowings = (1.0, 0.97, 0.94, 0.91, 0.88) if mode.kind is Kind.INT4 else (1.0,)
    best = torch.stack([error(*coded(narrowing)) for narrowing in narrowings]).argmin(0)
    return coded(x.new_tensor(narrowings)[best])


def _nearest_entries(x: torch.Tensor, mode: Mode) -> _Coded:
    scales, table = _nonzero(x.abs().amax(-1, keepdim=True)), x.new_tensor(mode.codebook)
    codes = torch.bucketize(x / scales, (table[1:] + table[:-1]) / 2, out_int32=True)
    return codes, scales, torch.zeros_like(scales)


def _floats(x: torch.Tensor, mode: Mode) -> _Coded:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = _nonzero(x.abs().amax(-1, keepdim=True) / largest)
    codes = (x / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, scales, torch.zeros_like(scales)


def _nonzero(scales: torch.Tensor) -> torch.Tensor:
    return scales.clamp(min=1e-30)


_CODERS: dict[Kind, Callable[[torch.Tensor, Mode], _Coded]] = {
    Kind.INT4: _integers,
    Kind.INT8: _integers,
    Kind.CODEBOOK: _nearest_entries,
    Kind.FP8: _floats,
}
