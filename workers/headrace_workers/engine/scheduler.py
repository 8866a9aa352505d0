"""Deciding what each step computes. Requests in, plans out; no tensors."""

import time
from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from headrace_workers.cache.manager import Allocation, CacheManager
from headrace_workers.engine.interface import Limits, Load, Output, Request
from headrace_workers.engine.plan import Admission, Chunk, Masks, Plan, Results
from headrace_workers.engine.sequence import Sequence

# A live request waits for the step in progress, so steps with idle work in them are kept short:
# very short while live traffic is about, and else just long enough to be efficient.
_WARY_S = 10.0
_WARY_STEP_TOKENS = 32
_IDLE_STEP_TOKENS = 512


class _Planned(Struct, gc=False):
    sequence: Sequence
    allocation: Allocation
    chunk: Chunk
    catches_up: bool

    @property
    def void(self) -> bool:
        """The sequence has stopped since. If it was only preempted, a draw still counts."""
        stopped = self.sequence.allocation is not self.allocation
        return stopped and not (self.chunk.draws and self.sequence.in_flight)


@dataclass
class _Draft:
    """A plan in the making."""

    planned: list[_Planned] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    tokens: int = 0


@dataclass
class _Lane:
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)

    @property
    def backlog_tokens(self) -> int:
        return sum(
            max(0, len(s.request.prompt) - s.computed) for s in (*self.running, *self.waiting)
        )

    @property
    def allocations(self) -> list[Allocation]:
        return [sequence.allocation for sequence in self.running if sequence.allocation]


