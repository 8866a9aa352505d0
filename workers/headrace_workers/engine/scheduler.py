"""Deciding what each step computes. Requests in, plans out; no tensors."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from headrace_workers.cache.manager import Allocation, CacheManager, Hit
from headrace_workers.engine.interface import Limits, Load, Output, Request
from headrace_workers.engine.plan import Admission, Chunk, Masks, Plan, Results
from headrace_workers.engine.sequence import Sequence, rotary_offset
from headrace_workers.engine.speculation import Speculator
from headrace_workers.images.interface import PlacedImage

# A live request waits for the step in progress, so steps with idle work in them are kept short:
# very short while live traffic is about, and else just long enough to be efficient.
_WARY_S = 10.0
_WARY_STEP_TOKENS = 32
_IDLE_STEP_TOKENS = 512
_CHUNK_IMAGES = 8  # a pass of the tower takes milliseconds, however few tokens its image has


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
class _Outline:
    """A plan in the making."""

    planned: list[_Planned] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    tokens: int = 0


@dataclass
class _Lane:
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)
    tenants: Counter[str] = field(default_factory=Counter)  # how many sequences each has

    @property
    def backlog_tokens(self) -> dict[str, int]:
        backlogs: dict[str, int] = {}
        for sequence in (*self.running, *self.waiting):
            request = sequence.request
            tokens = len(request.prompt) - sequence.computed
            if tokens > 0:
                backlogs[request.tenant] = backlogs.get(request.tenant, 0) + tokens
        return backlogs

    @property
    def allocations(self) -> list[Allocation]:
        return [sequence.allocation for sequence in self.running if sequence.allocation]

    def prefill_shares(self, budget: int) -> dict[str, int]:
        """Each tenant's part of what the decodes leave. Empty if there is nobody to share with."""
        if len(self.tenants) < 2:
            return {}
        prefills = [s for s in self.running if s.wanted - s.computed > 1]
        decodes = len(self.running) - len(prefills)
        demands, weights = Counter[str](), {}
        for sequence in (*prefills, *self.waiting):
            request = sequence.request
            demands[request.tenant] += sequence.wanted - sequence.computed
            weights[request.tenant] = request.weight
        return _max_min_shares(max(0, budget - decodes), demands, weights)


def _max_min_shares(
    tokens: int, demands: dict[str, int], weights: dict[str, float]
) -> dict[str, int]:
    """Divide tokens by weight. What one tenant does not need goes to those that need more."""
    neediest_first = sorted(demands, key=lambda t: demands[t] / weights[t], reverse=True)
    weight_sums = list(accumulate(weights[tenant] for tenant in neediest_first))
    shares = {}
    for tenant in reversed(neediest_first):
        fraction = weights[tenant] / weight_sums.pop()
        shares[tenant] = min(demands[tenant], math.ceil(tokens * fraction))
        tokens -= shares[tenant]
    return shares


