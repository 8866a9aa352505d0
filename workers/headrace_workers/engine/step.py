"""A forward pass that is under way, and the tokens and log-probabilities that come of it."""

import time
from array import array
from collections.abc import Callable

import torch

from headrace_kernels.sampling.sample import REJECTED
from headrace_workers.engine.logprobs import PendingLogprobs
from headrace_workers.engine.plan import Chunk, Masks, Results
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.transfer import download, upload
from headrace_workers.model.interface import Model


class Mark:
    """A point in a device's work. On a CPU, that is now."""

    def __init__(self, device: torch.device) -> None:
        self._now_s = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1e3
        return self._now_s - earlier._now_s


class PendingDrafts:
    """A step's drafts on their way to the host, which needs them for a grammar's masks."""

    def __init__(self, chunks: list[Chunk], sampler: Sampler) -> None:
        self._chunks, self._runs = chunks, download(sampler.runs.clone())
        self._arrived = Mark(sampler.runs.device)

    def read(self) -> dict[int, list[int]]:
        self._arrived.wait()
        runs = self._runs.numpy()
        return {c.slot: runs[c.slot, 1 : 1 + c.drafts].tolist() for c in self._chunks}


class DeviceStep:
    """`ends` says where each chunk's rows end in `hidden`. `logit_rows` are scored at once."""

    def __init__(
        self,
        chunks: list[Chunk],
        ends: list[int],
        hidden: torch.Tensor,
        model: Model,
        sampler: Sampler,
        logit_rows: int,
        started: Mark,
        drafts: PendingDrafts | None,
        after_draw: Callable[[], None] | None,
    ) -> None:
        self._drafts, self._after_draw, self._started = drafts, after_draw, started
        self._model, self._sampler, self._logit_rows = model, sampler, logit_rows
        self._device, placed = hidden.device, list(zip(chunks, ends, strict=True))
        self._scores = {
            chunk.slot: self._score(chunk.scored, hidden[end - chunk.rows : end], chunk.logprobs)
            for chunk, end in placed
            if chunk.scored
        }
        self._chunks = [chunk for chunk in chunks if chunk.draws]
        self._owners = [chunk for chunk in self._chunks for _ in range(1 + chunk.drafts)]
        rows = [row for c, end in placed if c.draws for row in range(end - 1 - c.drafts, end)]
        self._logits = model.logits(_rows(hidden, rows)) if rows else None
        self._tokens = torch.empty(0, device="cpu")  # holds the draws once the step is done
        self._logprobs: PendingLogprobs | None = None  # of the chunks that ask for them

    def drafts(self) -> dict[int, list[int]]:
        return self._drafts.read() if self._drafts else {}

    @torch.inference_mode()
    def draw(self, masks: Masks) -> None:
        logits, self._logits, owners = self._logits, None, self._owners
        if logits is not None:
            asking = [row for row, chunk in enumerate(owners) if chunk.logprobs is not None]
            raw = _rows(logits, asking).clone() if asking else None  # the sampler changes them
            drawn = self._sampler.draw(logits, self._chunks, masks)
            self._tokens = download(drawn)
            if raw is not None:
                counts = [owners[row].logprobs or 0 for row in asking]
                self._logprobs = PendingLogprobs(raw, _rows(drawn, asking), counts)
        if self._after_draw:
            self._after_draw()
            self._after_draw = None  # which holds the hidden states
        self._done = Mark(self._device)

    def wait(self) -> Results:
        self._done.wait()
        results = Results({}, seconds=self._done.seconds_since(self._started))
        logprobs = iter(self._logprobs.read() if self._logprobs else ())
        for chunk, token in zip(self._owners, self._tokens.tolist(), strict=True):
            if token != REJECTED:
                results.tokens.setdefault(chunk.slot, []).append(token)
            if chunk.logprobs is not None:
                results.logprobs.setdefault(chunk.slot, []).append(next(logprobs))
        for slot, parts in self._scores.items():
            results.scores[slot] = [entry for part in parts for entry in part.read()]
        return results

    def _score(
        self, following: "array[int]", hidden: torch.Tensor, alternatives: int | None
    ) -> list[PendingLogprobs]:
        """How likely the model found each token of `following`, after its row of `hidden`."""
        parts = []
        for first in range(0, len(following), self._logit_rows):
            tokens = upload(following[first : first + self._logit_rows], hidden.device)
            logits = self._model.logits(hidden[first : first + len(tokens)])
            counts = [alternatives or 0] * len(tokens)
            parts.append(PendingLogprobs(logits, tokens, counts, ranked=True))
        return parts


def _rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """`rows` is ascending."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, upload(array("i", rows), tensor.device))
