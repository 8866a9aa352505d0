"""Reading some of a linear layer's outputs and inputs, in any format.

The stored tensors are cropped to the whole blocks that hold what is wanted, which leaves a smaller
layer of the same format. Its reader reads that, and any surplus is dropped afterwards.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from headrace_kernels.gemm.quantized import Matrix, Quantized
from headrace_workers.checkpoint.formats.layer import (
    GROUP_LISTS,
    OUTPUT_AXES,
    Reading,
    StoredLayer,
)
from headrace_workers.checkpoint.store import Stored

_CROPPED = OUTPUT_AXES | {"SCB": 0}
_COPIED = ("weight_shape", "weight_format")


@dataclass(frozen=True, eq=False)
class Cut:
    """The outputs and inputs to keep of a layer, in the order wanted. None keeps them all."""

    outputs: torch.Tensor | None = None
    inputs: torch.Tensor | None = None
    has_bias: bool = True  # of the cuts whose results are summed, only one may add it

    def shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        """What it leaves of a layer of that shape."""
        return (
            outputs if self.outputs is None else len(self.outputs),
            inputs if self.inputs is None else len(self.inputs),
        )

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a tensor that has a value, or a row, for each output."""
        return tensor if self.outputs is None else tensor[self.outputs]

    def of(self, matrix: Matrix) -> Matrix:
        if self.outputs is not None:
            matrix = matrix[self.outputs]
        if self.inputs is None:
            return matrix
        if isinstance(matrix, Quantized):
            return matrix.columns(self.inputs)
        return matrix[:, self.inputs]


UNCUT = Cut()


class Crop:
    """The blocks that hold a cut of this layer, or of any other that is stored alike."""

    def __init__(self, layer: StoredLayer, reading: Reading, cut: Cut) -> None:
        height, width = reading.block
        if reading.groups > 1:
            width = math.lcm(width, reading.group)
        self._group = reading.group
        if cut.inputs is not None and self._has_scattered_groups(layer):
            width = layer.inputs
        self._outputs = _Blocks.holding(cut.outputs, layer.outputs, height)
        self._inputs = _Blocks.holding(cut.inputs, layer.inputs, width)

    def of(self, layer: StoredLayer) -> StoredLayer:
        if self._outputs.are_all and self._inputs.are_all:
            return layer
        parts = {}
        for part in (*_CROPPED, *GROUP_LISTS, *_COPIED):
            stored = layer.find(part)
            if stored:
                parts[part] = self._cropped(part, stored)
        smaller = replace(layer, outputs=self._outputs.length, inputs=self._inputs.length)
        return smaller.made_of(parts)

    def remaining(self, count: int = 1) -> Cut:
        """The cut that is left to make, of `count` cropped layers one above another."""
        outputs = self._outputs.places
        if outputs is not None:
            outputs = (torch.arange(count)[:, None] * self._outputs.length + outputs).flatten()
        return Cut(outputs, self._inputs.places)

    def _has_scattered_groups(self, layer: StoredLayer) -> bool:
        listed = layer.group_list()
        in_order = torch.arange(layer.inputs) // self._group
        return listed is not None and not torch.equal(listed, in_order)

    def _cropped(self, part: str, stored: Stored) -> Stored:
        if part in GROUP_LISTS and not self._inputs.are_all:
            groups = torch.arange(self._inputs.length) // self._group
            return Stored(groups.dtype, (len(groups),), groups.clone)
        if part not in _CROPPED:
            return stored
        if len(stored.shape) > 2:  # Model Optimizer gives each block's scale two more axes
            whole, shape = stored, (stored.shape[0], math.prod(stored.shape[1:]))
            stored = replace(stored, shape=shape, read=lambda: whole.read().flatten(1))
        axis = _CROPPED[part]
        return self._inputs.of(self._outputs.of(stored, axis), 1 - axis)


@dataclass(frozen=True, eq=False)
class _Blocks:
    """Some of the equal blocks into which a layer's outputs, or its inputs, divide."""

    chosen: slice | torch.Tensor
    count: int
    total: int
    size: int
    places: torch.Tensor | None  # of what is wanted, among them; None if it is just that

    @classmethod
    def holding(cls, wanted: torch.Tensor | None, length: int, size: int) -> "_Blocks":
        # A reader infers a block's size from shapes, and could misjudge an unusual one in a crop.
        if wanted is None or length % size or size.bit_count() > 1:
            return cls(slice(None), 1, 1, length, wanted)
        numbers, inverse = (wanted // size).unique(return_inverse=True)
        first, count = int(numbers[0]), len(numbers)
        is_run = int(numbers[-1]) == first + count - 1
        chosen = slice(first, first + count) if is_run else numbers
        places = inverse * size + wanted % size
        is_exact = torch.equal(places, torch.arange(count * size))
        return cls(chosen, count, length // size, size, None if is_exact else places)

    @property
    def are_all(self) -> bool:
        return self.count == self.total

    @property
    def length(self) -> int:
        return self.count * self.size

    def of(self, stored: Stored, axis: int) -> Stored:
        """A tensor with one value along the axis, such as a scale for each output, stays whole."""
        if self.are_all or len(stored.shape) <= axis or stored.shape[axis] == 1:
            return stored
        shape = list(stored.shape)
        shape[axis] = shape[axis] * self.count // self.total
        return replace(stored, shape=tuple(shape), read=partial(self._read, stored, axis))

    def _read(self, stored: Stored, axis: int) -> torch.Tensor:
        """Files are mapped into memory, so the other blocks are never touched."""
        blocks: torch.Tensor = stored.read().unflatten(axis, (self.total, -1))
        chosen = blocks[:, self.chosen] if axis else blocks[self.chosen]
        return chosen.flatten(axis, axis + 1)
