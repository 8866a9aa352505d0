"""Activations times weights. The reference is torch's product, with `Quantized.dense`."""

from dataclasses import dataclass
from functools import cache

import torch

from headrace_kernels import product_hopper, runtime
from headrace_kernels.packing import Packed
from headrace_kernels.runtime import Argument, Card, Kernel, blocks_for, require

MOST_PACKED_ROWS = 128
"""With more rows than this it pays to expand the weights and call cuBLAS."""

DENSE_CAPABILITY = 90
"""Older cards cannot start a kernel early, so their unquantized weights are left to cuBLAS."""


@dataclass(frozen=True)
class Tiling:
    """How `cuda/product.cu` divides its work."""

    octaves: int
    bands: int
    warps: int
    depth: int

    @property
    def constants(self) -> dict[str, int]:
        return {
            "OCTAVES": self.octaves,
            "BANDS": self.bands,
            "WARPS": self.warps,
            "DEPTH": self.depth,
        }

    def launch(
        self, kernel: Kernel, bands: int, out: torch.Tensor, x: torch.Tensor, *weight: Argument
    ) -> None:
        """`weight` is its codes, scales and bias, and has `bands` of 16 outputs."""
        grid = (blocks_for(len(x), 8 * self.octaves), bands // self.bands, 1)
        kernel(grid, 32 * self.warps, out, x, *weight, len(x), out.shape[1], out.stride(0))


# Fitted on an H100, inside whole steps.
_DENSE_TILINGS = (Tiling(1, 1, 16, 1), Tiling(2, 1, 8, 1), Tiling(4, 2, 16, 1))
MOST_DENSE_ROWS = 8 * _DENSE_TILINGS[-1].octaves


def product(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """out = x @ weight.T + bias. `out` may be some columns of a wider matrix."""
    card, rows = runtime.card_of(x), len(x)
    if card is None:
        raise ValueError("packed weights need a GPU")
    _require_operands(x, bias, out, weight.outputs, weight.inputs)

    if weight.order is not None:
        x = _gather(card, x, weight.order)
    if product_hopper.suits(card, weight, rows, out):
        product_hopper.product_hopper(card, x, weight, bias, out)
        return
    if rows > MOST_PACKED_ROWS:
        _torch_product(x, _expand(card, weight, x.dtype), bias, out)
        return

    tiling = _tiling(
        rows, weight.bands, weight.padded_inputs, weight.codes.shape[-1], card.multiprocessors
    )
    kernel = card.kernel("product", x.dtype, **weight.constants, **tiling.constants)
    tiling.launch(kernel, weight.bands, out, x, weight.codes, weight.scales, bias)


def dense_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    """The same for a weight that is not quantized, on any device."""
    card, (outputs, inputs) = runtime.card_of(x), weight.shape
    tiling = _dense_tiling(card, x, weight) if card else None
    if not (card and tiling):
        _torch_product(x, weight, bias, out)
        return
    _require_operands(x, bias, out, outputs, inputs)
    kernel = card.kernel("product", x.dtype, DENSE=True, INPUTS=inputs, **tiling.constants)
    tiling.launch(kernel, outputs // 16, out, x, weight, None, bias)


def _torch_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _require_operands(
    x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, outputs: int, inputs: int
) -> None:
    require(x, x.dtype, len(x), inputs)
    require(bias, x.dtype, outputs)
    require(out[len(x) - 1], x.dtype, outputs)


def _dense_tiling(card: Card, x: torch.Tensor, weight: torch.Tensor) -> Tiling | None:
    """None leaves the product to cuBLAS."""
    outputs, inputs = weight.shape
    halves = x.dtype == weight.dtype and x.dtype.itemsize == 2
    in_vectors = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight))
    in_tiles = outputs % 32 == 0 and inputs % 64 == 0
    if not (card.capability >= DENSE_CAPABILITY and halves and in_vectors and in_tiles):
        return None
    return next((tiling for tiling in _DENSE_TILINGS if 0 < len(x) <= 8 * tiling.octaves), None)


@cache
def _tiling(rows: int, bands: int, inputs: int, words: int, multiprocessors: int) -> Tiling:
    octaves = next((n for n in (1, 2, 4) if rows <= 8 * n), 8)
    warps = 16 if inputs >= 2048 and octaves < 8 else 8
    if octaves == 1:
        return Tiling(1, 1, warps, 4 // words)
    # Wide blocks read the activations less often, but there must be enough to fill the card.
    blocks = bands * blocks_for(rows, 8 * octaves)
    return Tiling(octaves, 2 if blocks >= 1.4 * multiprocessors else 1, warps, 2 // words)


def _gather(card: Card, x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x), len(order))
    grid = (len(x), blocks_for(len(order), 1024), 1)
    card.kernel("gather", x.dtype)(grid, 256, out, x, order, x.shape[1], len(order))
    return out


def _expand(card: Card, weight: Packed, dtype: torch.dtype) -> torch.Tensor:
    dense = weight.codes.new_empty(16 * weight.bands, weight.padded_inputs, dtype=dtype)
    grid = (blocks_for(weight.padded_inputs, 8 * 64), weight.bands, 1)
    card.kernel("expand", dtype, **weight.constants)(grid, 256, dense, weight.codes, weight.scales)
    return dense[: weight.outputs]
