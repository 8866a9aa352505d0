"""Joins a text-generating engine to the queue."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue

from headrace_queue.cards import Card
from headrace_queue.claimer import Appetite
from headrace_queue.messages import Accepted, Alive, HandedBack, Refused
from headrace_queue.worker_link import Attempt, News, WorkerLink
from headrace_workers.adapters import Adapters
from headrace_workers.engine.interface import LoadedEngine, Output, Request
from headrace_workers.service import Preparer
from headrace_workers.text.codec import Codec, Prepared
from headrace_workers.text.constraint import MASK_THREADS

_IDLE_BACKLOG_TOKENS = 2048
_WATERMARK = 0.02  # of the cache, left for running sequences to grow into
_QUIET_STEPS = 2  # a short prompt has its first token by then, and needs no report of its steps


class GenerationService:
    """The engine's thread only steps. Text is made from its outputs on the link's thread."""

    def __init__(self, loaded: LoadedEngine, codec: Codec, link: WorkerLink) -> None:
        self.step_started_s: float | None = None
        self._loaded, self._engine, self._codec, self._link = loaded, loaded.engine, codec, link
        codec.see(loaded.images)
        self._fingerprint = f"{loaded.fingerprint}-{codec.fingerprint}"
        self._adapters = None
        if loaded.adapter_slots:
            slots, sources = loaded.adapter_slots, loaded.adapter_sources
            self._adapters = Adapters(slots, sources, self._fingerprint, link)
        self._preparer = Preparer(link, self._prepare)
        self._orders: SimpleQueue[Request | str] = SimpleQueue()  # to add, or the id to cancel
        self._unseen: dict[str, Request] = {}  # those that `engine.load` does not count yet
        self._running: dict[str, tuple[Attempt, Prepared]] = {}
        self._prefill_steps: dict[str, int] = {}  # of the requests that have no token yet
        self._output_tokens = 0
        codec.isolate()

    def run(self) -> None:
        engine = self._engine
        while True:
            orders = [self._orders.get() for _ in range(self._orders.qsize() or not engine.busy)]
            self.step_started_s = time.monotonic()
            for order in orders:
                if isinstance(order, str):
                    engine.cancel(order)
                    self._prefill_steps.pop(order, None)
                else:
                    engine.add(order)
                    self._prefill_steps[order.id] = 0
            outputs = engine.step()
            if outputs:
                self._link.post(partial(self._transcribe, outputs))
            if self._prefill_steps:
                self._count_step(outputs)
            self.step_started_s = None
            for order in orders:
                self._unseen.pop(order if isinstance(order, str) else order.id, None)

    def appetite(self) -> Appetite:
        # These are read in the order that a job passes through them, so that none is missed.
        loads, unseen, load = self._preparer.loads(), list(self._unseen.values()), self._engine.load
        limits, held = self._engine.limits, list(self._link.attempts.values())
        backlogs = Counter(load.backlog_tokens)
        for request in unseen:
            backlogs[request.tenant] += len(request.prompt)
        backlog = backlogs.total()
        states = load.state_blocks * (load.waiting + len(unseen) + 1)
        spare = (load.free_blocks - states - _WATERMARK * load.total_blocks) * load.block_tokens
        live = sum(not attempt.job.idle for attempt in held)
        if live and backlog >= spare + load.idle_blocks * load.block_tokens:
            return Appetite(0, 0, {})
        hands = self._preparer.room
        has_room = not held or backlog + load.idle_backlog_tokens < min(_IDLE_BACKLOG_TOKENS, spare)
        idle = min(limits.max_sequences - len(held), hands // 4) if has_room else 0
        room = min(limits.max_sequences - live, hands)
        for lane, tokens in backlogs.items():
            loads[lane].backlog_steps = tokens / limits.step_tokens
        for attempt, prepared in list(self._running.values()):
            if prepared.constraint and prepared.constraint.grammar:  # a step waits for each mask
                loads[attempt.lane].mask_s += prepared.constraint.grammar.mask_s / MASK_THREADS
        return Appetite(room, idle, loads)

    def take(self, attempt: Attempt) -> None:
        self._preparer.submit(attempt)

    def release(self, attempt: Attempt) -> None:
        if self._running.pop(attempt.member, None):
            self._orders.put(attempt.member)

    def describe(self, card: Card) -> None:
        loaded, load, limits = self._loaded, self._engine.load, self._engine.limits
        card.device, card.dtype = loaded.device, loaded.dtype
        card.fingerprint, card.weights_fingerprint = self._fingerprint, loaded.fingerprint
        card.weight_bytes = loaded.weight_bytes
        card.max_total_tokens, card.max_sequences = limits.max_total_tokens, limits.max_sequences
        card.running, card.waiting, card.preemptions = load.running, load.waiting, load.preemptions
        card.free_blocks, card.total_blocks = load.free_blocks, load.total_blocks
        card.drafted_tokens, card.accepted_tokens = load.drafted_tokens, load.accepted_tokens
        card.output_tokens = self._output_tokens
        if self._adapters:
            self._adapters.describe(card)

    def _prepare(self, attempt: Attempt) -> None:
        member = attempt.member
        adapter = self._adapters.find(attempt.adapter) if self._adapters else None
        if attempt.adapter and adapter is None:  # it has just been removed
            self._link.send(attempt, HandedBack())
            return
        fingerprint = attempt.adapter or self._fingerprint

        def is_wanted() -> bool:
            return member in self._link.attempts

        converted = self._codec.convert(attempt.job, self._engine.limits, is_wanted)
        if converted:
            self._link.send(attempt, Accepted(fingerprint=fingerprint))
            self._link.send(attempt, converted)
            return
        prepared = self._codec.prepare(attempt.job, member, self._engine.limits, is_wanted)
        request = replace(
            prepared.request, tenant=attempt.lane, weight=attempt.job.weight, adapter=adapter
        )
        tokens = len(request.prompt)
        self._link.send(attempt, Accepted(prompt_tokens=tokens, fingerprint=fingerprint))
        self._running[member], self._unseen[member] = (attempt, prepared), request
        self._orders.put(request)
        if not is_wanted():  # it was dropped meanwhile, perhaps before the order
            self._running.pop(member, None)
            self._orders.put(member)

    def _count_step(self, outputs: list[Output]) -> None:
        """Tells gateways how far each prefill has come, so that they know where a worker died."""
        for output in outputs:
            self._prefill_steps.pop(output.id, None)
        self._prefill_steps = {member: steps + 1 for member, steps in self._prefill_steps.items()}
        slow = [pair for pair in self._prefill_steps.items() if pair[1] > _QUIET_STEPS]
        if slow:
            self._link.post(partial(self._report_steps, slow))

    def _report_steps(self, counts: Iterable[tuple[str, int]]) -> News:
        for member, steps in counts:
            if known := self._running.get(member):
                yield known[0], Alive(steps=steps)

    def _transcribe(self, outputs: list[Output]) -> News:
        for output in outputs:
            if not (known := self._running.get(output.id)):
                continue
            attempt, prepared = known
            self._output_tokens += len(output.tokens)
            if output.error:
                yield attempt, _failure(prepared, output.error)
                continue
            echo, entry = prepared.transcript.echo(output), prepared.transcript.advance(output)
            if output.finish:  # the engine has forgotten it already
                self._running.pop(output.id, None)
            yield attempt, chain(echo, [entry]) if echo else entry


def _failure(prepared: Prepared, message: str) -> Refused:
    constraint = prepared.constraint
    if constraint and constraint.grammar and constraint.failed:  # so it would fail again
        return Refused(code="invalid_json_schema", message=message, param=constraint.grammar.field)
    return Refused(status=500, code="generation_failed", message=message)
