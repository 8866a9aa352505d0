"""Joins a text-generating engine to the queue."""

import time
from functools import partial
from queue import SimpleQueue

from headrace_queue.cards import Card
from headrace_queue.claimer import Appetite
from headrace_queue.messages import Accepted, Refused
from headrace_queue.worker_link import Attempt, News, WorkerLink
from headrace_workers.cache.specs import BLOCK_TOKENS
from headrace_workers.engine.interface import LoadedEngine, Output, Request
from headrace_workers.service import Preparer
from headrace_workers.text.codec import Codec
from headrace_workers.text.transcript import Transcript

_MOST_CLAIMED_AT_ONCE = 16
_IDLE_BACKLOG_TOKENS = 2048
_WATERMARK = 0.02  # of the cache, left for running sequences to grow into


class GenerationService:
    """The engine's thread only steps. Text is made from its outputs on the link's thread."""

    def __init__(self, loaded: LoadedEngine, codec: Codec, link: WorkerLink) -> None:
        self.step_started_s: float | None = None
        self._loaded, self._engine, self._codec, self._link = loaded, loaded.engine, codec, link
        self._preparer = Preparer(link, self._prepare)
        self._orders: SimpleQueue[Request | str] = SimpleQueue()  # to add, or the id to cancel
        self._unseen: dict[str, int] = {}  # prompt tokens that `engine.load` does not count yet
        self._transcripts: dict[str, tuple[Attempt, Transcript]] = {}
        self._output_tokens = 0

    def run(self) -> None:
        engine = self._engine
        while True:
            orders = [self._orders.get() for _ in range(self._orders.qsize() or not engine.busy)]
            self.step_started_s = time.monotonic()
            for order in orders:
                if isinstance(order, str):
                    engine.cancel(order)
                else:
                    engine.add(order)
            if outputs := engine.step():
                self._link.post(partial(self._transcribe, outputs))
            self.step_started_s = None
            for order in orders:
                self._unseen.pop(order if isinstance(order, str) else order.id, None)

    def appetite(self) -> Appetite:
        load, limits, held = (
            self._engine.load,
            self._engine.limits,
            list(self._link.attempts.values()),
        )
        backlog = load.backlog_tokens + sum(list(self._unseen.values()))
        spare = (load.free_blocks - _WATERMARK * load.total_blocks) * BLOCK_TOKENS
        live = sum(not attempt.job.idle for attempt in held)
        if live and backlog >= min(2 * limits.step_tokens, spare + load.idle_blocks * BLOCK_TOKENS):
            return Appetite(0, 0)
        hands = _MOST_CLAIMED_AT_ONCE - len(self._preparer.pending)
        has_room = not held or backlog + load.idle_backlog_tokens < min(_IDLE_BACKLOG_TOKENS, spare)
        idle = min(limits.max_sequences - len(held), hands // 4) if has_room else 0
        return Appetite(min(limits.max_sequences - live, hands), idle)

    def take(self, attempt: Attempt) -> None:
        self._preparer.submit(attempt)

    def release(self, attempt: Attempt) -> None:
        if self._transcripts.pop(attempt.member, None):
            self._orders.put(attempt.member)

    def describe(self, card: Card) -> None:
        loaded, load, limits = self._loaded, self._engine.load, self._engine.limits
        card.device, card.dtype = loaded.device, loaded.dtype
        card.fingerprint, card.weight_bytes = loaded.fingerprint, loaded.weight_bytes
        card.max_total_tokens, card.max_sequences = limits.max_total_tokens, limits.max_sequences
        card.running, card.waiting, card.preemptions = load.running, load.waiting, load.preemptions
        card.free_blocks, card.total_blocks = load.free_blocks, load.total_blocks
        card.output_tokens = self._output_tokens

    def _prepare(self, attempt: Attempt) -> None:
        member = attempt.member
        prepared = self._codec.prepare(attempt.job, member, self._engine.limits)
        tokens = len(prepared.request.prompt)
        self._link.send(
            attempt, Accepted(prompt_tokens=tokens, fingerprint=self._loaded.fingerprint)
        )
        self._transcripts[member], self._unseen[member] = (attempt, prepared.transcript), tokens
        self._orders.put(prepared.request)
        if member not in self._link.attempts:  # it was dropped meanwhile, perhaps before the order
            self._transcripts.pop(member, None)
            self._orders.put(member)

    def _transcribe(self, outputs: list[Output]) -> News:
        for output in outputs:
            if not (known := self._transcripts.get(output.id)):
                continue
            attempt, transcript = known
            self._output_tokens += len(output.tokens)
            if output.error:
                yield attempt, Refused(status=500, code="generation_failed", message=output.error)
                continue
            entry = transcript.advance(output)
            if output.finish:  # the engine has forgotten it already
                self._transcripts.pop(output.id, None)
            yield attempt, entry
