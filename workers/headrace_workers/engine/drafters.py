"""Putting drafts on the device, beside each slot's latest token, for the forward pass to check."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import torch

from headrace_workers.cache.layout import CacheLayout
from headrace_workers.engine.arrangement import Arrangement, StepShape
from headrace_workers.engine.graphs import Graphs, padded_shape
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import DECODE_ROWS, Admission, Chunk
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.speculation import MAX_DRAFTING_ROWS
from headrace_workers.engine.staging import Staging
from headrace_workers.engine.transfer import upload
from headrace_workers.model.interface import DraftHead, LayerCache, StepInputs


class Drafter(Protocol):
    def draft(self, chunks: Sequence[Chunk]) -> None:
        """Takes all a step's chunks that have drafts, and makes those that are its to make."""


class GuessDrafter:
    """Lines the host's guesses up with where each sequence has really got to."""

    def __init__(self, sampler: Sampler, limits: Limits) -> None:
        self._sampler, self._most = sampler, limits.max_drafts
        self._places = torch.arange(self._most, device=sampler.runs.device)

    def draft(self, chunks: Sequence[Chunk]) -> None:
        slots, lags, guesses = array("i"), array("i"), array("i")
        for chunk in chunks:
            if chunk.guess:
                slots.append(chunk.slot)
                lags.append(self._sampler.lag_index(chunk))
                guesses += chunk.guess + array("i", [0]) * (2 * self._most - len(chunk.guess))
        if not slots:
            return
        runs, sizes = self._sampler.runs, [len(slots), len(lags), len(guesses)]
        rows, lagging, windows = upload(slots + lags + guesses, runs.device).split(sizes)
        places = self._places + self._sampler.accepted.index_select(0, lagging)[:, None]
        runs[rows, 1:] = windows.view(len(slots), -1).gather(1, places)


class HeadDrafter:
    """Runs the checkpoint's draft head, once for each draft.

    The head reads a token beside the model's hidden state at the position before. So each slot
    keeps the state of its last row that counted.
    """

    def __init__(
        self,
        head: DraftHead,
        cache: LayerCache,
        sampler: Sampler,
        limits: Limits,
        layout: CacheLayout,
        graphs: Graphs | None,
    ) -> None:
        self._head, self._cache, self._sampler, self._graphs = head, cache, sampler, graphs
        self._slots, pool = limits.max_sequences, cache.pool
        # A sequence that drafts has at least two rows.
        most = min(self._slots, min(limits.decode_rows, MAX_DRAFTING_ROWS) // 2)
        sizes = DECODE_ROWS[: sum(size < most for size in DECODE_ROWS) + 1]
        self.shapes = [StepShape(size, size, has_prefill=False) for size in sizes]
        rows = max(most, sizes[-1])
        self._staging = Staging(limits, layout, rows, pool.device)
        self._kept = pool.new_zeros(self._slots + 1, head.width, dtype=head.dtype)
        self._carried = self._kept.new_zeros(rows, head.width)  # from one pass to the next
        self._passes_left = torch.zeros(rows, dtype=torch.int32, device=pool.device)

    def admit(self, admission: Admission) -> None:
        """After a prefix hit there is no state to start from, which only costs a poor draft."""
        self._kept[admission.slot].zero_()

    def read(self, hidden: torch.Tensor, inputs: StepInputs, first_rows: torch.Tensor) -> None:
        """Adds a step's rows to the head's cache. `first_rows` is as in `StepView`."""
        is_first = (first_rows < self._slots)[:, None]
        before = torch.where(is_first, self._kept.index_select(0, first_rows), hidden.roll(1, 0))
        self._head.store(before, inputs, self._cache)

    def keep(self, hidden: torch.Tensor, chunks: Sequence[Chunk], ends: Sequence[int]) -> None:
        """Once the step has drawn."""
        slots = array("i", [chunk.slot for chunk in chunks])
        firsts = [end - 1 - chunk.drafts for chunk, end in zip(chunks, ends, strict=True)]
        lags = [chunk.slot if chunk.drafts else self._sampler.no_lag for chunk in chunks]
        targets, rows, lagging = upload(slots + array("i", firsts + lags), hidden.device).chunk(3)
        rows = rows + self._sampler.accepted.index_select(0, lagging)
        self._kept[targets] = hidden.index_select(0, rows)

    def draft(self, chunks: Sequence[Chunk]) -> None:
        chunks = [chunk for chunk in chunks if chunk.guess is None]
        if not chunks:
            return
        step, count = Arrangement(chunks, [(chunk, 0) for chunk in chunks]), len(chunks)
        shape = StepShape(count, count, has_prefill=False)
        padded = padded_shape(shape, self._graphs.captured) if self._graphs else None
        self._staging.fill(step, padded or shape, self._sampler)
        words = array("i", [chunk.slot for chunk in chunks] + [chunk.drafts for chunk in chunks])
        slots, passes = upload(words, self._kept.device).chunk(2)
        torch.index_select(self._kept, 0, slots, out=self._carried[:count])
        self._passes_left.zero_()[:count] = passes
        for draws in self._sampler.draft_draws(chunks):
            hidden = self._graphs.replay(padded) if self._graphs and padded else self._pass(shape)
            self._sampler.draft(self._head.logits(hidden[:count]), draws)

    def rehearse(self) -> None:
        """Runs each shape on padding."""
        for shape in self.shapes:
            self._staging.fill(Arrangement(), shape, self._sampler)
            self._head.logits(self._pass(shape))

    def capture(self) -> None:
        if not self._graphs:
            return
        for shape in reversed(self.shapes):
            self._staging.fill(Arrangement(), shape, self._sampler)
            self._graphs.capture(shape, self._pass)

    def _pass(self, shape: StepShape) -> torch.Tensor:
        """A sequence that wants no more drafts stays where it is, within the blocks that it has."""
        view, carried = self._staging.view(shape), self._carried[: shape.rows]
        inputs = view.inputs(self._sampler.token_ids)
        carried.copy_(self._head.forward(carried, inputs, self._cache))
        moves = self._passes_left[: shape.rows].sub_(1).clamp(0, 1)
        view.tokens.add_(moves)
        view.advance(moves)
        return carried
