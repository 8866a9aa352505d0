"""An MLP's activation, gated or not."""

from typing import Literal

import torch
from torch.nn.functional import gelu, silu

from headrace_kernels import runtime
from headrace_kernels.runtime import ceil_div, require

Activation = Literal["silu", "gelu", "gelu_tanh"]


def activate(x: torch.Tensor, function: Activation, gated: bool) -> torch.Tensor:
    """When gated, a row of `x` is [gate | up] and the result is f(gate) * up."""
    gpu = runtime.gpu_of(x)
    if gpu is None:
        return activate_reference(x, function, gated)

    rows, width = len(x), x.shape[1] // (1 + gated)
    require(x, x.dtype, rows, width * (1 + gated))
    out = x.new_empty(rows, width)
    lane = 1 if width % 8 else 8
    kernel = gpu.kernel("activate", x.dtype, FUNCTION=function.upper(), GATED=gated, LANE=lane)
    kernel.launch((rows, ceil_div(width, 256 * lane), 1), 256, out=out, x=x, width=width)
    return out


def activate_reference(x: torch.Tensor, function: Activation, gated: bool) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=1) if gated else (x.float(), 1.0)
    if function == "silu":
        gate = silu(gate)
    else:
        gate = gelu(gate, approximate="tanh" if function == "gelu_tanh" else "none")
    return (gate * up).to(x.dtype)
