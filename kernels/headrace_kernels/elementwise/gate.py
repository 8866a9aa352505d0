"""Gating a mixer's output."""

from typing import Literal

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.norm import Norm, normalize
from headrace_kernels.runtime import ceil_div, require

Function = Literal["sigmoid", "silu"]


def gate(
    x: torch.Tensor, gates: torch.Tensor, function: Function, head_norm: Norm | None = None
) -> torch.Tensor:
    """x * function(gates). `head_norm` is an RMS norm with a float32 weight, for each head of x."""
    gpu = runtime.gpu_of(x)
    if gpu is None:
        return gate_reference(x, gates, function, head_norm)

    rows, width = x.shape
    require(x, x.dtype, rows, width)
    require(gates, x.dtype, rows, width, strided=True)
    if width % 8 or gates.stride(0) % 8:
        raise ValueError(f"rows of {width} and {gates.stride(0)} halves are not whole vectors")
    out = torch.empty_like(x)
    norm_dim = len(head_norm.weight) if head_norm else 0
    kernel = gpu.kernel("gate", x.dtype, SILU=function == "silu", NORM_DIM=norm_dim)
    kernel.launch(
        (rows, ceil_div(width, 256 * 8), 1),
        256,
        out=out,
        x=x,
        gates=gates,
        weight=head_norm.weight if head_norm else None,
        width=width,
        gate_stride=gates.stride(0),
        epsilon=head_norm.epsilon if head_norm else 0.0,
    )
    return out


def gate_reference(
    x: torch.Tensor, gates: torch.Tensor, function: Function, head_norm: Norm | None = None
) -> torch.Tensor:
    values, logits = x.float(), gates.float()
    if head_norm:
        values = normalize(values.view(len(x), -1, len(head_norm.weight)), head_norm).flatten(1)
    factors = logits.sigmoid() * (logits if function == "silu" else 1)
    return (values * factors).to(x.dtype)
