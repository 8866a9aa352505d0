"""Deciding what each step computes. Sequences in, a plan out; no tensors."""

from array import array
from collections import deque
from dataclasses import dataclass

from headrace_workers.engine.blocks import BLOCK_TOKENS, BlockPool
from headrace_workers.engine.interface import Limits, Load
from headrace_workers.engine.sequence import Sequence


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be computed in one step."""

    sequence: Sequence
    epoch: int
    start: int
    end: int
    completes: bool  # it closes the gap
    draws: bool  # and a token is drawn after it
    admitted: bool  # the sequence is new to its slot

    @property
    def void(self) -> bool:
        return self.epoch != self.sequence.epoch


class Scheduler:
    """First come, first served. When blocks run out, the latest to start gives way."""

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self._limits, self._pool = limits, pool
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._slots = list(reversed(range(limits.max_sequences)))
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop(sequence)
        else:
            self._waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        plan, budget, preemptions = [], self._limits.step_tokens, self._preemptions
        # Preemption shortens the list from its end, so it never touches what is already planned.
        for sequence in self._running:
            finishing = sequence.budget_left == 0 and sequence.in_flight
            if (
                budget
                and sequence.computed < sequence.wanted
                and not finishing
                and self._grow(sequence)
            ):
                plan.append(self._advance(sequence, budget, admitted=False))
                budget -= plan[-1].end - plan[-1].start
        while budget and preemptions == self._preemptions and (newcomer := self._admit()):
            plan.append(self._advance(newcomer, budget, admitted=True))
            budget -= plan[-1].end - plan[-1].start
        return plan

    def load(self) -> Load:
        sequences = (*self._running, *self._waiting)
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            backlog_tokens=sum(max(0, len(s.request.prompt) - s.computed) for s in sequences),
            free_blocks=self._pool.free,
            total_blocks=self._pool.total,
            preemptions=self._preemptions,
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for all that a running sequence wants. False if it had to give way itself."""
        while (missing := _blocks_for(sequence.wanted) - len(sequence.blocks)) > 0:
            if blocks := self._pool.acquire((), missing):
                sequence.blocks.extend(blocks)
                break
            victim = self._running[-1]
            self._stop(victim)
            self._waiting.appendleft(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self) -> Sequence | None:
        if not self._waiting or not self._slots:
            return None
        sequence = self._waiting[0]
        # The last token is always computed, for its logits. Scoring needs the logits of all.
        reusable = (
            0 if sequence.prompt_logprobs is not None else (sequence.wanted - 1) // BLOCK_TOKENS
        )
        hits = self._pool.find(sequence.block_names(0, reusable))
        blocks = self._pool.acquire(hits, _blocks_for(sequence.wanted) - len(hits))
        if blocks is None:
            return None
        sequence.blocks, sequence.named_blocks = array("i", blocks), len(hits)
        sequence.computed, sequence.slot = len(hits) * BLOCK_TOKENS, self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        self._running.append(self._waiting.popleft())
        return sequence

    def _advance(self, sequence: Sequence, budget: int, admitted: bool) -> Chunk:
        start, end = sequence.computed, min(sequence.wanted, sequence.computed + budget)
        completes = end == sequence.wanted
        draws = completes and sequence.budget_left > 0
        sequence.computed = end
        sequence.in_flight += draws

        # Blocks are named before they are computed. That is safe even within this step, as each
        # layer stores all keys and values before any row attends.
        first, full = sequence.named_blocks, min(end, len(sequence.tokens)) // BLOCK_TOKENS
        if full > first:
            for index, name in enumerate(sequence.block_names(first, full), first):
                self._pool.name(sequence.blocks[index], name)
            sequence.named_blocks = full
        return Chunk(sequence, sequence.epoch, start, end, completes, draws, admitted)

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.release(sequence.blocks)
        self._slots.append(sequence.slot)
        sequence.blocks = array("i")
        sequence.computed = sequence.in_flight = 0
        sequence.epoch += 1
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs = []


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
