"""Deciding how many tokens each sequence drafts in a step, from measurements alone. No tensors.

Drafts change no text, since a draw keeps only those that it would have made itself. So the only
question is which choice makes the most tokens a second.
"""

from array import array
from collections.abc import Sequence as Each
from operator import le
from typing import NamedTuple

from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import DECODE_ROWS, Chunk
from headrace_workers.engine.sequence import Acceptance, Sequence

MAX_DRAFTING_ROWS = 256
_MAX_HEAD_DRAFTS = 7
_LEAST_CHANCE = 0.1  # a draft that is less likely does not repay even a row that seems free
_LEAST_GAIN = 1.02  # times are no more exact than this
_SEARCHED_TOKENS = 32_768  # in one step, which keeps lookup's cost to the host near 0.1 ms
_LEAST_SEARCH = 2048  # what even a short search costs, in tokens
_STEPS_REMEMBERED = 2048
_USUAL_ACCEPTANCE = 0.7  # of a draft head, until it has been measured


class Proposal(NamedTuple):
    decode: int  # its place among those given
    drafts: int
    guess: "array[int] | None"  # as in `Chunk`


class _Offer(NamedTuple):
    decode: int
    chances: list[float]  # for each draft, that it is accepted
    by_head: bool


class _Work(NamedTuple):
    """A step's size, coarsely enough that few kinds of step need timing."""

    rows: int  # as padded
    drafts: int  # their number's bit length, since even a row that would be padding has a cost
    passes: int  # of the draft head

    @classmethod
    def of(cls, decodes: int, drafts: int = 0, passes: int = 0) -> "_Work":
        return cls(_padded(decodes + drafts), drafts.bit_length(), passes)


class _StepTimes:
    """How long decode steps take under one load. Work that has not been timed is hoped to cost no
    more than any less work, so that it gets tried once if it could pay."""

    def __init__(self) -> None:
        self.seconds: dict[_Work, float] = {}

    def note(self, work: _Work, seconds: float) -> None:
        """Only a delay can spoil a measurement, so a longer time is believed slowly."""
        known = self.seconds.get(work, seconds)
        self.seconds[work] = min(seconds, 0.9 * known + 0.1 * seconds)

    def expect(self, work: _Work) -> float:
        return self.seconds.get(work) or max(
            seconds for less, seconds in self.seconds.items() if all(map(le, less, work))
        )


