"""A forward pass that is under way, and the tokens and log-probabilities that come of it."""

from array import array

import torch

from headrace_workers.engine.core import Results
from headrace_workers.engine.logprobs import PendingLogprobs
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.transfer import download, upload
from headrace_workers.model.interface import Model


class DeviceStep:
    """`ends` says where each chunk's rows end in `hidden`. `logit_rows` are scored at once."""

    def __init__(
        self,
        ends: list[tuple[Chunk, int]],
        hidden: torch.Tensor,
        model: Model,
        sampler: Sampler,
        logit_rows: int,
    ) -> None:
        self._model, self._sampler, self._logit_rows = model, sampler, logit_rows
        self._prompts = {
            chunk.sequence: self._score(chunk, hidden[end - (chunk.end - chunk.start) : end])
            for chunk, end in ends
            if chunk.sequence.prompt_logprobs is not None
        }
        self._drawing = [chunk for chunk, _ in ends if chunk.draws]
        self._asking = [
            row for row, c in enumerate(self._drawing) if c.sequence.request.logprobs is not None
        ]
        last_rows = [end - 1 for chunk, end in ends if chunk.draws]
        self._logits = model.logits(_rows(hidden, last_rows)) if last_rows else None
        self._tokens = torch.empty(0)
        self._logprobs: PendingLogprobs | None = None
        self._done = torch.cuda.Event() if hidden.is_cuda else None

    @torch.inference_mode()
    def draw(self) -> None:
        logits, self._logits, asking = self._logits, None, self._asking
        if logits is not None:
            raw = _rows(logits, asking).clone() if asking else None  # the sampler changes them
            drawn = self._sampler.draw(logits, self._drawing)
            self._tokens = download(drawn)
            if raw is not None:
                counts = [self._drawing[row].sequence.request.logprobs or 0 for row in asking]
                self._logprobs = PendingLogprobs(raw, _rows(drawn, asking), counts)
        if self._done:
            self._done.record()

    def wait(self) -> Results:
        if self._done:
            self._done.synchronize()
        sequences = [chunk.sequence for chunk in self._drawing]
        logprobs = self._logprobs.read() if self._logprobs else []
        return Results(
            dict(zip(sequences, self._tokens.tolist(), strict=True)),
            dict(zip((sequences[row] for row in self._asking), logprobs, strict=True)),
            {s: [x for part in parts for x in part.read()] for s, parts in self._prompts.items()},
        )

    def _score(self, chunk: Chunk, hidden: torch.Tensor) -> list[PendingLogprobs]:
        """How likely the model found each prompt token that follows one of the chunk's."""
        request = chunk.sequence.request
        following = chunk.sequence.tokens[chunk.start + 1 : min(chunk.end + 1, len(request.prompt))]
        parts = []
        for first in range(0, len(following), self._logit_rows):
            tokens = upload(following[first : first + self._logit_rows], hidden.device)
            logits = self._model.logits(hidden[first : first + len(tokens)])
            parts.append(PendingLogprobs(logits, tokens, [request.logprobs or 0] * len(tokens)))
        return parts


def _rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """`rows` is ascending."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, upload(array("i", rows), tensor.device))
