"""Deciding what each step computes. Sequences in, a plan out; no tensors."""

import time
from array import array
from collections import deque
from dataclasses import dataclass, field

from headrace_workers.engine.blocks import BLOCK_TOKENS, BlockPool
from headrace_workers.engine.interface import Limits, Load
from headrace_workers.engine.sequence import Sequence

# A live request waits for the step in progress, so steps with idle work in them are kept short:
# very short while live traffic is about, and else just long enough to be efficient.
_WARY_S = 10.0
_WARY_STEP_TOKENS = 32
_IDLE_STEP_TOKENS = 512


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


@dataclass
class _Lane:
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)

    @property
    def backlog_tokens(self) -> int:
        return sum(
            max(0, len(s.request.prompt) - s.computed) for s in (*self.running, *self.waiting)
        )


class Scheduler:
    """First come, first served, and live work before idle. When blocks or slots run out, idle
    sequences give way, and then the live one that started last."""

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self._limits, self._pool = limits, pool
        self._live, self._idle = _Lane(), _Lane()
        self._slots = list(reversed(range(limits.max_sequences)))
        self._preemptions = 0
        self._wary_until_s = 0.0

    @property
    def expects_live_work(self) -> bool:
        """There is none now, but there was lately."""
        return (
            not (self._live.running or self._live.waiting) and time.monotonic() < self._wary_until_s
        )

    def add(self, sequence: Sequence) -> None:
        self._lane_of(sequence).waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop(sequence)
        else:
            self._lane_of(sequence).waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        plan: list[Chunk] = []
        budget, now_s = self._limits.step_tokens, time.monotonic()
        spent = self._spend(self._live, budget, plan)
        if self._live.running:
            self._wary_until_s = now_s + _WARY_S
        if not self._live.waiting:
            short = _WARY_STEP_TOKENS if now_s < self._wary_until_s else _IDLE_STEP_TOKENS
            self._spend(self._idle, min(budget, short) - spent, plan)
        return plan

    def load(self) -> Load:
        live, idle = self._live, self._idle
        return Load(
            running=len(live.running) + len(idle.running),
            waiting=len(live.waiting) + len(idle.waiting),
            backlog_tokens=live.backlog_tokens,
            free_blocks=self._pool.free,
            total_blocks=self._pool.total,
            preemptions=self._preemptions,
            idle_backlog_tokens=idle.backlog_tokens,
            idle_blocks=sum(len(sequence.blocks) for sequence in idle.running),
        )

    def _lane_of(self, sequence: Sequence) -> _Lane:
        return self._idle if sequence.request.idle else self._live

    def _spend(self, lane: _Lane, budget: int, plan: list[Chunk]) -> int:
        spent, waiting = 0, len(lane.waiting)
        # Preemption shortens the list from its end, so it never touches what is already planned.
        for sequence in lane.running:
            if spent >= budget:
                break
            finishing = sequence.in_flight and sequence.budget_left == 0
            if sequence.computed < sequence.wanted and not finishing and self._grow(sequence):
                plan.append(chunk := self._advance(sequence, budget - spent, admitted=False))
                spent += chunk.end - chunk.start
        if len(lane.waiting) > waiting:  # it has just preempted, so there is no room
            return spent
        while spent < budget and lane.waiting:
            if self._admit(lane):
                plan.append(chunk := self._advance(lane.running[-1], budget - spent, admitted=True))
                spent += chunk.end - chunk.start
            elif lane is self._live and self._idle.running:
                self._preempt(self._idle.running[-1])
            else:
                break
        return spent

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for all that a running sequence wants. False if it had to give way itself."""
        while (missing := _blocks_for(sequence.wanted) - len(sequence.blocks)) > 0:
            if blocks := self._pool.acquire((), missing):
                sequence.blocks.extend(blocks)
                break
            self._preempt(victim := (self._idle.running or self._live.running)[-1])
            if victim is sequence:
                return False
        return True

    def _admit(self, lane: _Lane) -> bool:
        if not self._slots:
            return False
        sequence = lane.waiting[0]
        # The last token is always computed, for its logits. Scoring needs the logits of all.
        scored = sequence.prompt_logprobs is not None
        hits = self._pool.find(
            sequence.block_names(0, 0 if scored else (sequence.wanted - 1) // BLOCK_TOKENS)
        )
        blocks = self._pool.acquire(hits, _blocks_for(sequence.wanted) - len(hits))
        if blocks is None:
            return False
        sequence.blocks, sequence.named_blocks = array("i", blocks), len(hits)
        sequence.computed, sequence.slot = len(hits) * BLOCK_TOKENS, self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
        lane.running.append(lane.waiting.popleft())
        return True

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

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._lane_of(sequence).waiting.appendleft(sequence)
        self._preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self._lane_of(sequence).running.remove(sequence)
        self._pool.release(sequence.blocks)
        self._slots.append(sequence.slot)
        sequence.blocks = array("i")
        sequence.computed = sequence.in_flight = 0
        sequence.epoch += 1
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs = []


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
