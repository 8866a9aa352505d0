"""A mixture's experts on a step's rows: routing, then two grouped gemms."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn.functional import linear

from headrace_kernels import runtime
from headrace_kernels.elementwise.activation import Activation, activate_reference
from headrace_kernels.elementwise.quantize_rows import Rounding, quantize_rows_reference
from headrace_kernels.experts import tiling as tilings
from headrace_kernels.experts import w8a8
from headrace_kernels.experts.route import Router, Routing, route, route_reference
from headrace_kernels.experts.stack import Projected, Run, Stack, Stacks
from headrace_kernels.experts.tiling import Shape, Tiling, W8A8Tiling, WgmmaTiling
from headrace_kernels.gemm.quantized import as_dense
from headrace_kernels.runtime import Gpu, ceil_div, require
from headrace_kernels.runtime.kernel import Argument
from headrace_kernels.runtime.tensor_map import tensor_map

CLAMPED_SLOPE = 1.702  # of the sigmoid in gpt-oss's gate, which expert_gemm.cuh has built in


@dataclass(frozen=True)
class Gating:
    """function(gate) * up. With a `limit` it is gpt-oss's clamped SwiGLU instead."""

    function: Activation
    limit: float | None = None


@dataclass
class PackedExperts:
    """Calling it gives the weighted parts, [rows, parts, width], and the weights, [rows, parts].

    A part holds anything if its row's position is negative, or if its expert is not in the stacks.
    """

    stacks: Stacks
    router: Router
    gating: Gating
    rounding: Rounding | None = None  # of the activations in large steps, on Hopper
    _tilings: dict[int, tuple[Tiling, Tiling]] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.stacks.down.codes)

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, positions: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        gpu, rule = runtime.gpu_of(x), self.router.rule
        if gpu is None:
            raise ValueError("packed experts need a GPU")
        (rows, width), (gated, down) = x.shape, self.stacks
        require(x, x.dtype, rows, width)
        if not self._tilings:
            self._prepare(gpu, x.dtype)
        tile_rows = tilings.tile_rows(rows, rows * rule.top / rule.experts, gpu.is_hopper)
        first, second = self._tilings[tile_rows]

        routing = route(gpu, logits, positions, self.router, self.count, tile_rows)
        if not _reads_tokens(gated, first) and not isinstance(first, W8A8Tiling):
            x = self._gather(gpu, x, routing, first)
        inner = x.new_empty(len(routing.pairs), down.inputs)
        parts = x.new_empty(rows, rule.parts, width)
        self._multiply(gpu, x, gated, first, routing, inner)
        self._multiply(gpu, inner, down, second, routing, parts)
        return parts, routing.weights

    def _prepare(self, gpu: Gpu, dtype: torch.dtype) -> None:
        """Compiling a tiling when a step first needs it would stall every stream."""
        for rows in tilings.every_tile_rows(gpu.is_hopper):
            first, second = (tilings.choose_tiling(rows, _shape(s), gpu) for s in self.stacks)
            if self.rounding and gpu.is_hopper and rows >= w8a8.MIN_TILE_ROWS:
                first = second = W8A8Tiling(rows)
            self._tilings[rows] = first, second
            for stack, tiling in zip(self.stacks, (first, second), strict=True):
                gpu.compile_ahead(tiling.kernel, dtype, [self.constants(stack, tiling)])

    def constants(self, stack: Stack, tiling: Tiling) -> dict[str, int | str]:
        is_gated, in_int8 = stack is self.stacks.gated, self.rounding == Rounding(torch.int8)
        return {
            **stack.constants,
            **tiling.constants,
            **({"INT8_CODES": in_int8} if isinstance(tiling, W8A8Tiling) else {}),
            "EXPERT_M_TILES": stack.m_tiles,
            "PARTS": self.router.rule.parts,
            "GATED": is_gated,
            "BY_TOKEN": is_gated and _reads_tokens(stack, tiling),
            "FUNCTION": self.gating.function.upper(),
            "CLAMPED": self.gating.limit is not None,
        }

    def _gather(self, gpu: Gpu, x: torch.Tensor, routing: Routing, tiling: Tiling) -> torch.Tensor:
        gated = self.stacks.gated
        out = x.new_empty(len(routing.pairs), gated.inputs)
        kernel = gpu.kernel(
            "gather_pairs",
            x.dtype,
            PARTS=self.router.rule.parts,
            ORDERED=gated.order is not None,
            WGMMA_ORDER=isinstance(tiling, WgmmaTiling),
        )
        kernel.launch(
            (len(out), 1, 1),
            128,
            out=out,
            x=x,
            pairs=routing.pairs,
            chosen=routing.chosen,
            order=gated.order,
            width=x.shape[1],
            out_width=gated.inputs,
        )
        return out

    def _multiply(
        self,
        gpu: Gpu,
        x: torch.Tensor,
        stack: Stack,
        tiling: Tiling,
        routing: Routing,
        out: torch.Tensor,
    ) -> None:
        operands: dict[str, Argument] = {"x": x}
        if self.rounding and isinstance(tiling, W8A8Tiling):
            rows = w8a8.quantize_pairs(gpu, x, routing, self.rounding, stack is self.stacks.gated)
            x, operands["x_scales"] = rows.codes.view(torch.int16), rows.scales
        if isinstance(tiling, WgmmaTiling):
            axes = (64, 1, 64), (len(x), x.shape[1], tiling.rows), (x.shape[1] // 64, 64, 1)
            operands["x"] = tensor_map(x, axes, swizzled=True)
        gpu.kernel(tiling.kernel, out.dtype, **self.constants(stack, tiling)).launch(
            (ceil_div(stack.m_tiles, tiling.block_m_tiles), len(routing.tiles), 1),
            tiling.threads,
            out=out,
            **operands,
            codes=stack.codes,
            scales=stack.scales,
            bias=stack.bias,
            tiles=routing.tiles,
            pairs=routing.pairs,
            weights=routing.weights,
            out_width=out.shape[-1],
            limit=self.gating.limit or 0.0,
        )


def _reads_tokens(stack: Stack, tiling: Tiling) -> bool:
    """Whether the first gemm can take the tokens' rows as they are."""
    return stack.order is None and not isinstance(tiling, WgmmaTiling)


def _shape(stack: Stack) -> Shape:
    bits = 8 * stack.codes[0].nbytes // (16 * stack.m_tiles * stack.inputs)
    if "CODE_BITS" in stack.constants:  # each bit plane takes the registers that 4-bit codes do
        bits = 4 * int(stack.constants["CODE_BITS"]).bit_count()
    return Shape(stack.inputs // 64, bits)


@dataclass
class ReferenceExperts:
    """The same in torch, one expert after another. `expert` gives a run of one, by its number."""

    expert: Callable[[int], Run]
    count: int
    router: Router
    gating: Gating
    rounding: Rounding | None = None

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, positions: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, weights = route_reference(logits, self.router)
        parts = x.new_zeros(*chosen.shape, x.shape[1])
        rule = self.router.rule
        tile_rows = tilings.tile_rows(len(x), len(x) * rule.top / rule.experts, is_hopper=True)
        rounding = self.rounding if tile_rows >= w8a8.MIN_TILE_ROWS else None
        x = _rounded(x, rounding)
        for number in chosen[chosen < self.count].unique().tolist():
            run, (rows, slots) = self.expert(number), torch.where(chosen == number)
            inner = self._gate(_project(x[rows], run.gate), _project(x[rows], run.up))
            inner = _rounded(inner, rounding)
            parts[rows, slots] = (_project(inner, run.down) * weights[rows, slots, None]).to(
                x.dtype
            )
        return parts, weights

    def _gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        limit = self.gating.limit
        if limit is None:
            return activate_reference(torch.cat([gate, up], 1), self.gating.function, gated=True)
        low = gate.float().clamp(max=limit)
        shifted = up.float().clamp(-limit, limit) + 1
        return (low * (CLAMPED_SLOPE * low).sigmoid() * shifted).to(up.dtype)


def _rounded(x: torch.Tensor, rounding: Rounding | None) -> torch.Tensor:
    return quantize_rows_reference(x, rounding).dense().to(x.dtype) if rounding else x


def _project(x: torch.Tensor, projected: Projected) -> torch.Tensor:
    own = projected.expanded(x.dtype)
    return linear(x, as_dense(own.weight), own.bias)


Experts = PackedExperts | ReferenceExperts