class Speculator:
    def __init__(self, limits: Limits) -> None:
        self.drafted_tokens = self.accepted_tokens = 0
        self._limits = limits
        self._times: dict[tuple[int, int], _StepTimes] = {}
        self._steps = self._next_to_search = 0
        self._head = Acceptance(memory=0.999)

    def propose(
        self, sequences: Each[Sequence], chunks: Each[Chunk], budget: int
    ) -> list[Proposal]:
        """For a step of decodes that are planned already, and that may grow to `budget` rows."""
        budget = min(budget, self._limits.decode_rows, MAX_DRAFTING_ROWS)
        if len(chunks) >= budget:
            return []
        self._search(sequences)
        offers = [
            offer
            for decode, sequence in enumerate(sequences)
            if (sequence.lookup.text or self._limits.has_draft_head)
            and (offer := self._offer(decode, sequence, chunks[decode])).chances
        ]
        depth = self._best_depth(offers, chunks, budget) if offers else 0
        if not depth:
            return []
        proposals = []
        for decode, chances, by_head in offers:
            sequence, drafts = sequences[decode], min(depth, len(chances))
            unseen = sequence.in_flight - 1  # this step's own draw is among those in flight
            count = unseen + sequence.drafts_in_flight + drafts
            guess = None if by_head else sequence.lookup.guess(count)[unseen:]
            proposals.append(Proposal(decode, drafts, guess))
        return proposals

    def note_step(self, chunks: Each[Chunk], seconds: float) -> None:
        if not all(chunk.is_decode for chunk in chunks):
            return
        self._steps += 1
        if self._steps % _STEPS_REMEMBERED == 0:  # so that what seemed slow once gets another try
            self._times.clear()
            self._head.fade()
        drafts = sum([chunk.drafts for chunk in chunks])
        passes = max([chunk.drafts for chunk in chunks if chunk.guess is None], default=0)
        self._times_of(chunks).note(_Work.of(len(chunks), drafts, passes), seconds)

    def note_drafts(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        self.drafted_tokens += chunk.drafts
        self.accepted_tokens += accepted
        if chunk.guess is None:
            for acceptance in (sequence.head_acceptance, self._head):
                acceptance.note(accepted, missed=accepted < chunk.drafts)

    def _search(self, sequences: Each[Sequence]) -> None:
        """Sequences that follow no text take turns to look for one."""
        budget = _SEARCHED_TOKENS
        for _ in sequences:
            self._next_to_search = (self._next_to_search + 1) % len(sequences)
            sequence = sequences[self._next_to_search]
            sequence.lookup.follow()
            if sequence.lookup.is_lost:
                sequence.lookup.search()
                budget -= max(len(sequence.tokens), _LEAST_SEARCH)
            if budget <= 0:
                return

    def _offer(self, decode: int, sequence: Sequence, chunk: Chunk) -> _Offer:
        """The likelier of the two drafters' drafts."""
        limits, lookup, slack = self._limits, sequence.lookup, sequence.drafts_in_flight
        room = min(
            limits.max_drafts,
            sequence.max_length - sequence.wanted - slack,
            limits.step_tokens - 1 - slack,  # a window's blocks reach no further
        )
        constraint = sequence.request.constraint
        is_ready = chunk.draws and not chunk.scored
        if room <= 0 or not is_ready or (constraint and not constraint.takes_drafts):
            return _Offer(decode, [], False)
        lookup.follow()
        chance, by_head = lookup.chance if lookup.text else 0.0, False
        # The host has not seen the last step's tokens, and a guess must be right about them too.
        first = chance**sequence.in_flight
        if limits.has_draft_head and chunk.start:  # it needs the state at the position before
            usual = self._head.chance(_USUAL_ACCEPTANCE, weight=2)
            own = sequence.head_acceptance.chance(usual, weight=12)
            if own > first:
                first, chance, by_head, room = own, own, True, min(room, _MAX_HEAD_DRAFTS)
        chances: list[float] = []
        while first >= _LEAST_CHANCE and len(chances) < room:
            chances.append(first)
            first *= chance
        return _Offer(decode, chances, by_head)

    def _best_depth(self, offers: list[_Offer], chunks: Each[Chunk], budget: int) -> int:
        """The most drafts that any sequence should make."""
        times, decodes, drafts, passes = self._times_of(chunks), len(chunks), 0, 0
        plain_s = times.seconds.get(_Work.of(decodes))
        if not plain_s:
            return 0
        tokens = float(decodes)
        best, best_rate = 0, _LEAST_GAIN * tokens / plain_s
        for depth in range(1, self._limits.max_drafts + 1):
            offers = [offer for offer in offers if len(offer.chances) >= depth]
            drafts += len(offers)
            if not offers or decodes + drafts > budget:
                break
            tokens += sum([offer.chances[depth - 1] for offer in offers])
            passes += any(offer.by_head for offer in offers)
            rate = tokens / times.expect(_Work.of(decodes, drafts, passes))
            if rate > best_rate:
                best, best_rate = depth, rate
        return best

    def _times_of(self, chunks: Each[Chunk]) -> _StepTimes:
        """Loads are alike if their sequences are about as many, and about as long."""
        mean_context = sum([chunk.start for chunk in chunks]) // len(chunks)
        load = _padded(len(chunks)), (mean_context // 1024).bit_length()
        return self._times.setdefault(load, _StepTimes())


def _padded(rows: int) -> int:
    return next((size for size in DECODE_ROWS if size >= rows), DECODE_ROWS[-1])
