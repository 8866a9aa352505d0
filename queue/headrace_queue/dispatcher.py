"""The gateway's end of the queue.

The gateway owns each job. Whatever goes wrong, there is one cure: queue it again, as the next
attempt, with the token ids that have been delivered.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import msgspec

from headrace_queue import keys
from headrace_queue.background import in_background
from headrace_queue.connection import REDIS_ERRORS, connect_async
from headrace_queue.flight import STRIKES_TO_FAIL, Flight, Listener, Verdict
from headrace_queue.jobs import Job
from headrace_queue.messages import Accepted, Drain, HandedBack, Ping, Refused, Report, Tokens
from headrace_queue.outages import Outage
from headrace_queue.outbox import Outbox
from headrace_queue.pool import Pool
from headrace_queue.subscription import Subscription

log = logging.getLogger(__name__)

TICK_S = 0.25
SILENCE_S = 2.0


class Dispatcher:
    def __init__(
        self, url: str, queue_timeout_s: float, max_queued: int, expected_models: Iterable[str] = ()
    ) -> None:
        self.id = secrets.token_hex(6)
        self.redis = connect_async(url)
        self.pool = Pool(self.redis, expected_models)
        self.outage = Outage()
        self.resumed: Counter[tuple[str, str]] = Counter()  # by model and reason
        self._queue_timeout_s, self._max_queued = queue_timeout_s, max_queued
        self._flights: dict[str, Flight] = {}
        self._outbox = Outbox(url, self.outage, queue_timeout_s + 10, self._check_depth)
        self._channel = keys.gateway_channel(self.id)
        self._subscription = Subscription(url, self._channel, self.outage, self._receive)
        self._decode = msgspec.msgpack.Decoder(Report | Ping).decode
        self._ticked = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self._subscription.active and self.outage.error is None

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

    def submit(
        self,
        model: str,
        job: Job,
        listener: Listener,
        head_start_s: float = 0,
        affinity: bytes | None = None,
    ) -> Flight:
        """The listener hears one Accepted, then Tokens to a finish; or at any point, Refused."""
        job.gateway = self.id
        flight = Flight(model, job, listener, score=1000 * (self.pool.now_s() - head_start_s))
        served = self.pool.models.get(model)
        if served and affinity and not job.idle and (card := served.worker_for(affinity)):
            flight.counted_on = card
            card.jobs += 1
        self._flights[job.id] = flight
        flight.begin_attempt(time.monotonic(), flight.counted_on.id if flight.counted_on else None)
        self._outbox.enqueue(flight)
        return flight

    def cancel(self, flight: Flight) -> None:
        if flight.job.id in self._flights:
            self._forget(flight)
            self._outbox.withdraw(flight)

    async def drain(self, worker: str) -> bool:
        """Whether that worker was listening."""
        order = msgspec.msgpack.encode(Drain())
        return bool(await self.redis.publish(keys.worker_channel(worker), order))

    def _forget(self, flight: Flight) -> None:
        del self._flights[flight.job.id]
        if flight.counted_on:
            flight.counted_on.jobs -= 1

    def _receive(self, data: bytes) -> None:
        try:
            message = self._decode(data)
        except msgspec.DecodeError as error:
            log.warning("Ignoring a message on %s: %s", self._channel, error)
            return
        if isinstance(message, Ping):
            self._judge_silence(message.sent_s)
            return

        worker, now_s = message.worker, time.monotonic()
        for entry in message.entries:
            flight = self._flights.get(entry.job)
            verdict = flight.judge(worker, entry, now_s) if flight else Verdict.DROP
            if flight is None or verdict is Verdict.DROP:
                self._outbox.drop(worker, keys.member(self.id, entry.job, entry.attempt))
            elif verdict is Verdict.RETRY:
                self._retry(flight, "handed_back" if isinstance(entry, HandedBack) else "gap")
            elif verdict is Verdict.FORWARD and isinstance(entry, (Tokens, Accepted, Refused)):
                if entry.finish if isinstance(entry, Tokens) else isinstance(entry, Refused):
                    self._forget(flight)
                flight.listener(entry)

    def _judge_silence(self, sent_s: float) -> None:
        """Judged by when the ping left, so a gateway that was itself stalled blames nobody."""
        for flight in [f for f in self._flights.values() if sent_s - f.heard_s > SILENCE_S]:
            flight.worker_died()
            self._retry(flight, "silence")

    def _retry(self, flight: Flight, reason: str) -> None:
        if flight.job.id not in self._flights:  # a sibling's failure has just cancelled it
            return
        if flight.strikes >= STRIKES_TO_FAIL:
            message = (
                f"{flight.strikes} workers in a row died while running this request, the last with "
                "no other work. It was not tried again; the workers' logs may say why."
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
        self._outbox.enqueue(flight)

    def _fail(self, flight: Flight, status: int, code: str, message: str) -> None:
        if flight.job.id in self._flights:
            self.cancel(flight)
            flight.listener(Refused(status=status, code=code, message=message))

    def _check_depth(self, flight: Flight, depth: int) -> None:
        if depth > self._max_queued and flight.worker is None:
            message = (
                f"The queue for {flight.model} is full, at {self._max_queued} jobs. Try again "
                "shortly."
            )
            self._fail(flight, 429, "queue_full", message)

    async def _tick_forever(self) -> None:
        while True:
            started_s = time.monotonic()
            try:
                await self.pool.refresh()
                await self._watch_queues()
                self._subscription.expect_echo()
                await self.redis.publish(self._channel, msgspec.msgpack.encode(Ping(started_s)))
                self.outage.ended()
            except REDIS_ERRORS as error:
                self.outage.began(error)
            self._enforce_deadlines(started_s)
            ticked, self._ticked = self._ticked, asyncio.Event()
            ticked.set()
            await asyncio.sleep(TICK_S)

    async def _watch_queues(self) -> None:
        """Notes which jobs still wait, and opens those reserved for a busy worker to all."""
        waiting: dict[str, list[Flight]] = defaultdict(list)
        now_s = time.monotonic()
        for flight in self._flights.values():
            if flight.worker is None and now_s - flight.queued_s > TICK_S:
                waiting[flight.queue].append(flight)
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
                flight.queue, flight.reserved = keys.shared(flight.model), False
                self._outbox.list_in_queue(flight)

    def _enforce_deadlines(self, now_s: float) -> None:
        limit_s = self._queue_timeout_s
        failures = {name: model.failure for name, model in self.pool.models.items()}
        for flight in list(self._flights.values()):
            if self.outage.error and now_s - flight.heard_s > limit_s:
                message = f"Redis has not answered for {limit_s:g} s. See /admin/health."
                self._fail(flight, 503, "queue_unreachable", message)
            elif flight.next_number:
                continue
            elif not flight.accepted and (failure := failures.get(flight.model)):
                message = f"No worker for {flight.model} can start. {failure}"
                self._fail(flight, 503, "worker_cannot_start", message)
            elif now_s - flight.queued_s > limit_s:
                who = "with the same weights " * bool(flight.job.delivered)
                message = (
                    f"No worker {who}took this request within {limit_s:g} s. Try again, or start "
                    f"more workers for {flight.model}."
                )
                self._fail(flight, 503, "queue_timeout", message)
