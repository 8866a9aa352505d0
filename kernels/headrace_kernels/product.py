"""Activations times packed weights. The reference is a dense product with `Quantized.dense`."""

from dataclasses import dataclass
from functools import cache

import torch

from headrace_kernels import product_hopper, runtime
from headrace_kernels.packing import Packed
from headrace_kernels.runtime import Card, blocks_for, require

MOST_PACKED_ROWS = 128
"""With more rows than this it pays to expand the weights and call cuBLAS."""


@dataclass(frozen=True)
class Tiling:
    """How `cuda/product.cu` divides its work."""

    octaves: int
    bands: int
    warps: int
    depth: int


def product(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """out = x @ weight.T + bias. `out` may be some columns of a wider matrix."""
    card, rows = runtime.card_of(x), len(x)
    if card is None:
        raise ValueError("packed weights need a GPU")
    require(x, x.dtype, rows, weight.inputs)
    require(bias, x.dtype, weight.outputs)
    require(out[rows - 1], x.dtype, weight.outputs)

    if weight.order is not None:
        x = _gather(card, x, weight.order)
    if product_hopper.suits(card, weight, rows, out):
        product_hopper.product_hopper(card, x, weight, bias, out)
        return
    if rows > MOST_PACKED_ROWS:
        dense_product(x, _expand(card, weight, x.dtype), bias, out)
        return

    tiling = _tiling(
        rows, weight.bands, weight.padded_inputs, weight.codes.shape[-1], card.multiprocessors
    )
    kernel = card.kernel(
        "product",
        x.dtype,
        **weight.constants,
        OCTAVES=tiling.octaves,
        BANDS=tiling.bands,
        WARPS=tiling.warps,
        DEPTH=tiling.depth,
    )
    grid = (blocks_for(rows, 8 * tiling.octaves), weight.bands // tiling.bands, 1)
    sizes = (rows, weight.outputs, out.stride(0))
    kernel(grid, 32 * tiling.warps, out, x, weight.codes, weight.scales, bias, *sizes)


def dense_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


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
