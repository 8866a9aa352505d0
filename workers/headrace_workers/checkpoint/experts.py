"""Finding a layer's experts, stored one by one or stacked, as linear layers of any format."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats.layer import (
    GROUP_LISTS,
    OUTPUT_AXES,
    StoredLayer,
    TensorProblem,
)
from headrace_workers.checkpoint.inventory import Inventory
from headrace_workers.checkpoint.store import Stored

# A stack is a parameter and not a module, so tools name its tensors by adding to its name.
_STACK_ENDINGS = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    **{f"{mark}{part}": part for mark in "._" for part in OUTPUT_AXES if part != "scales"},
}
_VALUES_AT_ONCE = 1 << 28  # bounds the memory that experts need on their way in

Expert = Sequence[StoredLayer]
"""The gate, up and down projections; or the first two as one, and then the third."""


@dataclass(frozen=True)
class ExpertLayout:
    """Experts are `name.0.gate_proj` and so on, or else stacked as `name.gate_up_proj`."""

    name: str
    count: int
    width: int
    inner_width: int
    # gpt-oss's fused outputs alternate gate and up, and its dense stacks are [inputs, outputs].
    interleaved: bool = False
    shared_name: str | None = None  # of an MLP with the same sizes, which may join the others

    def narrowed_to(self, span: slice | None) -> "ExpertLayout":
        """The sizes of a rank's span of the inner channels. None is all of them."""
        return replace(self, inner_width=span.stop - span.start) if span else self

    @property
    def values_per_expert(self) -> int:
        return 3 * self.width * self.inner_width

    def fused_outputs(self, inner: torch.Tensor) -> torch.Tensor:
        """The outputs of a fused gate and up projection that make these inner channels."""
        if self.interleaved:
            return torch.stack([2 * inner, 2 * inner + 1], 1).flatten()
        return torch.cat([inner, self.inner_width + inner])


class StoredExperts:
    def __init__(
        self, tensors: Inventory, settings: Config, layout: ExpertLayout, device: torch.device
    ) -> None:
        self._layout = layout
        self._template = StoredLayer(tensors, settings, layout.name, 0, 0, device)

    def routed(self) -> list[Expert]:
        name, count = self._layout.name, self._layout.count
        stacks = self._fused(name)
        if any(self._template.has(f"down_proj{ending}") for ending in _STACK_ENDINGS):
            return list(zip(*map(self._unstacked, stacks), strict=True))
        layers = self._fused if self._fused(f"{name}.0")[0].exists else self._separate
        return [layers(f"{name}.{number}") for number in range(count)]

    def shared(self) -> Expert | None:
        return self._separate(self._layout.shared_name) if self._layout.shared_name else None

    def _separate(self, name: str) -> Expert:
        width, inner = self._layout.width, self._layout.inner_width
        return (
            self._layer(f"{name}.gate_proj", inner, width),
            self._layer(f"{name}.up_proj", inner, width),
            self._layer(f"{name}.down_proj", width, inner),
        )

    def _fused(self, name: str) -> Expert:
        width, inner = self._layout.width, self._layout.inner_width
        return (
            self._layer(f"{name}.gate_up_proj", 2 * inner, width),
            self._layer(f"{name}.down_proj", width, inner),
        )

    def _layer(self, name: str, outputs: int, inputs: int) -> StoredLayer:
        own = self._template
        return StoredLayer(own.tensors, own.settings, name, outputs, inputs, own.device)

    def _unstacked(self, stack: StoredLayer) -> list[StoredLayer]:
        count = self._layout.count
        found = {}
        for ending, part in _STACK_ENDINGS.items():
            stored = stack.tensors.claim(stack.name + ending)
            if stored and math.prod(stored.shape) > 1 and stored.shape[0] != count:
                raise TensorProblem(
                    f"{stack.name}{ending} has shape {list(stored.shape)}, but config.json "
                    f"implies {count} experts"
                )
            if stored:
                found[part] = stored
        return [
            replace(stack, name=f"{stack.name}[{number}]").made_of(
                {part: self._one_of(part, stored, number) for part, stored in found.items()}
            )
            for number in range(count)
        ]

    def _one_of(self, part: str, stack: Stored, number: int) -> Stored:
        if math.prod(stack.shape) == 1:  # one scale for all the experts
            return stack
        dtype, shape = stack.dtype, stack.shape[1:]
        if part == "weight_packed" and len(shape) == 3:  # MXFP4's blocks have an axis of their own
            return Stored(
                dtype, (shape[0], shape[1] * shape[2]), lambda: stack.read()[number].flatten(1)
            )
        if part == "weight" and self._layout.interleaved:
            return Stored(dtype, shape[::-1], lambda: stack.read()[number].T)
        return Stored(dtype, shape, lambda: stack.read()[number])


