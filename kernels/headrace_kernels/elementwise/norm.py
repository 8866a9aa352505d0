"""Adding to the residual stream and normalizing it, in one pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import (
    QuantizedRows,
    Rounding,
    quantize_rows_reference,
)
from headrace_kernels.runtime import Gpu, require
from headrace_kernels.runtime.kernel import Argument


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    centred: bool = False  # LayerNorm rather than RMSNorm
    offset: float = 0.0  # added to the weight, in float32


class Update(NamedTuple):
    """residual = (residual + scale * norm(values)) * residual_scale"""

    values: torch.Tensor  # [rows, width], or [rows, parts, width] to be summed
    norm: Norm | None = None  # an RMS norm, with the epsilon and offset of the residual's
    scale: float = 1.0
    residual_scale: float = 1.0


def add_norm(residual: torch.Tensor, update: Update | None, norm: Norm | None) -> torch.Tensor:
    """Updates the float32 `residual` in place, and returns its norm in the model's dtype.

    Without a norm, the result is the residual itself in the update's dtype.
    """
    gpu = runtime.gpu_of(residual)
    if gpu is None:
        return add_norm_reference(residual, update, norm)
    out = torch.empty_like(residual, dtype=_dtype(update, norm))
    _launch(gpu, residual, update, norm, {}, out=out, codes=None, scales=None, scale_stride=0)
    return out


def add_norm_quantized(
    residual: torch.Tensor, update: Update | None, norm: Norm, rounding: Rounding
) -> QuantizedRows:
    """The same, with the result quantized in the same pass."""
    gpu = runtime.gpu_of(residual)
    if gpu is None:
        return quantize_rows_reference(add_norm_reference(residual, update, norm), rounding)
    out = QuantizedRows.empty(len(residual), residual.shape[1], rounding, residual.device)
    results: dict[str, Argument] = {"out": None, **out._asdict(), "scale_stride": len(out.codes)}
    _launch(gpu, residual, update, norm, rounding.constants, **results)
    return out


def _launch(
    gpu: Gpu,
    residual: torch.Tensor,
    update: Update | None,
    norm: Norm | None,
    constants: dict[str, int],
    **results: Argument,
) -> None:
    (rows, width), dtype = residual.shape, _dtype(update, norm)
    parts = update.values.view(rows, -1, width) if update else None
    update_norm = update.norm if update else None
    either = norm or update_norm
    require(residual, torch.float32, rows, width)
    require(parts, dtype, rows, 1 if parts is None else parts.shape[1], width)
    weights = {
        "update_weight": update_norm.weight if update_norm else None,
        "weight": norm.weight if norm else None,
        "bias": norm.bias if norm else None,
    }
    for weight in weights.values():
        require(weight, dtype, width)
    threads = 512 if width > 1024 else 128
    kernel = gpu.kernel(
        "add_norm",
        dtype,
        WIDTH=width,
        THREADS=threads,
        LANE=1 if width % 4 else 4,
        PARTS=1 if parts is None else parts.shape[1],
        NORMS_UPDATE=update_norm is not None,
        NORMS=norm is not None,
        CENTRED=bool(norm and norm.centred),
        **constants,
    )
    kernel.launch(
        (rows, 1, 1),
        threads,
        **results,
        residual=residual,
        update=parts,
        **weights,
        update_scale=update.scale if update else 1.0,
        residual_scale=update.residual_scale if update else 1.0,
        offset=either.offset if either else 0.0,
        epsilon=either.epsilon if either else 0.0,
    )


def add_norm_reference(
    residual: torch.Tensor, update: Update | None, norm: Norm | None
) -> torch.Tensor:
    if update:
        values = update.values.float()
        values = values.sum(1) if values.dim() == 3 else values
        residual.add_(normalize(values, update.norm) if update.norm else values, alpha=update.scale)
        residual *= update.residual_scale
    result = normalize(residual, norm) if norm else residual.clone()
    return result.to(_dtype(update, norm))


def _dtype(update: Update | None, norm: Norm | None) -> torch.dtype:
    if norm:
        return norm.weight.dtype
    if update is None:
        raise ValueError("add_norm needs an update or a norm")
    return update.values.dtype


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)
    x = x * (norm.weight.float() + norm.offset)
    return x if norm.bias is None else x + norm.bias
