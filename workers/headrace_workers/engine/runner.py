"""Turning a plan into work for the device, without ever waiting for it."""

from array import array
from itertools import accumulate

import torch

from headrace_workers.engine.graphs import MOST_ROWS, Graphs
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.staging import Shape, Staging, common_tokens, in_row_order
from headrace_workers.engine.step import DeviceStep
from headrace_workers.engine.transfer import upload
from headrace_workers.model.interface import Model


class ModelRunner:
    def __init__(self, model: Model, cache: torch.Tensor, limits: Limits) -> None:
        self._model, self._cache = model, cache
        self._staging = Staging(limits, max(limits.step_tokens, MOST_ROWS), cache.device)
        self._sampler = Sampler(limits, cache.device)
        self._graphs = Graphs() if cache.is_cuda else None
        self._logit_rows = limits.max_sequences  # the most that the memory plan allows for

    @torch.inference_mode()
    def capture(self, shape: Shape) -> None:
        if self._graphs:
            self._staging.fill([], shape)
            self._graphs.capture(shape, self._forward)

    @torch.inference_mode()
    def launch(self, plan: list[Chunk]) -> DeviceStep:
        plan, long_rows = in_row_order(plan)
        for chunk in plan:
            if chunk.admitted:
                self._sampler.admit(chunk.sequence)
        sizes = [chunk.end - chunk.start for chunk in plan]
        ends, common = list(accumulate(sizes)), common_tokens(plan)
        shape = Shape(ends[-1], sizes.count(1), has_spans=sizes[-1] > 1, has_common=common > 0)
        if self._graphs and (padded := self._graphs.holding(shape)):
            self._staging.fill(plan, padded, common, long_rows)
            hidden = self._graphs.replay(padded)
        else:
            self._staging.fill(plan, shape, common, long_rows)
            wanted = None
            if shape.has_spans and all(chunk.sequence.prompt_logprobs is None for chunk in plan):
                wanted = upload(array("i", [end - 1 for end in ends]), self._cache.device)
                ends = list(range(1, len(plan) + 1))
            hidden = self._forward(shape, wanted)
        return DeviceStep(
            list(zip(plan, ends, strict=True)), hidden, self._model, self._sampler, self._logit_rows
        )

    def _forward(self, shape: Shape, wanted: torch.Tensor | None = None) -> torch.Tensor:
        tokens, batch = self._staging.view(shape)
        ids = self._sampler.token_ids.index_select(0, tokens)
        return self._model.forward(ids, batch, self._cache, wanted)