class Scheduler:
    """Live work goes before idle. Tenants share each step's prefill by weight, and each tenant's
    sequences are first come, first served. When blocks or slots run out, idle sequences give way,
    and then the live one that started last.

    The results of each plan must be given to `settle`, in order. One more plan may be made first.
    """

    def __init__(self, limits: Limits, cache: CacheManager) -> None:
        self._limits, self._cache = limits, cache
        self._sequences: dict[str, Sequence] = {}
        self._live, self._idle = _Lane(), _Lane()
        self._slots = list(reversed(range(limits.max_sequences)))
        self._unsettled: deque[list[_Planned]] = deque()
        self._speculator = Speculator(limits)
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
        sequence = self._sequences[request.id] = Sequence(request, self._limits)
        lane = self._lane_of(sequence)
        lane.waiting.append(sequence)
        lane.tenants[request.tenant] += 1

    def remove(self, request_id: str) -> None:
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        sequence.wanted = len(sequence.tokens)  # a draw in flight no longer counts
        lane, tenant = self._lane_of(sequence), sequence.request.tenant
        if sequence.allocation:
            self._stop(sequence)
        else:
            lane.waiting.remove(sequence)
        lane.tenants[tenant] -= 1
        if not lane.tenants[tenant]:
            del lane.tenants[tenant]

    def schedule(self) -> Plan | None:
        outline, now_s = _Outline(), time.monotonic()
        self._spend(self._live, self._limits.step_tokens, outline)
        if self._live.running:
            self._wary_until_s = now_s + _WARY_S
        budget, live_chunks = self._limits.step_tokens, len(outline.planned)
        short = min(budget, _WARY_STEP_TOKENS if now_s < self._wary_until_s else _IDLE_STEP_TOKENS)
        if not self._live.waiting:
            self._spend(self._idle, short, outline)
        if not outline.planned:
            return None
        # Beside a prefill, a draft's row costs about as much as it saves.
        if self._limits.max_drafts and outline.tokens == len(outline.planned):
            self._add_drafts(outline, short if len(outline.planned) > live_chunks else budget)
        self._unsettled.append(outline.planned)
        chunks = tuple(planned.chunk for planned in outline.planned)
        return Plan(chunks, tuple(outline.admissions), self._cache.take_copies())

    @property
    def needs_masks(self) -> bool:
        """Whether the last plan may draw under a constraint."""
        return any(
            planned.sequence.request.constraint.binds
            for planned in self._unsettled[-1]
            if planned.sequence.request.constraint
        )

    def masks(self, read_drafts: Callable[[], dict[int, list[int]]]) -> Masks:
        """For the last plan. A mask depends on the token before, so the rest must be settled."""
        constraints = {
            planned.chunk.slot: planned.sequence.request.constraint
            for planned in self._unsettled[-1]
            if planned.sequence.request.constraint and planned.chunk.draws and not planned.void
        }
        constraints = {slot: found for slot, found in constraints.items() if found.binds}
        if not constraints:
            return Masks()
        each, by_slot = list(constraints.values()), read_drafts()
        drafts = [by_slot.get(slot, []) for slot in constraints]
        slots = [slot for slot in constraints for _ in range(1 + len(by_slot.get(slot, ())))]
        return Masks(tuple(slots), each[0].masks(each, drafts))

    def settle(self, results: Results) -> list[Output]:
        """Take the results of the oldest plan that has had none."""
        outputs, step = [], self._unsettled.popleft()
        if self._limits.max_drafts and len(step) < self._limits.decode_rows:
            self._speculator.note_step([planned.chunk for planned in step], results.seconds)
        for planned in step:
            sequence = planned.sequence
            if planned.void:
                continue
            if planned.chunk.drafts:
                self._settle_drafts(planned, len(results.tokens[planned.chunk.slot]) - 1)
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
            idle_backlog_tokens=sum(idle.backlog_tokens.values()),
            idle_blocks=sum(allocation.blocks for allocation in idle.allocations),
            block_tokens=self._cache.layout.block_tokens,
            state_blocks=self._cache.layout.state_blocks,
            drafted_tokens=self._speculator.drafted_tokens,
            accepted_tokens=self._speculator.accepted_tokens,
        )

    def _add_drafts(self, outline: _Outline, budget: int) -> None:
        """To a step of decodes. Drafts take only the blocks that are free."""
        step = outline.planned
        sequences, chunks = [p.sequence for p in step], [p.chunk for p in step]
        for decode, drafts, guess in self._speculator.propose(sequences, chunks, budget):
            planned, chunk = step[decode], chunks[decode]
            end, allocation = chunk.end + drafts, planned.allocation
            if self._cache.extend(allocation, chunk.start, end + chunk.slack):
                planned.chunk = replace(
                    chunk, end=end, tables=allocation.tables, drafts=drafts, guess=guess
                )
                planned.sequence.drafts_in_flight += drafts

    def _settle_drafts(self, planned: _Planned, accepted: int) -> None:
        sequence = planned.sequence
        sequence.drafts_in_flight -= planned.chunk.drafts
        sequence.wanted += accepted
        if sequence.allocation:
            sequence.computed += accepted
        self._speculator.note_drafts(sequence, planned.chunk, accepted)

    def _lane_of(self, sequence: Sequence) -> _Lane:
        return self._idle if sequence.request.idle else self._live

    def _spend(self, lane: _Lane, budget: int, outline: _Outline) -> None:
        """Add a lane's work to the outline, until that has `budget` tokens."""
        shares = lane.prefill_shares(budget - outline.tokens)
        over_share: list[tuple[Sequence, int]] = []  # each with what is left of its tenant's share
        waiting_before = len(lane.waiting)
        # Preemption shortens the list from its end, so it never touches what is already planned.
        for sequence in lane.running:
            if outline.tokens >= budget:
                return
            gap = sequence.wanted - sequence.computed
            drew_its_last = sequence.wanted == sequence.max_length and sequence.in_flight
            if not gap or drew_its_last or not self._grow(sequence):
                continue
            if shares and gap > 1:
                share = shares[sequence.request.tenant]
                shares[sequence.request.tenant] = max(0, share - gap)
                if gap > share:
                    over_share.append((sequence, share))
                    continue
            self._advance(sequence, budget, outline)
        if lane.waiting and len(lane.waiting) == waiting_before:  # a preemption means no room
            self._start_waiting(lane, budget, shares, outline)
        if over_share:
            self._spend_rest(over_share, budget, outline)

    def _start_waiting(
        self, lane: _Lane, budget: int, shares: dict[str, int], outline: _Outline
    ) -> None:
        """In order of arrival, passing over the tenants that have used their shares.

        Nothing passes a sequence that lacks room, or small ones could keep it out for ever.
        """
        for sequence in list(lane.waiting):
            request, tokens_before = sequence.request, outline.tokens
            share = shares.get(request.tenant, budget)
            if share <= 0:
                continue
            if outline.tokens >= budget or not self._admit(sequence, lane):
                return
            tokens, ends = sequence.tokens[:], tuple(request.end_tokens)
            outline.admissions.append(
                Admission(sequence.slot, request.sampling, tokens, len(request.prompt), ends)
            )
            self._advance(sequence, min(budget, outline.tokens + share), outline)
            if shares:
                shares[request.tenant] -= outline.tokens - tokens_before

    def _spend_rest(
        self, prefills: list[tuple[Sequence, int]], budget: int, outline: _Outline
    ) -> None:
        """These are planned last, so that they also get what other tenants could not use."""
        reserved = sum(share for _, share in prefills)
        for sequence, share in prefills:
            reserved -= share
            if outline.tokens < budget - reserved:
                self._advance(sequence, budget - reserved, outline)

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for a running sequence's next chunk. False if it had to give way itself."""
        furthest = sequence.wanted + sequence.drafts_in_flight
        while sequence.allocation:
            if self._cache.grow(sequence.allocation, sequence.computed, furthest):
                return True
            self._preempt((self._idle.running or self._live.running)[-1])
        return False

    def _admit(self, sequence: Sequence, lane: _Lane) -> bool:
        """Start a waiting sequence, unless it has to wait longer."""
        # The last token is always computed, for its logits. Scoring needs the logits of all.
        limit = sequence.wanted - 1 if sequence.prompt_logprobs is None else 0
        # One with a draw in flight was preempted, and its state has gone past the known tokens.
        while not (sequence.allocation or sequence.in_flight) and self._make_room(sequence, lane):
            hit = self._cache.find(sequence.prefixes, limit)
            others = lane.allocations if self._limits.recurrent else []
            if any(self._cache.snapshot_is_due(sequence.prefixes, hit, limit, o) for o in others):
                break
            self._allocate(sequence, lane, hit)
        return sequence.allocation is not None

    def _make_room(self, sequence: Sequence, lane: _Lane) -> bool:
        """Preempt idle work for a live sequence. Returns whether the sequence may fit now."""
        while lane is self._live and self._idle.running and not self._may_fit(sequence):
            self._preempt(self._idle.running[-1])
        return self._may_fit(sequence)

    def _may_fit(self, sequence: Sequence) -> bool:
        """Searching the cache for a long prompt at every step would slow the others."""
        return bool(self._slots) and self._cache.free_blocks > sequence.refused_with_free

    def _allocate(self, sequence: Sequence, lane: _Lane, hit: Hit) -> None:
        """Give the sequence its blocks and a slot, or note that the free blocks are too few."""
        sequence.allocation = self._cache.admit(
            sequence.prefixes, hit, sequence.wanted, sequence.reusable_tokens
        )
        if not sequence.allocation:
            sequence.refused_with_free = self._cache.free_blocks
            return
        sequence.refused_with_free = -1
        sequence.computed, sequence.slot = hit.tokens, self._slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(hit.tokens, len(sequence.request.prompt))
        lane.waiting.remove(sequence)
        lane.running.append(sequence)

    def _advance(self, sequence: Sequence, budget: int, outline: _Outline) -> None:
        allocation, request, start = sequence.allocation, sequence.request, sequence.computed
        assert allocation
        end = min(sequence.wanted, start + budget - outline.tokens)
        if allocation.snapshot_points:
            end = min(end, allocation.snapshot_points[0])
        offset = sequence.rotary_offset
        images: tuple[PlacedImage, ...] = ()
        if start < sequence.images_end:
            offset = rotary_offset(request, start, self._limits)
            end, images = self._fit_to_images(request, start, end)
        catches_up = end == sequence.wanted
        draws = catches_up and end < sequence.max_length
        scored = None
        if sequence.prompt_logprobs is not None:
            scored = sequence.tokens[start + 1 : min(end + 1, len(request.prompt))]
        chunk = Chunk(
            sequence.slot,
            start,
            end,
            sequence.tokens[start:end],
            allocation.tables,
            draws,
            request.logprobs,
            scored,
            sequence.drafts_in_flight,
            sequence.adapter_slot,
            rotary_offset=offset,
            images=images,
        )
        outline.planned.append(_Planned(sequence, allocation, chunk, catches_up))
        outline.tokens += end - start
        sequence.computed = end
        sequence.wanted += draws
        self._cache.publish(allocation, end)

    def _fit_to_images(
        self, request: Request, start: int, end: int
    ) -> tuple[int, tuple[PlacedImage, ...]]:
        """Where a chunk must end instead, and the images that it then meets."""
        images = tuple(image for image in request.images if start < image.end and image.start < end)
        if len(images) > _CHUNK_IMAGES:
            end, images = images[_CHUNK_IMAGES].start, images[:_CHUNK_IMAGES]
        if images and self._limits.whole_image_tokens:
            end = max(end, images[-1].end)
        return end, images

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
