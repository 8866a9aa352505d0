"""Turning a plan into work for the device, without ever waiting for it."""

import torch

from headrace_workers.engine.graphs import MOST_ROWS, Graphs
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.staging import Shape, Staging, common_tokens
from headrace_workers.engine.step import DeviceStep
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
        plan = sorted(plan, key=lambda chunk: chunk.end - chunk.start > 1)
        for chunk in plan:
            if chunk.admitted:
                self._sampler.admit(chunk.sequence)
        return DeviceStep(plan, self._run(plan), self._model, self._sampler, self._logit_rows)

    def _run(self, plan: list[Chunk]) -> torch.Tensor:
        sizes = [chunk.end - chunk.start for chunk in plan]
        common = common_tokens(plan)
        shape = Shape(sum(sizes), sizes.count(1), has_spans=sizes[-1] > 1, has_common=common > 0)
        if self._graphs and (padded := self._graphs.holding(shape)):
            self._staging.fill(plan, padded, common)
            return self._graphs.replay(padded)
        self._staging.fill(plan, shape, common)
        return self._forward(shape)

    def _forward(self, shape: Shape) -> torch.Tensor:
        tokens, batch = self._staging.view(shape)
        return self._model.forward(
            self._sampler.token_ids.index_select(0, tokens), batch, self._cache
        )
