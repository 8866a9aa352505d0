"""Handing a model its weights. A model is built twice: by a Survey, and then by a Loader."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.quantize_rows import FP8, Rounding
from headrace_kernels.experts import w8a8
from headrace_kernels.experts.experts import Experts, Gating, PackedExperts, ReferenceExperts
from headrace_kernels.experts.route import Router
from headrace_kernels.experts.stack import MixedFormats, Projected, Run, stack
from headrace_kernels.gemm.embed import Table
from headrace_kernels.gemm.packing import pack
from headrace_kernels.gemm.quantized import Kind, Quantized, as_dense
from headrace_kernels.lora.lora import LoraStack
from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.experts import Expert, ExpertLayout, StoredExperts, joined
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

        detail, groups = f"{mode.name} at load", mode.groups(layer.inputs)
        return replace(reading, detail=detail, kind=mode.kind, groups=groups, read=read)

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

    def matrix(self, name: str, outputs: int, inputs: int) -> torch.Tensor:
        with self._refusing():
            weight = self._examine(self._layer(name, outputs, inputs), exact=True).read()
        return as_dense(weight).to(self.device, self._dtype, copy=True)

    def table(self, name: str, rows: int, width: int, is_head: bool = False) -> Table:
        reading = self._examine(self._layer(name, rows, width), exact=True)
        if reading.kind is None:
            return self.tensor(f"{name}.weight", rows, width)
        with self._refusing():
            weight = reading.read()
        self._advance(rows * width)
        if isinstance(weight, Quantized) and runtime.gpu_of(weight.codes):
            return pack(weight, self._dtype)
        return as_dense(weight).to(self._dtype)

    def linear(self, projection: Projection) -> Linear:
        weights, biases = [], []
        for name, outputs in projection.layers.items():
            layer = self._layer(name, outputs, projection.inputs)
            with self._refusing():
                weights.append(self._examine(layer, projection.exact, projection.transposed).read())
            if self.has(f"{name}.bias"):
                biases.append(self.tensor(f"{name}.bias", outputs))
            else:
                biases.append(torch.zeros(outputs, dtype=self._dtype, device=self.device))
        linear = Linear.of(
            weights,
            torch.cat(biases),
            projection,
            EightBit() if projection.exact else self._eight_bit,
        )
        if self._lora_for and projection.takes_adapters:
            linear.lora = self._lora_for(projection)
        if self._last_linear:  # a model loads its layers in about the order that it runs them
            self._last_linear.precede(linear)
        self._last_linear = linear
        self._advance(projection.outputs * projection.inputs)
        return linear

    def experts(self, layout: ExpertLayout, router: Router, gating: Gating) -> Experts:
        stored = self._stored_experts(layout)
        experts: Experts
        rounding = self._rounding_for(self._examine(stored[0][0]).kind)
        if runtime.gpu_of(torch.empty(0, device=self.device)):
            experts = self._packed_experts(stored, layout, router, gating, rounding)
        elif self._experts_on_demand:
            experts = ReferenceExperts(
                lambda number: self._run(1, stored[number], layout),
                len(stored),
                router,
                gating,
                rounding,
            )
        else:
            runs = [self._run(1, expert, layout).expanded(self._dtype) for expert in stored]
            experts = ReferenceExperts(runs.__getitem__, len(runs), router, gating, rounding)
        self._advance(len(stored) * 3 * layout.width * layout.inner_width)
        return experts

    def _packed_experts(
        self,
        stored: Sequence[Expert],
        layout: ExpertLayout,
        router: Router,
        gating: Gating,
        rounding: Rounding | None,
    ) -> PackedExperts:
        def runs() -> Iterator[Run]:
            return (self._run(count, layers, layout) for count, layers in joined(stored))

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

    def _run(self, count: int, layers: Expert, layout: ExpertLayout) -> Run:
        *ups, down = map(self._projected, layers)
        if len(ups) == 1:
            rows = torch.arange(2 * count * layout.inner_width, device=self.device)
            halves = rows.view(-1, 2) if layout.interleaved else rows.view(count, 2, -1)
            ups = [ups[0].rows(halves[:, half].flatten()) for half in range(2)]
        return Run(count, ups[0], ups[1], down)

    def _projected(self, layer: StoredLayer) -> Projected:
        with self._refusing():
            weight = self._examine(layer).read()
        bias = self._bias(layer).read().to(self.device) if layer.has("bias") else None
        return Projected(
            weight.to(self.device) if isinstance(weight, torch.Tensor) else weight, bias
        )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Some faults lie in the values, which a survey does not read."""
        try:
            yield
        except TensorProblem as problem:
            raise self._refusal(problem.findings) from problem
