"""Handing a model its weights. A model is built twice: by a Survey, and then by a Loader."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import FP8, Rounding
from headrace_kernels.experts import w8a8
from headrace_kernels.experts.experts import Experts, Gating, PackedExperts, ReferenceExperts
from headrace_kernels.experts.route import Router
from headrace_kernels.experts.stack import MixedFormats, Projected, Run, stack
from headrace_kernels.gemm.embed import Table
from headrace_kernels.gemm.packing import pack
from headrace_kernels.gemm.quantized import Kind, Matrix, Quantized, as_dense
from headrace_kernels.lora.lora import LoraStack
from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.cut import UNCUT, Crop, Cut
from headrace_workers.checkpoint.experts import (
    Expert,
    ExpertLayout,
    StoredExperts,
    joinable,
    joined,
)
from headrace_workers.checkpoint.formats.layer import (
    FLOATS,
    Reading,
    StoredLayer,
    TensorProblem,
    check,
)
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.quantize import Mode, quantize
from headrace_workers.checkpoint.store import Stored
from headrace_workers.errors import StartupError
from headrace_workers.model.linear import EightBit, Linear, Projection
from headrace_workers.model.shard import Shard

log = logging.getLogger(__name__)


_MAX_LISTED = 20


def listed(findings: Iterable[str]) -> str:
    lines = list(findings)
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)


class Reader:
    """What a Survey and a Loader share, so that they see a checkpoint alike."""

    def __init__(
        self, checkpoint: Checkpoint, tensors: Inventory, mode: Mode | None, device: torch.device
    ) -> None:
        self.device = device
        self._checkpoint, self._tensors, self._mode = checkpoint, tensors, mode

    def has(self, name: str) -> bool:
        return name in self._tensors

    def shared(self, embedding: str, head: str) -> str | None:
        is_packed = not self.has(head) and self._layer(head.removesuffix(".weight"), 0, 0).exists
        if is_packed or self._tensors.differ(embedding, head):
            return None
        self._tensors.claim(head)  # a copy, if both are stored
        return head if self.has(head) and not self.has(embedding) else embedding

    def own_inputs(self, name: str, outputs: int, inputs: int, shard: Shard) -> torch.Tensor | None:
        layer = self._layer(name, outputs, inputs)
        return self._own_inputs(layer, self._span(layer, shard))

    def _span(self, layer: StoredLayer, shard: Shard) -> slice | None:
        """A rank's share of the inputs, once they are sorted by group. None is all of them."""
        if shard.size == 1:
            return None
        reading = self._examine(layer)
        tile = 128 if reading.kind and reading.kind.bits == 8 else 64  # the gemms take these as is
        return shard.span(
            layer.inputs, math.lcm(tile, reading.group) if reading.groups > 1 else tile
        )

    def _own_inputs(self, layer: StoredLayer, span: slice | None) -> torch.Tensor | None:
        return None if span is None else self._groups(layer).argsort(stable=True)[span]

    def _groups(self, layer: StoredLayer) -> torch.Tensor:
        """Each input's group."""
        group, listed = self._examine(layer).group, layer.group_list()
        return torch.arange(layer.inputs) // group if listed is None else listed

    def _expert_cuts(
        self, expert: Expert, layout: ExpertLayout, span: slice | None, shard: Shard
    ) -> list[Cut]:
        """One for each of its layers."""
        inner = self._own_inputs(expert[-1], span)
        if inner is None:
            return [UNCUT] * len(expert)
        ups = [inner, inner] if len(expert) == 3 else [layout.fused_outputs(inner)]
        return [*map(Cut, ups), Cut(inputs=inner, has_bias=shard.rank == 0)]

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._tensors.claim(name)
        if stored is None:
            raise TensorProblem(f"{name} is missing")
        check(name, stored, FLOATS, shape)
        return stored

    def _layer(self, name: str, outputs: int, inputs: int) -> StoredLayer:
        settings = self._checkpoint.quantization
        return StoredLayer(self._tensors, settings, name, outputs, inputs, self.device)

    def _bias(self, layer: StoredLayer) -> Stored:
        layer.expect("bias", FLOATS, layer.outputs)
        return layer.need("bias")[0]

    def _as_stored(self, layer: StoredLayer, transposed: bool) -> Reading:
        if transposed and layer.has("weight"):
            stored = self._stored(f"{layer.name}.weight", (layer.inputs, layer.outputs))
            return Reading("unquantized", "", None, 0, lambda: stored.read().T)
        return formats.examine(layer)

    def _examine(
        self, layer: StoredLayer, exact: bool = False, transposed: bool = False
    ) -> Reading:
        reading, mode = self._as_stored(layer, transposed), self._mode
        if mode is None or reading.kind is not None or exact:
            return reading

        def read() -> Quantized:
            return quantize(as_dense(reading.read()), mode, self.device)

        # A scale depends on its whole group, so every rank that has some of one must read it all.
        detail, group = f"{mode.name} at load", mode.group or layer.inputs
        groups = mode.groups(layer.inputs)
        return Reading(reading.format, detail, mode.kind, groups, read, group, block=(1, group))

    def _stored_experts(self, layout: ExpertLayout) -> list[Expert]:
        """The shared expert comes last, if it has the same format as the others."""
        stored = StoredExperts(self._tensors, self._checkpoint.quantization, layout, self.device)
        routed, shared = stored.routed(), stored.shared()

        def formats_of(expert: Expert) -> list[object]:
            readings = (self._examine(expert[index]) for index in (0, -2, -1))
            return [(reading.format, reading.detail) for reading in readings]

        return (
            [*routed, shared] if shared and formats_of(shared) == formats_of(routed[0]) else routed
        )

    def _refusal(self, findings: Iterable[str]) -> StartupError:
        return StartupError(
            f"The weights of {self._checkpoint.name} cannot be used:{listed(findings)}\n"
            "Download the model again, or check that config.json belongs with these weights."
        )


