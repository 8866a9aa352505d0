"""The gateway's end of the queue.

The gateway owns each job. Whatever goes wrong, there is one cure: queue it again, as the next
attempt, with the token ids that have been delivered.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import redis

from headrace_queue import keys
from headrace_queue.background import in_background
from headrace_queue.connection import REDIS_ERRORS, connect_async
from headrace_queue.flight import Flight, Group, Resumption, Verdict
from headrace_queue.jobs import Job
from headrace_queue.messages import (
    Accepted,
    Entry,
    HandedBack,
    Ping,
    Refused,
    Report,
    Tokens,
)
from headrace_queue.outages import FULL, UNREACHABLE, Outage, Trouble, diagnose
from headrace_queue.outbox import Outbox
from headrace_queue.payloads import shared_parts
from headrace_queue.pool import Pool
from headrace_queue.subscription import Subscription
from headrace_queue.tracing import attempt_attributes

if TYPE_CHECKING:
    from headrace_queue.otlp import Tracer

log = logging.getLogger(__name__)

TICK_S = 0.25
SILENCE_S = 2.0
MOST_WAITING_BYTES = 256 << 20  # of one tenant's live jobs, from one gateway


class Dispatcher:
    def __init__(
        self,
        url: str,
        queue_timeout_s: float,
        max_queued: int,
        expected_models: Iterable[str] = (),
        tracer: "Tracer | None" = None,
    ) -> None:
        self.id = secrets.token_hex(6)
        self.redis = connect_async(url)
        self.pool = Pool(self.redis, expected_models)
        self.outage = Outage()
        self.resumed: Counter[tuple[str, str]] = Counter()  # by model and reason
        self._queue_timeout_s, self._max_queued = queue_timeout_s, max_queued
        self._tracer = tracer
        self._flights: dict[str, Flight] = {}
        self._waiting_bytes: Counter[str] = Counter()  # by tenant; counted anew at each tick
        self._outbox = Outbox(
            url, self.outage, self.pool, queue_timeout_s + 10, self._check_depth, self._refused
        )
        self._channel = keys.gateway_channel(self.id)
        self._subscription = Subscription(url, self._channel, self.outage, self._receive)
        self._decode = msgspec.msgpack.Decoder(Report | Ping).decode
        self._ticked = asyncio.Event()

    @property
    def trouble(self) -> Trouble | None:
        """Why a new job could not be served, as far as Redis is the reason."""
        return self.outage.trouble or (None if self._subscription.active else UNREACHABLE)

    @property
    def connected(self) -> bool:
        return self.trouble is None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with in_background(
            self._subscription.run(), self._outbox.run(), self._tick_forever()
        ):
            await self.next_tick()
            yield
            await asyncio.sleep(0.05)  # for the last drops to leave
        await self.redis.aclose()

    async def next_tick(self) -> None:
        await self._ticked.wait()

    async def fresh_view(self) -> None:
        """Returns once the pool has been read anew. The next tick may have read it already."""
        await self.next_tick()
        await self.next_tick()

    def has_room(self, tenant: str) -> bool:
        return self._waiting_bytes[tenant] < MOST_WAITING_BYTES

    def submit(
        self,
        model: str,
        jobs: Sequence[Job],
        listener: Callable[[int, Accepted | Tokens | Refused], None],
        head_start_s: float = 0,
        affinities: Sequence[bytes] = (),
        resumption: Resumption | None = None,
    ) -> list[Flight]:
        """Queues the jobs of one request. `affinities` has one for each job, if any.

        With each job's index, the listener hears one Accepted and then Tokens to a finish; or at
        any point, Refused. A job that is resumed has had its Accepted.
        """
        for job in jobs:
            job.gateway, job.receipts = self.id, True
        group, score = Group(len(jobs)), 1000 * (self.pool.now_s() - head_start_s)
        flights, scope = [], self.pool.scope_of(model)
        for index, (job, parts) in enumerate(zip(jobs, shared_parts(model, jobs), strict=True)):
            flight = self._flights[job.id] = Flight(
                model, job, partial(listener, index), score, group, parts, scope
            )
            group.parts.update(parts.values())
            worker = None
            if resumption:
                flight.resume(resumption)
            elif affinities:
                worker = self._reserve(flight, affinities[index])
            flight.begin_attempt(time.monotonic(), worker)
            flights.append(flight)
        self._outbox.enqueue(flights)
        self._count_waiting(flights)
        return flights

    def cancel(self, flight: Flight) -> None:
        if flight.job.id in self._flights:
            self._forget(flight)
            self._outbox.withdraw(flight)

    def _reserve(self, flight: Flight, affinity: bytes) -> str | None:
        """A reserved job goes before all lanes, so a tenant with a backlog gets no reservation."""
        served = self.pool.find(flight.model)
        if not served or flight.job.idle or served.depths.get(flight.lane):
            return None
        card = flight.counted_on = served.worker_for(affinity)
        if card is None:
            return None
        card.jobs += 1
        return card.id

    def _count_waiting(self, flights: Iterable[Flight]) -> None:
        for flight in flights:
            if flight.worker is None and not flight.job.idle:
                self._waiting_bytes[flight.job.tenant] += flight.stored_bytes

    def _forget(self, flight: Flight) -> None:
        del self._flights[flight.job.id]
        if flight.counted_on:
            flight.counted_on.jobs -= 1
        flight.group.unfinished -= 1
        if flight.group.parts and not flight.group.unfinished:
            self._outbox.delete_parts(flight.group.parts)

    def _receive(self, data: bytes) -> None:
        try:
            message = self._decode(data)
        except msgspec.DecodeError as error:
            log.warning("Ignoring a message on %s: %s", self._channel, error)
            return
        if isinstance(message, Ping):
            self._judge_silence(message.sent_s)
            return

        now_s = time.monotonic()
        for entry in message.entries:
            self._hear(message.worker, entry, now_s)
        if message.wants_receipt:
            self._outbox.send_receipt(message.worker, self.id)

    def _hear(self, worker: str, entry: Entry, now_s: float) -> None:
        flight = self._flights.get(entry.job)
        if self._tracer and flight and flight.job.traceparent and flight.is_claimed_by(entry):
            attributes = attempt_attributes(flight.job, worker)
            self._tracer.record("queue", flight.job.traceparent, flight.queued_s, attributes)
        verdict = flight.judge(worker, entry, now_s) if flight else Verdict.DROP
        if flight is None or verdict is Verdict.DROP:
            self._outbox.drop(worker, keys.member(self.id, entry.job, entry.attempt))
        elif verdict is Verdict.FORWARD and isinstance(entry, (Tokens, Accepted, Refused)):
            if entry.finish if isinstance(entry, Tokens) else isinstance(entry, Refused):
                self._forget(flight)
            while flight.held:
                flight.listener(flight.held.pop(0))
            flight.listener(entry)
        elif verdict is Verdict.HOLD and isinstance(entry, Tokens):
            flight.held.append(entry)
        elif verdict is Verdict.RETRY:
            self._retry(flight, "handed_back" if isinstance(entry, HandedBack) else "gap")

    def _judge_silence(self, sent_s: float) -> None:
        """Judged by when the ping left, so a gateway that was itself stalled blames nobody."""
        redis_was_silent = sent_s - self.outage.unreachable_s <= SILENCE_S
        for flight in [f for f in self._flights.values() if sent_s - f.heard_s > SILENCE_S]:
            if flight.worker and redis_was_silent:
                continue  # its worker has not had time to speak
            flight.worker_died()
            self._retry(flight, "silence")

    def _retry(self, flight: Flight, reason: str) -> None:
        if flight.job.id not in self._flights:  # a sibling's failure has just cancelled it
            return
        if flight.suspicion.is_guilty:
            message = (
                f"{len(flight.suspicion.deaths)} workers in a row died while running this request, "
                "the last with no other work. It was not tried again; the workers' logs may say "
                "why."
            )
            self._fail(flight, 500, "request_kills_workers", message)
            return
        log.info(
            "Job %s resumes after %d tokens (%s).", flight.job.id, len(flight.job.delivered), reason
        )
        self.resumed[flight.model, reason] += 1
        self._outbox.withdraw(flight)
        never_claimed, queued_s = flight.worker is None, flight.queued_s
        flight.begin_attempt(time.monotonic())
        if never_claimed and not flight.job.idle:
            flight.queued_s = queued_s  # a Redis that keeps losing it must not hold it forever
        self._outbox.enqueue([flight])

    def _fail(self, flight: Flight, status: int, code: str, message: str) -> None:
        if flight.job.id in self._flights:
            self.cancel(flight)
            flight.listener(Refused(status=status, code=code, message=message))

    def _check_depth(self, flight: Flight, depth: int) -> None:
        if depth > self._max_queued and flight.worker is None:
            message = (
                f"This key's queue for {flight.model} is full, at {self._max_queued} jobs. Try "
                "again shortly."
            )
            self._fail(flight, 429, "queue_full", message)

    def _refused(self, flight: Flight, error: redis.ResponseError) -> None:
        """A job that has begun is worth queuing again. A new one would only add to a full Redis."""
        flight.trouble = diagnose(error)
        if flight.trouble is FULL and not flight.accepted:
            self._fail(flight, 503, FULL.code, FULL.message)

    async def _tick_forever(self) -> None:
        while True:
            started_s = time.monotonic()
            try:
                await self._tick(started_s)
                self.outage.ended()
            except REDIS_ERRORS as error:
                self.outage.began(error)
            self._enforce_deadlines(started_s)
            self._waiting_bytes.clear()
            self._count_waiting(self._flights.values())
            ticked, self._ticked = self._ticked, asyncio.Event()
            ticked.set()
            await asyncio.sleep(TICK_S)

    async def _tick(self, started_s: float) -> None:
        await self.pool.refresh()
        self._follow_names()
        await self._watch_queues()
        self._subscription.expect_echo()
        pipe: Any = self.redis.pipeline(transaction=False)
        pipe.publish(self._channel, msgspec.msgpack.encode(Ping(started_s)))
        await pipe.set(keys.PROBE, "", xx=True).execute()

    def _follow_names(self) -> None:
        """Moves the waiting jobs whose name has a new meaning. A batch line may be queued before
        this gateway has seen any worker, and so before it knows the name as an adapter's."""
        waiting = [flight for flight in self._flights.values() if flight.worker is None]
        found = {name: self.pool.find(name) for name in {flight.model for flight in waiting}}
        for flight in waiting:
            served = found[flight.model]
            if served and served.scope != flight.scope:
                self._outbox.withdraw(flight)
                flight.scope = served.scope
                flight.begin_attempt(time.monotonic())
                self._outbox.enqueue([flight])

    async def _watch_queues(self) -> None:
        """Notes which jobs still wait, and opens those reserved for a busy worker to all."""
        waiting: dict[str, list[Flight]] = defaultdict(list)
        now_s = time.monotonic()
        for flight in self._flights.values():
            if flight.worker is None and now_s - flight.queued_s > TICK_S:
                waiting[flight.queue].append(flight)
        self._renew([flight for group in waiting.values() for flight in group], now_s)
        overdue = [(f, f.member) for group in waiting.values() for f in group if f.reserved]
        pipe = self.redis.pipeline(transaction=False)
        for queue, group in waiting.items():
            pipe.zmscore(queue, [flight.member for flight in group])
        for flight, member in overdue:
            pipe.zrem(flight.queue, member)
        replies = iter(await pipe.execute())

        for group, scores in zip(waiting.values(), replies, strict=False):
            for flight, score in zip(group, scores, strict=True):
                if score is not None:
                    flight.heard_s = max(flight.heard_s, now_s)
        for (flight, member), removed in zip(overdue, replies, strict=True):
            if removed and flight.job.id in self._flights and flight.member == member:
                flight.queue, flight.reserved = flight.lane, False
                self._outbox.list_in_queue(flight)

    def _renew(self, waiting: list[Flight], now_s: float) -> None:
        aging = [f for f in waiting if now_s - f.stored_s > self._outbox.payload_ttl_s / 2]
        for flight in aging:
            flight.stored_s = now_s
        if aging:
            self._outbox.renew(aging)

    def _enforce_deadlines(self, now_s: float) -> None:
        limit_s, outage = self._queue_timeout_s, self.outage.trouble
        failures = {model.scope: model.failure for model in self.pool.served}
        for flight in list(self._flights.values()):
            failure = failures.get(flight.scope)
            if outage and now_s - flight.heard_s > limit_s:
                self._time_out(flight, outage)
            elif flight.next_number:
                continue
            elif flight.model in self.pool.retired:
                message = f"The model {flight.model} was removed while this request waited for it."
                self._fail(flight, 404, "model_not_found", message)
            elif failure and not flight.accepted:
                message = f"No worker for {flight.model} can start. {failure}"
                self._fail(flight, 503, "worker_cannot_start", message)
            elif flight.job.idle and not flight.job.delivered:
                continue  # a batch line waits for as long as live requests keep the workers busy
            elif now_s - flight.waiting_since_s > limit_s:
                self._time_out(flight, outage or flight.trouble)

    def _time_out(self, flight: Flight, trouble: Trouble | None) -> None:
        limit_s = self._queue_timeout_s
        if trouble:
            message = f"This request has waited {limit_s:g} s for Redis. {trouble.message}"
            self._fail(flight, 503, trouble.code, message)
            return
        who = "with the same weights, tokenizer and template " if flight.job.delivered else ""
        note = model.note if (model := self.pool.find(flight.model)) else ""
        advice = note or f"Try again, or start more workers for {flight.model}."
        message = f"No worker {who}took this request within {limit_s:g} s. {advice}"
        self._fail(flight, 503, "queue_timeout", message)
