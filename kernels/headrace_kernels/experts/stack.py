"""Packing a layer's experts into two stacks, as `expert_gemm.cuh` describes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from headrace_kernels.gemm.packing import OUTPUT_MULTIPLE, pack
from headrace_kernels.gemm.quantized import Matrix, Quantized, as_dense
from headrace_kernels.runtime import round_up


class Projected(NamedTuple):
    """One projection of some experts, with their outputs one after another."""

    weight: Matrix
    bias: torch.Tensor | None = None

    def rows(self, index: torch.Tensor) -> "Projected":
        return Projected(self.weight[index], None if self.bias is None else self.bias[index])

    def expanded(self, dtype: torch.dtype) -> "Projected":
        bias = None if self.bias is None else self.bias.to(dtype)
        return Projected(as_dense(self.weight).to(dtype), bias)


@dataclass(frozen=True)
class Run:
    """Consecutive experts that have one format and one grouping of their inputs."""

    count: int
    gate: Projected
    up: Projected
    down: Projected

    def expanded(self, dtype: torch.dtype) -> "Run":
        return Run(self.count, *(own.expanded(dtype) for own in (self.gate, self.up, self.down)))


@dataclass(frozen=True)
class Stack:
    codes: torch.Tensor  # [experts, m-tiles, ...]; dense weights are their own codes
    scales: torch.Tensor | None
    bias: torch.Tensor | None  # [experts, 16 * m-tiles]
    order: torch.Tensor | None  # [experts, inputs]: the input for each column, or -1 for padding
    constants: dict[str, int | str]  # for tile.cuh

    @property
    def m_tiles(self) -> int:
        return self.codes.shape[1]

    @property
    def inputs(self) -> int:
        """With any padding."""
        return int(self.constants["INPUTS"])


class Stacks(NamedTuple):
    """`gated` gives its results in the order of `down`'s columns, so `down` needs no `order`."""

    gated: Stack
    down: Stack


class MixedFormats(ValueError):
    """The experts cannot share one kernel."""


def stack(runs: Iterable[Run], dtype: torch.dtype) -> Stacks:
    """Packs each run as it comes, so that only one is ever held at a byte for each code."""
    gated, down = zip(*(_pack_run(run, dtype) for run in runs), strict=True)
    return Stacks(_joined(gated), _joined(down))


def _pack_run(run: Run, dtype: torch.dtype) -> Stacks:
    width, inner = run.gate.weight.shape[1], run.down.weight.shape[1]
    device = _codes(run.down.weight).device
    experts = torch.arange(run.count, device=device)[:, None]

    def rows_of(order: torch.Tensor, size: int, first: int = 0) -> torch.Tensor:
        return torch.where(order < 0, -1, first + experts * size + order)

    outputs = _padded_range(width, OUTPUT_MULTIPLE, device)
    down = _packed(run.down, rows_of(outputs, width), dtype)
    columns = torch.arange(inner, device=device) if down.order is None else down.order[0]
    gates, ups = rows_of(columns, inner), rows_of(columns, inner, run.count * inner)
    rows = torch.stack([gates.view(run.count, -1, 8), ups.view(run.count, -1, 8)], 2).flatten(1)
    return Stacks(_packed(_one_above(run.gate, run.up), rows, dtype), replace(down, order=None))


def _one_above(gate: Projected, up: Projected) -> Projected:
    bias = _concatenated([gate.bias, up.bias], [gate.weight.shape[0], up.weight.shape[0]])
    first, second = gate.weight, up.weight
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return Projected(torch.cat([first, second]), bias)
    if isinstance(first, Quantized) and isinstance(second, Quantized) and first.stacks_with(second):
        return Projected(Quantized.stack([first, second]), bias)
    raise MixedFormats("an expert's gate and up projections differ in format or grouping")


def _packed(projected: Projected, rows: torch.Tensor, dtype: torch.dtype) -> Stack:
    """`rows` is [experts, outputs]: the row that makes each output, or -1 for one that is zero."""
    count, real = len(rows), (rows >= 0).flatten()
    weight, bias = projected.rows(rows.flatten().clamp(min=0))
    codes: torch.Tensor
    if isinstance(weight, Quantized):
        packed = pack(weight.times(real[:, None]), dtype)
        codes, scales, order, constants = (
            packed.codes,
            packed.scales,
            packed.order,
            packed.constants,
        )
    else:
        inputs = weight.shape[1]
        dense = pad(weight.to(dtype).mul_(real[:, None]), (0, -inputs % 64))
        codes, scales = dense.contiguous().unflatten(0, (-1, 16)), None
        order = _padded_range(inputs, 64, weight.device).int() if inputs % 64 else None
        constants = {"DENSE": True, "INPUTS": dense.shape[1]}
    return Stack(
        codes.unflatten(0, (count, -1)),
        None if scales is None else scales.unflatten(0, (count, -1)),
        None if bias is None else (bias * real).to(dtype).view(count, -1),
        None if order is None else order.expand(count, -1),
        constants,
    )


def _joined(stacks: Sequence[Stack]) -> Stack:
    constants = dict(stacks[0].constants)
    if "HALF_SCALES" in constants:
        constants["HALF_SCALES"] = all(part.constants.get("HALF_SCALES") for part in stacks)
    unlike = {(part.m_tiles, *(part.constants | {"HALF_SCALES": 0}).items()) for part in stacks}
    if len(unlike) > 1:
        raise MixedFormats("the experts differ in format or grouping")

    def order_of(part: Stack) -> torch.Tensor:
        in_order = torch.arange(part.inputs, dtype=torch.int32, device=part.codes.device)
        return in_order.expand(len(part.codes), -1) if part.order is None else part.order

    counts = [len(part.codes) for part in stacks]
    is_ordered = any(part.order is not None for part in stacks)
    return Stack(
        torch.cat([part.codes for part in stacks]),
        _concatenated([part.scales for part in stacks], counts),
        _concatenated([part.bias for part in stacks], counts),
        torch.cat([order_of(part) for part in stacks]) if is_ordered else None,
        constants,
    )


def _concatenated(
    tensors: Sequence[torch.Tensor | None], lengths: Sequence[int]
) -> torch.Tensor | None:
    """With zeros for those that are absent, unless all are."""
    like = next((tensor for tensor in tensors if tensor is not None), None)
    if like is None:
        return None
    return torch.cat(
        [
            like.new_zeros(length, *like.shape[1:]) if tensor is None else tensor
            for tensor, length in zip(tensors, lengths, strict=True)
        ]
    )


def _padded_range(size: int, multiple: int, device: torch.device) -> torch.Tensor:
    return pad(torch.arange(size, device=device), (0, round_up(size, multiple) - size), value=-1)


def _codes(matrix: Matrix) -> torch.Tensor:
    return matrix.codes if isinstance(matrix, Quantized) else matrix
