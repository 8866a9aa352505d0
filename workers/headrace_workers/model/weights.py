"""Handing a model its weights. A model is built twice: by a Survey, and then by a Loader.

The survey reads headers alone. It finds every fault and adds up the sizes, so that a checkpoint
which cannot load, or cannot fit, is refused before a single weight has moved.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

from headrace_kernels.gemm.packing import packed_bytes
from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint import formats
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
from headrace_workers.checkpoint.store import Stored, TensorStore
from headrace_workers.errors import StartupError
from headrace_workers.model.linear import Linear, Projection

log = logging.getLogger(__name__)


_MAX_LISTED = 20


def _listed(findings: Iterable[str]) -> str:
    lines = list(findings)
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)


class _Reader:
    def __init__(
        self, checkpoint: Checkpoint, tensors: Inventory, mode: Mode | None, device: torch.device
    ) -> None:
        self.device = device
        self._checkpoint, self._tensors, self._mode = checkpoint, tensors, mode

    def has(self, name: str) -> bool:
        return name in self._tensors

    def shared(self, embedding: str, head: str) -> str | None:
        if self._tensors.differ(embedding, head):
            return None
        self._tensors.claim(head)  # a copy, if both are stored
        return head if self.has(head) and not self.has(embedding) else embedding

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._tensors.claim(name)
        if stored is None:
            raise TensorProblem(f"{name} is missing")
        check(name, stored, FLOATS, shape)
        return stored

    def _as_stored(self, name: str, outputs: int, projection: Projection) -> Reading:
        if projection.transposed and self.has(f"{name}.weight"):
            stored = self._stored(f"{name}.weight", (projection.inputs, outputs))
            return Reading("unquantized", "", None, 0, lambda: stored.read().T)
        settings = self._checkpoint.quantization
        return formats.examine(
            StoredLayer(self._tensors, settings, name, outputs, projection.inputs, self.device)
        )

    def _examine(self, name: str, outputs: int, projection: Projection) -> Reading:
        reading, inputs = self._as_stored(name, outputs, projection), projection.inputs
        mode = self._mode
        if mode is None or reading.kind is not None or projection.exact:
            return reading

        def read() -> Quantized:
            dense = reading.read()
            assert isinstance(dense, torch.Tensor)
            return quantize(dense, mode, self.device)

        detail = f"{mode.name} at load"
        return replace(
            reading, detail=detail, kind=mode.kind, groups=mode.groups(inputs), read=read
        )

    def _refusal(self, findings: Iterable[str]) -> StartupError:
        return StartupError(
            f"The weights of {self._checkpoint.name} cannot be used:{_listed(findings)}\n"
            "Download the model again, or check that config.json belongs with these weights."
        )


class Survey(_Reader):
    """Gives out empty weights, and takes note of what the real ones would be."""

    def __init__(
        self, checkpoint: Checkpoint, headers: TensorStore, naming: Naming, mode: Mode | None
    ) -> None:
        super().__init__(checkpoint, Inventory(headers, naming), mode, torch.device("cpu"))
        self.dense_values = 0
        self.quantized_values = 0
        self.packed_bytes = 0
        self.largest_quantized = 0  # values in one gemm
        self.widest_row = 0  # inputs plus outputs of one gemm, the output head aside
        self.linear_values = 0
        self.layouts: dict[str, Counter[tuple[str, str, Kind | None]]] = defaultdict(Counter)
        self._findings: dict[str, None] = {}

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        try:
            self._stored(name, shape)
        except TensorProblem as problem:
            self._findings |= dict.fromkeys(problem.findings)
        # Arithmetic on torch's meta device would import its compiler, which takes seconds.
        empty = torch.zeros((), device=self.device).expand(shape)
        self.dense_values += empty.numel()
        return empty

    def linear(self, projection: Projection) -> Linear:
        quantized = 0
        for name, outputs in projection.layers.items():
            if projection.needs_bias or self.has(f"{name}.bias"):
                self.tensor(f"{name}.bias", outputs)
            try:
                reading = self._examine(name, outputs, projection)
            except TensorProblem as problem:
                self._findings |= dict.fromkeys(problem.findings)
                continue
            role = re.sub(r".*\.\d+\.", "", name)  # its name within a layer
            self.layouts[role][reading.format, reading.detail, reading.kind] += 1
            if reading.kind is None:
                self.dense_values += outputs * projection.inputs
            else:
                quantized += outputs * projection.inputs
                self.packed_bytes += packed_bytes(
                    reading.kind, outputs, projection.inputs, reading.groups
                )
        self.quantized_values += quantized
        self.largest_quantized = max(self.largest_quantized, quantized)
        self.linear_values += projection.outputs * projection.inputs
        if not projection.exact:
            self.widest_row = max(self.widest_row, projection.inputs + projection.outputs)
        return Linear([])

    def refuse_faults(self) -> None:
        if self._findings:
            raise self._refusal(self._findings)
        unread = self._tensors.unread()
        if unread:
            raise StartupError(
                f"{self._checkpoint.name} has tensors that the model in its config.json does not "
                f"use, and its text could be wrong without them:{_listed(unread)}\n"
                "Check that config.json belongs with these weights. If the tensors are not needed, "
                "save the model again without them."
            )

    def weight_bytes(self, dtype: torch.dtype, packed: bool) -> int:
        quantized = self.packed_bytes if packed else self.quantized_values * dtype.itemsize
        return self.dense_values * dtype.itemsize + quantized

    @property
    def formats(self) -> Mapping[str, set[str]]:
        """Each format that is stored, with its details."""
        found = defaultdict(set)
        for layouts in self.layouts.values():
            for name, detail, _ in layouts:
                found[name].add(detail)
        return dict(found)


class Estimate(Survey):
    """For when no headers can be had: takes every tensor to be present, and unquantized."""

    def __init__(self, checkpoint: Checkpoint, mode: Mode | None) -> None:
        super().__init__(checkpoint, TensorStore({}), Naming(), mode)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        return Stored(torch.float16, shape, lambda: torch.empty(shape))

    def _as_stored(self, name: str, outputs: int, projection: Projection) -> Reading:
        return Reading("unquantized", "", None, 0, lambda: torch.empty(0))


class Loader(_Reader):
    """Reads weights to the device. `advance` hears how many values each linear layer had."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        naming: Naming,
        mode: Mode | None,
        device: torch.device,
        dtype: torch.dtype,
        advance: Callable[[int], None],
    ) -> None:
        super().__init__(checkpoint, Inventory(checkpoint.tensors, naming), mode, device)
        self._dtype, self._advance = dtype, advance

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

    def linear(self, projection: Projection) -> Linear:
        weights, biases = [], []
        for name, outputs in projection.layers.items():
            try:
                weight = self._examine(name, outputs, projection).read()
            except TensorProblem as problem:
                raise self._refusal(problem.findings) from problem
            if self.has(f"{name}.bias"):
                bias = self.tensor(f"{name}.bias", outputs)
            else:
                bias = torch.zeros(outputs, dtype=self._dtype, device=self.device)
            weights.append(weight)
            biases.append(bias)
        linear = Linear.of(weights, torch.cat(biases), projection)
        self._advance(projection.outputs * projection.inputs)
        return linear
