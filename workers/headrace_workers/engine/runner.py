"""Turning a plan into work for the device, without ever waiting for it."""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.copy_blocks import copy_blocks
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.engine.arrangement import Arrangement, StepShape
from headrace_workers.engine.drafters import Drafter, GuessDrafter, HeadDrafter
from headrace_workers.engine.graphs import Graphs, padded_shape
from headrace_workers.engine.images import ImageStaging
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import Chunk, Plan
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.staging import Staging
from headrace_workers.engine.step import DeviceStep, Mark, PendingDrafts
from headrace_workers.engine.transfer import upload
from headrace_workers.model.interface import LayerCache, Model, VisionTower


class ModelRunner:
    """`pool` is the cache's memory, as [planes, blocks, values in a slice]."""

    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        pool: torch.Tensor,
        limits: Limits,
        graphs: Graphs | None,
        tower: VisionTower | None = None,
    ) -> None:
        self._model, self._layout, self._pool, self._graphs = model, layout, pool, graphs
        self._caches = [LayerCache(pool, place) for place in layout.places]
        rows = max(limits.step_rows, limits.graph_rows)
        self._staging = Staging(limits, layout, rows, pool.device)
        self._sampler = Sampler(limits, pool.device)
        self._images = ImageStaging(tower, limits, pool.device) if tower else None
        self._logit_rows = limits.decode_rows  # the most that the memory plan allows for
        self._drafters: list[Drafter] = [GuessDrafter(self._sampler, limits)]
        self._head: HeadDrafter | None = None
        if model.draft_head:  # whose cache is the layout's last
            own_graphs = Graphs() if graphs else None
            self._head = HeadDrafter(
                model.draft_head, self._caches.pop(), self._sampler, limits, layout, own_graphs
            )
            self._drafters.append(self._head)

    @torch.inference_mode()
    def compile_for(self, shapes: Iterable[StepShape]) -> None:
        """Compile the kernels that these steps need, which is far quicker than one at a time."""
        gpu = runtime.gpu_of(self._pool)
        if gpu is None:
            return
        with gpu.rehearsal():
            for shape in shapes:
                self._staging.fill(Arrangement(), shape, self._sampler)
                self._model.logits(self._forward(shape)[: min(shape.max_decodes, self._logit_rows)])
            if self._head:
                self._head.rehearse()
        if self._head:
            self._head.rehearse()  # loads the output head's kernels, which no graph holds
            self._head.capture()

    @torch.inference_mode()
    def capture(self, shape: StepShape) -> None:
        if self._graphs:
            self._staging.fill(Arrangement(), shape, self._sampler)
            self._graphs.capture(shape, self._forward)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> DeviceStep:
        device, head = self._pool.device, self._head
        for sources, targets in plan.copies:
            copy_blocks(self._pool, *upload(array("i", sources + targets), device).chunk(2))
        for admission in plan.admissions:
            self._sampler.admit(admission)
            if head:
                head.admit(admission)

        step, started = Arrangement.of(plan.chunks, self._layout), Mark(device)
        drafting = [chunk for chunk in step.decodes if chunk.drafts]
        drafts = self._draft(drafting) if drafting else None
        hidden, ends = self._run(step)
        chunks = step.chunks
        after_draw = partial(head.keep, hidden, chunks, ends) if head else None
        return DeviceStep(
            chunks,
            ends,
            hidden,
            self._model,
            self._sampler,
            self._logit_rows,
            started,
            drafts,
            after_draw,
        )

    def _draft(self, chunks: list[Chunk]) -> PendingDrafts:
        self._sampler.start_runs(chunks)
        for drafter in self._drafters:
            drafter.draft(chunks)
        return PendingDrafts(chunks, self._sampler)

    def _run(self, step: Arrangement) -> tuple[torch.Tensor, list[int]]:
        """The hidden states, and where each chunk's end among them."""
        chunks, shape = step.chunks, step.shape
        ends = list(accumulate([chunk.end - chunk.start for chunk in chunks]))
        with_images = chunks if self._images and any(chunk.images for chunk in chunks) else ()
        graphs = None if with_images else self._graphs
        padded = padded_shape(shape, graphs.captured) if graphs else None
        self._staging.fill(step, padded or shape, self._sampler)
        if graphs and padded:
            return graphs.replay(padded), ends
        needs_all_rows = self._head or any(chunk.scored or chunk.drafts for chunk in chunks)
        if needs_all_rows or shape.has_adapters or not step.prefills:
            return self._forward(shape, None, with_images), ends
        # Only each chunk's last row needs a result.
        last_rows = upload(array("i", [end - 1 for end in ends]), self._pool.device)
        return self._forward(shape, last_rows, with_images), list(range(1, len(ends) + 1))

    def _forward(
        self,
        shape: StepShape,
        wanted_rows: torch.Tensor | None = None,
        with_images: Sequence[Chunk] = (),
    ) -> torch.Tensor:
        """`with_images` is all the step's chunks, if any of them has an image."""
        view = self._staging.view(shape)
        inputs = view.inputs(self._sampler.token_ids, wanted_rows)
        if self._images and with_images:
            inputs = self._images.added_to(inputs, with_images)
        hidden = self._model.forward(inputs, self._caches)
        if self._head:
            self._head.read(hidden, inputs, view.first_rows)
        return hidden
