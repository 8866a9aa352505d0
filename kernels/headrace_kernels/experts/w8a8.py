"""Which experts can take 8-bit activations, and the rounding of their rows."""

import torch

from headrace_kernels.elementwise.quantize_rows import FP8, QuantizedRows, Rounding
from headrace_kernels.experts.route import Routing
from headrace_kernels.experts.stack import Stack, Stacks
from headrace_kernels.runtime import Gpu, ceil_div

MIN_TILE_ROWS = 64  # with fewer pairs to an expert, memory sets the pace


def rounding_of(stacks: Stacks) -> Rounding | None:
    """None unless both gemms suit `expert_gemm_w8a8_hopper.cu`."""
    first, second = map(_rounding_of, stacks)
    return first if first == second else None


def _rounding_of(stack: Stack) -> Rounding | None:
    kind, group = stack.constants.get("KIND"), int(stack.constants.get("GROUP", 1))
    if stack.scales is None or stack.order is not None or stack.inputs % 128 or group % 128:
        return None
    if kind == "INT8" and group == stack.inputs and ((stack.scales & 0xFF) == 128).all():
        return Rounding(torch.int8)
    return Rounding(FP8) if kind == "FP8" else None


def quantize_pairs(
    gpu: Gpu, x: torch.Tensor, routing: Routing, rounding: Rounding, by_token: bool
) -> QuantizedRows:
    places, width = len(routing.pairs), x.shape[1]
    out = QuantizedRows.empty(places, width, rounding, x.device)
    constants = {"WIDTH": width, "PARTS": routing.chosen.shape[1], "BY_TOKEN": by_token}
    gpu.kernel("quantize_pairs", x.dtype, **constants, **rounding.constants).launch(
        (ceil_div(places, 4), 1, 1),
        128,
        out=out.codes,
        scales=out.scales,
        x=x,
        pairs=routing.pairs,
        places=places,
    )
    return out
