"""Building a model from headers alone, before the Loader builds it again from weights.

The survey finds every fault and adds up the sizes, so that a checkpoint which cannot load, or
cannot fit, is refused before a single weight has moved.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch

from headrace_kernels.experts.experts import Experts, Gating, ReferenceExperts
from headrace_kernels.experts.route import Router
from headrace_kernels.gemm.embed import Table
from headrace_kernels.gemm.packing import packed_bytes, padded_group
from headrace_kernels.gemm.quantized import Kind
from headrace_workers.checkpoint.cut import UNCUT, Cut
from headrace_workers.checkpoint.experts import Expert, ExpertLayout, alike
from headrace_workers.checkpoint.formats.layer import Reading, StoredLayer, TensorProblem
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.quantize import Mode
from headrace_workers.checkpoint.store import Stored, TensorStore
from headrace_workers.errors import StartupError
from headrace_workers.model.linear import Linear, Projection
from headrace_workers.model.shard import Shard
from headrace_workers.model.weights import Reader, listed


class Survey(Reader):
    """Gives out empty weights, and takes note of what the real ones would be."""

    def __init__(
        self, checkpoint: Checkpoint, headers: TensorStore, naming: Naming, mode: Mode | None
    ) -> None:
        super().__init__(checkpoint, Inventory(headers, naming), mode, torch.device("cpu"))
        self.dense_values = 0
        self.quantized_values = 0
        self.packed_bytes = 0
        self.expert_values = 0  # of the first two, those that belong to experts
        self.largest_expert = 0  # values
        self.largest_quantized = 0  # values in one gemm
        self.widest_row = 0  # values that one row needs around one gemm, the output head aside
        self.linear_values = 0
        self.adaptable: list[Projection] = []
        self.layouts: dict[str, Counter[tuple[str, str, Kind | None]]] = defaultdict(Counter)
        self._findings: dict[str, None] = {}

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        with self._noting_problems():
            self._stored(name, shape)
        return self._empty(*shape)

    def matrix(self, name: str, outputs: int, inputs: int, cut: Cut = UNCUT) -> torch.Tensor:
        with self._noting_problems():
            self._examine(self._layer(name, outputs, inputs), exact=True)
        return self._empty(*cut.shape(outputs, inputs))

    def table(
        self, name: str, rows: int, width: int, is_head: bool = False, cut: Cut = UNCUT
    ) -> Table:
        layer, shape = self._layer(name, rows, width), cut.shape(rows, width)
        with self._noting_problems():
            reading = self._examine(layer, exact=True)
            if reading.kind is not None:
                self._count(name.rpartition(".")[2], layer, reading, cut)
                if is_head:
                    self.largest_quantized = max(self.largest_quantized, math.prod(shape))
                return torch.empty(0)
        return self._empty(*shape)

    def linear(self, projection: Projection) -> Linear:
        quantized_before, cuts = self.quantized_values, projection.cuts()
        for name, outputs in projection.layers.items():
            if projection.needs_bias or self.has(f"{name}.bias"):
                self.tensor(f"{name}.bias", outputs)
            with self._noting_problems():
                layer = self._layer(name, outputs, projection.inputs)
                reading = self._examine(layer, projection.exact, projection.transposed)
                role = re.sub(r".*\.\d+\.", "", name)  # its name within a layer
                self._count(role, layer, reading, cuts[name])
        self.largest_quantized = max(
            self.largest_quantized, self.quantized_values - quantized_before
        )
        if not projection.exact:
            held = projection.held()
            self.widest_row = max(self.widest_row, held.inputs + held.outputs)
        if projection.takes_adapters:
            self.adaptable.append(projection)
        return Linear([])

    def experts(
        self, layout: ExpertLayout, router: Router, gating: Gating, shard: Shard
    ) -> Experts:
        experts: Sequence[Expert] = ()
        with self._noting_problems():
            experts = self._stored_experts(layout)
        span = self._span(experts[0][-1], shard) if experts else None
        examined = []
        for run in alike(experts):
            cuts = self._expert_cuts(run[0], layout, span, shard)
            for layer, cut in zip(run[0], cuts, strict=True):
                with self._noting_problems():
                    examined.append((layer, self._examine(layer), cut, len(run)))
                    if layer.has("bias"):
                        outputs, _ = cut.shape(self._bias(layer).shape[0], layer.inputs)
                        self.dense_values += len(run) * outputs

        # Each of the two grouped gemms needs one format. Otherwise the Loader expands them all.
        formats = {("down_proj" in layer.name, r.kind, r.groups) for layer, r, *_ in examined}
        for layer, reading, cut, times in examined:
            role = "experts." + layer.name.rpartition(".")[2].partition("[")[0]
            self._count(role, layer, reading, cut, times, packs=len(formats) <= 2)
        own = layout.narrowed_to(span)
        self.expert_values += len(experts) * own.values_per_expert
        self.largest_expert = max(self.largest_expert, own.values_per_expert)
        part_values = 2 * own.width + own.inner_width  # its input, inner and output rows
        self.widest_row = max(self.widest_row, router.rule.parts * part_values)
        return ReferenceExperts(_no_expert, len(experts), router, gating)

    def refuse_faults(self) -> None:
        if self._findings:
            raise self._refusal(self._findings)
        unread = self._tensors.unread()
        if unread:
            raise StartupError(
                f"{self._checkpoint.name} has tensors that the model in its config.json does not "
                f"use, and its text could be wrong without them:{listed(unread)}\n"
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

    def _span(self, layer: StoredLayer, shard: Shard) -> slice | None:
        with self._noting_problems():
            return super()._span(layer, shard)
        return None

    def _groups(self, layer: StoredLayer) -> torch.Tensor:
        """Headers do not list them. Act-order scatters them much as a shuffle does."""
        inputs = torch.arange(layer.inputs)
        with self._noting_problems():
            reading = self._examine(layer)
            if reading.act_order:
                inputs = torch.randperm(layer.inputs, generator=torch.Generator().manual_seed(0))
            return inputs // reading.group
        return inputs

    def _count(
        self,
        role: str,
        layer: StoredLayer,
        reading: Reading,
        cut: Cut,
        times: int = 1,
        packs: bool = True,
    ) -> None:
        outputs, inputs = cut.shape(layer.outputs, layer.inputs)
        values = times * outputs * inputs
        self.layouts[role][reading.format, reading.detail, reading.kind] += times
        self.linear_values += values
        if reading.kind is None or not packs:
            self.dense_values += values
            return
        groups = reading.groups
        if cut.inputs is not None:  # which may take only some of a group, and leave it padded
            _, sizes = self._groups(layer)[cut.inputs].unique(return_counts=True)
            groups, inputs = len(sizes), len(sizes) * padded_group(reading.kind, sizes)
        self.quantized_values += values
        self.packed_bytes += times * packed_bytes(reading.kind, outputs, inputs, groups)

    def _empty(self, *shape: int) -> torch.Tensor:
        # Arithmetic on torch's meta device would import its compiler, which takes seconds.
        empty = torch.zeros((), device=self.device).expand(shape)
        self.dense_values += empty.numel()
        return empty

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except TensorProblem as problem:
            self._findings |= dict.fromkeys(problem.findings)


class Estimate(Survey):
    """For when no headers can be had: takes every tensor to be present, and unquantized."""

    def __init__(self, checkpoint: Checkpoint, mode: Mode | None) -> None:
        super().__init__(checkpoint, TensorStore({}), Naming(), mode)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        return Stored(torch.float16, shape, lambda: torch.empty(shape))

    def _as_stored(self, layer: StoredLayer, transposed: bool) -> Reading:
        return Reading("unquantized", "", None, 0, lambda: torch.empty(0))


def _no_expert(number: int) -> NoReturn:
    raise RuntimeError("a survey's experts cannot run")