class Scheduler:
    """First come, first served, and live work before idle. When blocks or slots run out, idle
    sequences give way, and then the live one that started last.

    The results of each plan must be given to `settle`, in order. One more plan may be made first.
    """

    def __init__(self, limits: Limits, cache: CacheManager) -> None:
        self._limits, self._cache = limits, cache
        self._sequences: dict[str, Sequence] = {}
        self._live, self._idle = _Lane(), _Lane()
        self._slots = list(reversed(range(limits.max_sequences)))
        self._unsettled: deque[list[_Planned]] = deque()
        self._preemptions = 0
        self._wary_until_s = 0.0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._sequences

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._unsettled)

    @property
    def expects_live_work(self) -> bool:
        """There is none now, but there was lately."""
        has_live_work = self._live.running or self._live.waiting
        return not has_live_work and time.monotonic() < self._wary_until_s

    def add(self, request: Request) -> None:
        sequence = self._sequences[request.id] = Sequence(request)
        self._lane_of(sequence).waiting.append(sequence)

    def remove(self, request_id: str) -> None:
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        sequence.wanted = len(sequence.tokens)  # a draw in flight no longer counts
        if sequence.allocation:
            self._stop(sequence)
        else:
            self._lane_of(sequence).waiting.remove(sequence)

    def schedule(self) -> Plan | None:
        draft, now_s = _Draft(), time.monotonic()
        self._spend(self._live, self._limits.step_tokens, draft)
        if self._live.running:
            self._wary_until_s = now_s + _WARY_S
        if not self._live.waiting:
            short = _WARY_STEP_TOKENS if now_s < self._wary_until_s else _IDLE_STEP_TOKENS
            self._spend(self._idle, min(self._limits.step_tokens, short), draft)
        if not draft.planned:
            return None
        self._unsettled.append(draft.planned)
        chunks = tuple(planned.chunk for planned in draft.planned)
        return Plan(chunks, tuple(draft.admissions), self._cache.take_copies())

    @property
    def needs_masks(self) -> bool:
        """Whether the last plan draws under a grammar."""
        return any(planned.sequence.request.constraint for planned in self._unsettled[-1])

    def masks(self) -> Masks:
        """For the last plan. A mask depends on the token before, so the rest must be settled."""
        constraints = {
            planned.chunk.slot: planned.sequence.request.constraint
            for planned in self._unsettled[-1]
            if planned.sequence.request.constraint and planned.chunk.draws and not planned.void
        }
        if not constraints:
            return Masks()
        each = list(constraints.values())
        return Masks(tuple(constraints), each[0].masks(each))

    def settle(self, results: Results) -> list[Output]:
        """Take the results of the oldest plan that has had none."""
        outputs = []
        for planned in self._unsettled.popleft():
            sequence = planned.sequence
            if planned.void:
                continue
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += results.scores.get(sequence.slot, ())
            if planned.catches_up:
                output = sequence.accept(results)
                outputs.append(output)
                if output.finish:
                    self.remove(output.id)
        return outputs

    def load(self) -> Load:
        live, idle = self._live, self._idle
        return Load(
            running=len(live.running) + len(idle.running),
            waiting=len(live.waiting) + len(idle.waiting),
            backlog_tokens=live.backlog_tokens,
            free_blocks=self._cache.free_blocks,
            total_blocks=self._cache.total_blocks,
            preemptions=self._preemptions,
            idle_backlog_tokens=idle.backlog_tokens,
            idle_blocks=sum(allocation.blocks for allocation in idle.allocations),
            block_tokens=self._cache.layout.block_tokens,
            state_blocks=self._cache.layout.state_blocks,
        )

    def _lane_of(self, sequence: Sequence) -> _Lane:
        return self._idle if sequence.request.idle else self._live

    def _spend(self, lane: _Lane, budget: int, draft: _Draft) -> None:
        """Add a lane's work to the draft, until that has `budget` tokens."""
        waiting_before = len(lane.waiting)
        # Preemption shortens the list from its end, so it never touches what is already planned.
        for sequence in lane.running:
            if draft.tokens >= budget:
                return
            drew_its_last = sequence.wanted == sequence.max_length and sequence.in_flight
            if sequence.computed < sequence.wanted and not drew_its_last and self._grow(sequence):
                self._advance(sequence, budget, draft)
        if len(lane.waiting) > waiting_before:  # it has just preempted, so there is no room
            return
        while draft.tokens < budget and lane.waiting and self._admit(lane):
            sequence = lane.running[-1]
            request = sequence.request
            draft.admissions.append(
                Admission(sequence.slot, request.sampling, sequence.tokens[:], len(request.prompt))
            )
            self._advance(sequence, budget, draft)

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for a running sequence's next chunk. False if it had to give way itself."""
        while sequence.allocation:
            if self._cache.grow(sequence.allocation, sequence.computed, sequence.wanted):
                return True
            self._preempt((self._idle.running or self._live.running)[-1])
        return False

    def _admit(self, lane: _Lane) -> bool:
        """Start the lane's first waiting sequence, unless it has to wait longer."""
        sequence, cache = lane.waiting[0], self._cache
        if sequence.in_flight:  # it was preempted, and its state has gone past the known tokens
            return False
        # The last token is always computed, for its logits. Scoring needs the logits of all.
        limit = sequence.wanted - 1 if sequence.prompt_logprobs is None else 0
        while True:
            # Searching the cache for a long prompt at every step would slow the others.
            if self._slots and cache.free_blocks > sequence.refused_with_free:
                hit = cache.find(sequence.prefixes, limit)
                others = lane.allocations if self._limits.recurrent else []
                if any(
                    cache.snapshot_is_due(sequence.prefixes, hit, limit, other) for other in others
                ):
                    return False
                sequence.allocation = cache.admit(
                    sequence.prefixes, hit, sequence.wanted, sequence.reusable_tokens
                )
                if sequence.allocation:
                    break
                sequence.refused_with_free = cache.free_blocks
            if lane is self._idle or not self._idle.running:
                return False
            self._preempt(self._idle.running[-1])

        sequence.refused_with_free = -1
        sequence.computed, sequence.slot = hit.tokens, self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(hit.tokens, len(sequence.request.prompt))
        lane.running.append(lane.waiting.popleft())
        return True

    def _advance(self, sequence: Sequence, budget: int, draft: _Draft) -> None:
        allocation, request, start = sequence.allocation, sequence.request, sequence.computed
        assert allocation
        end = min(sequence.wanted, start + budget - draft.tokens)
        if allocation.snapshot_points:
            end = min(end, allocation.snapshot_points[0])
        catches_up = end == sequence.wanted
        draws = 1 if catches_up and end < sequence.max_length else 0
        scored = None
        if sequence.prompt_logprobs is not None:
            scored = sequence.tokens[start + 1 : min(end + 1, len(request.prompt))]
        tokens = sequence.tokens[start:end]
        chunk = Chunk(
            sequence.slot, start, end, tokens, allocation.tables, draws, request.logprobs, scored
        )
        draft.planned.append(_Planned(sequence, allocation, chunk, catches_up))
        draft.tokens += end - start
        sequence.computed = end
        sequence.wanted += draws
        self._cache.publish(allocation, end)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._lane_of(sequence).waiting.appendleft(sequence)
        self._preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.allocation
        self._lane_of(sequence).running.remove(sequence)
        self._cache.release(sequence.allocation, sequence.computed)
        self._slots.append(sequence.slot)
        sequence.allocation = None
        sequence.computed = 0
        if sequence.prompt_logprobs and not sequence.in_flight:  # it will be scored from the start
            sequence.prompt_logprobs = []
