"""Turning a plan into work for the device, without ever waiting for it."""

from array import array
from collections.abc import Callable
from itertools import accumulate

import torch

from headrace_workers.engine.core import Results
from headrace_workers.engine.graphs import MOST_ROWS, Graphs
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.logprobs import PendingLogprobs
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.staging import Shape, Staging
from headrace_workers.engine.transfer import download, upload
from headrace_workers.model.interface import Model


class ModelRunner:
    def __init__(self, model: Model, cache: torch.Tensor, limits: Limits) -> None:
        self._model, self._cache, self._device = model, cache, cache.device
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
    def launch(self, plan: list[Chunk]) -> Callable[[], Results]:
        plan = sorted(plan, key=lambda chunk: chunk.end - chunk.start > 1)
        ends = dict(
            zip((c.sequence for c in plan), accumulate(c.end - c.start for c in plan), strict=True)
        )
        drawing = [chunk for chunk in plan if chunk.draws]
        for chunk in plan:
            if chunk.admitted:
                self._sampler.admit(chunk.sequence)

        draws = self._sampler.prepare(drawing) if drawing else None
        hidden = self._run(plan)
        prompts = {
            chunk.sequence: self._score(
                chunk, hidden[: ends[chunk.sequence]][chunk.start - chunk.end :]
            )
            for chunk in plan
            if chunk.sequence.prompt_logprobs is not None
        }
        tokens, logprobs = None, None
        asking = [row for row, c in enumerate(drawing) if c.sequence.request.logprobs is not None]
        if draws is not None:
            logits = self._model.logits(self._rows(hidden, [ends[c.sequence] - 1 for c in drawing]))
            raw = self._rows(logits, asking).clone() if asking else None  # the sampler changes them
            drawn = self._sampler.draw(logits, draws)
            tokens = download(drawn)
            if raw is not None:
                counts = [drawing[row].sequence.request.logprobs or 0 for row in asking]
                logprobs = PendingLogprobs(raw, self._rows(drawn, asking), counts)
        done = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def wait() -> Results:
            if done is not None:
                done.synchronize()
            sequences = [chunk.sequence for chunk in drawing]
            return Results(
                dict(zip(sequences, [] if tokens is None else tokens.tolist(), strict=True)),
                dict(
                    zip(
                        (sequences[r] for r in asking),
                        logprobs.read() if logprobs else (),
                        strict=True,
                    )
                ),
                {
                    s: [entry for part in parts for entry in part.read()]
                    for s, parts in prompts.items()
                },
            )

        return wait

    def _run(self, plan: list[Chunk]) -> torch.Tensor:
        sizes = [chunk.end - chunk.start for chunk in plan]
        shape = Shape(sum(sizes), sizes.count(1), has_spans=sizes[-1] > 1)
        if self._graphs and (padded := self._graphs.holding(shape)):
            self._staging.fill(plan, padded)
            return self._graphs.replay(padded)
        self._staging.fill(plan, shape)
        return self._forward(shape)

    def _forward(self, shape: Shape) -> torch.Tensor:
        tokens, batch = self._staging.view(shape)
        return self._model.forward(
            self._sampler.token_ids.index_select(0, tokens), batch, self._cache
        )

    def _score(self, chunk: Chunk, hidden: torch.Tensor) -> list[PendingLogprobs]:
        """How likely the model found each prompt token that follows one of the chunk's."""
        request = chunk.sequence.request
        following = chunk.sequence.tokens[chunk.start + 1 : min(chunk.end + 1, len(request.prompt))]
        parts = []
        for first in range(0, len(following), self._logit_rows):
            tokens = upload(following[first : first + self._logit_rows], self._device)
            logits = self._model.logits(hidden[first : first + len(tokens)])
            parts.append(PendingLogprobs(logits, tokens, [request.logprobs or 0] * len(tokens)))
        return parts

    def _rows(self, tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """`rows` is ascending."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return tensor[rows[0] : rows[-1] + 1]
        return tensor.index_select(0, upload(array("i", rows), self._device))