class Loader(Reader):
    """Reads weights to the device. `advance` hears how many values each linear layer had.

    With `experts_on_demand`, a CPU reads an expert from its file again for each step that uses it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        naming: Naming,
        mode: Mode | None,
        device: torch.device,
        dtype: torch.dtype,
        advance: Callable[[int], None],
        experts_on_demand: bool = False,
        eight_bit: EightBit | None = None,
        lora_for: Callable[[Projection], LoraStack] | None = None,
    ) -> None:
        super().__init__(checkpoint, Inventory(checkpoint.tensors, naming), mode, device)
        self._dtype, self._advance, self._experts_on_demand = dtype, advance, experts_on_demand
        self._eight_bit, self._has_expanded_experts = eight_bit or EightBit(), False
        self._lora_for = lora_for
        self._last_linear: Linear | None = None

    def shared(self, embedding: str, head: str) -> str | None:
        name = super().shared(embedding, head)
        if name is None:
            log.warning(
                "config.json ties %s to %s, but the two differ. Using each as it is stored.",
                head,
                embedding,
            )
        return name

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._stored(name, shape).read().to(self.device, dtype or self._dtype, copy=True)

    def matrix(self, name: str, outputs: int, inputs: int, cut: Cut = UNCUT) -> torch.Tensor:
        weight = self._read([self._layer(name, outputs, inputs)], cut, exact=True)
        return as_dense(weight).to(self.device, self._dtype, copy=True)

    def table(
        self, name: str, rows: int, width: int, is_head: bool = False, cut: Cut = UNCUT
    ) -> Table:
        weight = self._read([self._layer(name, rows, width)], cut, exact=True)
        if isinstance(weight, torch.Tensor):
            return weight.to(self.device, self._dtype, copy=True)
        self._advance(weight.shape.numel())
        if runtime.gpu_of(weight.codes):
            return pack(weight, self._dtype)
        return weight.dense().to(self._dtype)

    def linear(self, projection: Projection) -> Linear:
        weights, biases = [], []
        cuts, held = projection.cuts(), projection.held()
        for name, cut in cuts.items():
            layer = self._layer(name, projection.layers[name], projection.inputs)
            weights.append(self._read([layer], cut, projection.exact, projection.transposed))
            if cut.has_bias and layer.has("bias"):
                biases.append(cut.rows(self.tensor(f"{name}.bias", layer.outputs)))
            else:
                biases.append(torch.zeros(held.layers[name], dtype=self._dtype, device=self.device))
        eight_bit = EightBit() if projection.exact else self._eight_bit
        linear = Linear.of(weights, torch.cat(biases), eight_bit)
        if self._lora_for and projection.takes_adapters:
            linear.lora = self._lora_for(held)
            linear.lora.keep(projection.cut.inputs, [cut.outputs for cut in cuts.values()])
        if self._last_linear:  # a model loads its layers in about the order that it runs them
            self._last_linear.precede(linear)
        self._last_linear = linear
        self._advance(held.outputs * held.inputs)
        return linear

    def experts(
        self, layout: ExpertLayout, router: Router, gating: Gating, shard: Shard
    ) -> Experts:
        stored = self._stored_experts(layout)
        span = self._span(stored[0][-1], shard)

        def read(run: Sequence[Expert]) -> Run:
            return self._run(run, layout, self._expert_cuts(run[0], layout, span, shard))

        experts: Experts
        rounding = self._rounding_for(self._examine(stored[0][0]).kind)
        if runtime.gpu_of(torch.empty(0, device=self.device)):
            experts = self._packed_experts(stored, read, layout, router, gating, rounding)
        elif self._experts_on_demand:
            experts = ReferenceExperts(
                lambda number: read([stored[number]]), len(stored), router, gating, rounding
            )
        else:
            runs = [read([expert]).expanded(self._dtype) for expert in stored]
            experts = ReferenceExperts(runs.__getitem__, len(runs), router, gating, rounding)
        self._advance(len(stored) * layout.narrowed_to(span).values_per_expert)
        return experts

    def _packed_experts(
        self,
        stored: Sequence[Expert],
        read: Callable[[Sequence[Expert]], Run],
        layout: ExpertLayout,
        router: Router,
        gating: Gating,
        rounding: Rounding | None,
    ) -> PackedExperts:
        def runs() -> Iterator[Run]:
            return map(read, joinable(stored))

        try:
            stacks = stack(runs(), self._dtype)
        except MixedFormats as reason:
            if not self._has_expanded_experts:
                log.warning(
                    "In %s, %s. Such layers are expanded to 16 bits, which takes more memory.",
                    layout.name,
                    reason,
                )
            self._has_expanded_experts = True
            stacks = stack((run.expanded(self._dtype) for run in runs()), self._dtype)
        return PackedExperts(stacks, router, gating, rounding and w8a8.rounding_of(stacks))

    def _rounding_for(self, kind: Kind | None) -> Rounding | None:
        if kind not in self._eight_bit.kinds:
            return None
        return Rounding(torch.int8 if kind is Kind.INT8 else FP8)

    def _run(self, experts: Sequence[Expert], layout: ExpertLayout, cuts: Sequence[Cut]) -> Run:
        count = len(experts)
        *ups, down = map(self._projected, zip(*experts, strict=True), cuts)
        if len(ups) == 1:
            rows = torch.arange(ups[0].weight.shape[0], device=self.device)
            halves = rows.view(-1, 2) if layout.interleaved else rows.view(count, 2, -1)
            ups = [ups[0].rows(halves[:, half].flatten()) for half in range(2)]
        return Run(count, ups[0], ups[1], down)

    def _projected(self, layers: Sequence[StoredLayer], cut: Cut) -> Projected:
        weight, bias = self._read(layers, cut), None
        if cut.has_bias and layers[0].has("bias"):
            bias = torch.cat([cut.rows(self._bias(own).read()) for own in layers]).to(self.device)
        return Projected(
            weight.to(self.device) if isinstance(weight, torch.Tensor) else weight, bias
        )

    def _read(
        self, layers: Sequence[StoredLayer], cut: Cut, exact: bool = False, transposed: bool = False
    ) -> Matrix:
        """The cut of each of some layers that are stored alike, one above another."""
        with self._refusing():
            crop = Crop(layers[0], self._examine(layers[0], exact, transposed), cut)
            cropped = joined([crop.of(layer) for layer in layers])
            weight = self._examine(cropped, exact, transposed).read()
        return crop.remaining(len(layers)).of(weight)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Some faults lie in the values, which a survey does not read."""
        try:
            yield
        except TensorProblem as problem:
            raise self._refusal(problem.findings) from problem
