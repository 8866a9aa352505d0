"""Adding to the residual stream and normalizing it, in one pass."""

from dataclasses import dataclass

import torch

from headrace_kernels import runtime
from headrace_kernels.runtime import require


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    centred: bool = False  # LayerNorm rather than RMSNorm
    offset: float = 0.0  # added to the weight, in float32


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, norm: Norm) -> torch.Tensor:
    """Add `update` to the float32 `residual` in place, and return its norm in the model's dtype."""
    gpu = runtime.gpu_of(residual)
    if gpu is None:
        return add_norm_reference(residual, update, norm)

    (rows, width), dtype = residual.shape, norm.weight.dtype
    require(residual, torch.float32, rows, width)
    require(update, dtype, rows, width)
    require(norm.weight, dtype, width)
    require(norm.bias, dtype, width)
    out = torch.empty_like(residual, dtype=dtype)
    threads = 512 if width > 1024 else 128
    lane = 1 if width % 4 else 4
    kernel = gpu.kernel(
        "add_norm", dtype, WIDTH=width, THREADS=threads, LANE=lane, CENTRED=norm.centred
    )
    kernel.launch(
        (rows, 1, 1),
        threads,
        out=out,
        residual=residual,
        update=update,
        weight=norm.weight,
        bias=norm.bias,
        offset=norm.offset,
        epsilon=norm.epsilon,
    )
    return out


def add_norm_reference(
    residual: torch.Tensor, update: torch.Tensor | None, norm: Norm
) -> torch.Tensor:
    if update is not None:
        residual += update
    return normalize(residual, norm).to(norm.weight.dtype)


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)
    x = x * (norm.weight.float() + norm.offset)
    return x if norm.bias is None else x + norm.bias