def alike(experts: Sequence[Expert], by_values: bool = False) -> Iterator[list[Expert]]:
    """Runs of neighbours that can be read as one. Their tensors now count as claimed.

    Their headers are equal, and `by_values` also the groups that they list for their inputs.
    """

    def likeness(parts: Sequence[Sequence[str]], expert: Expert) -> Hashable:
        if len(expert) != len(parts):
            return object()
        return tuple(_signature(*pair, by_values) for pair in zip(expert, parts, strict=True))

    while experts:
        parts = [_parts_of(layer) for layer in experts[0]]  # too slow to look for in every expert
        run = list(next(groupby(experts, partial(likeness, parts)))[1])
        yield run
        experts = experts[len(run) :]


def joinable(experts: Sequence[Expert]) -> Iterator[Sequence[Expert]]:
    """Surveyed experts in a few runs, whose layers can be `joined`."""
    most = max(1, _VALUES_AT_ONCE // sum(layer.outputs * layer.inputs for layer in experts[0]))
    for similar in alike(experts, by_values=True):
        for start in range(0, len(similar), most):
            yield similar[start : start + most]


def _parts_of(layer: StoredLayer) -> list[str]:
    """Empty for a format that cannot be joined: bitsandbytes, whose state is for each matrix."""
    if layer.has("weight.absmax") or layer.has("SCB"):
        return []
    return [part for part in (*OUTPUT_AXES, *GROUP_LISTS, "weight_shape") if layer.has(part)]


def _signature(layer: StoredLayer, parts: Sequence[str], by_values: bool) -> Hashable:
    """Claims the parts. For a layer that cannot be joined, it equals no other."""
    signature: list[Hashable] = [layer.has("bias")]
    for part in parts:
        stored = layer.find(part)
        if stored is None or not _ends_whole(part, stored, layer.outputs):
            return object()
        signature += stored.dtype, stored.shape, stored.blocks
        if by_values and part in GROUP_LISTS:
            signature.append(stored.read().numpy().tobytes())
    return tuple(signature) if parts else object()


def _ends_whole(part: str, stored: Stored, outputs: int) -> bool:
    """Packed words and blocks of scales must not run from one expert into the next."""
    axis = OUTPUT_AXES.get(part)
    if axis is None or stored.shape in ((), (1,)):
        return True
    if len(stored.shape) <= axis:
        return False
    whole = 32 if stored.dtype == torch.int32 else 128
    return stored.shape[axis] == outputs or outputs % whole == 0


def joined(layers: Sequence[StoredLayer]) -> StoredLayer:
    """One tall layer, which reads far faster than hundreds of small ones."""
    first = layers[0]
    if len(layers) == 1:
        return first
    outputs, parts = len(layers) * first.outputs, _parts_of(first)

    def read(part: str, is_scalar: bool) -> torch.Tensor:
        pieces = [layer.need(part)[0].read() for layer in layers]
        if is_scalar:
            each = torch.stack([piece.view(1) for piece in pieces])
            return each.to(first.device).repeat_interleave(first.outputs, dim=0)
        return _upload(pieces, OUTPUT_AXES[part], first.device)

    tall = {}
    for part, stored in zip(parts, first.need(*parts), strict=True):
        if part not in OUTPUT_AXES:
            tall[part] = stored
            continue
        is_scalar, shape = stored.shape in ((), (1,)), [outputs, 1]
        if not is_scalar:
            shape = list(stored.shape)
            shape[OUTPUT_AXES[part]] *= len(layers)
        tall[part] = replace(stored, shape=tuple(shape), read=partial(read, part, is_scalar))
    return replace(first, outputs=outputs).made_of(tall)


def _upload(pieces: list[torch.Tensor], axis: int, device: torch.device) -> torch.Tensor:
    """Concatenates them in pinned memory, so that one asynchronous copy takes them all."""
    shape = list(pieces[0].shape)
    shape[axis] *= len(pieces)
    host = pieces[0].new_empty(shape, pin_memory=device.type == "cuda")
    return torch.cat(pieces, axis, out=host).to(device, non_blocking=True)
