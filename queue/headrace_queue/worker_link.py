"""The worker's end of the queue. Its threads do all talking to Redis, so an engine never waits."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from headrace_queue import keys
from headrace_queue.adapters import AdapterOrder, read_adapter_orders
from headrace_queue.bulk import BulkQueue
from headrace_queue.cards import Card, read_cards
from headrace_queue.connection import REDIS_ERRORS, connect
from headrace_queue.jobs import Job
from headrace_queue.messages import (
    Alive,
    Cordon,
    Drain,
    Drop,
    Entry,
    HandedBack,
    Receipt,
    Refused,
    Report,
    Tokens,
)
from headrace_queue.outages import Outage
from headrace_queue.shares import Account
from headrace_queue.tracing import AttemptTrace, start_tracer

log = logging.getLogger(__name__)

_CARD_EVERY_S = 0.25
_ALIVE_AFTER_S = 0.5
_UNHEARD_S = 5.0


@dataclass(eq=False, slots=True)
class Attempt:
    member: str
    job: Job
    lane: str
    size: int  # of its payload and its prompt, in bytes
    reserved: bool = False  # for this worker, so that it did not wait in its lane
    adapter: str = ""  # the fingerprint of the adapter in whose queue it waited
    account: Account | None = None
    virtual_time: float = 0.0  # its lane's, when it was claimed
    next_number: int = 0
    spoke_s: float = 0.0
    trace: AttemptTrace | None = None


News = Iterable[tuple[Attempt, Entry | Iterator[Entry]]]
"""An iterator's entries are bulky, and leave only as fast as their gateway reads them."""


class WorkerLink:
    """Sends entries and the card, and listens for drops. `Claimer` brings the jobs in.

    `on_release` hears, from any thread, of each attempt that is no longer this worker's.
    """

    def __init__(
        self,
        url: str,
        describe: Callable[[], Card],
        on_release: Callable[[Attempt], None],
        on_order: Callable[[Drain | Cordon], None],
    ) -> None:
        self.url = url
        self.attempts: dict[str, Attempt] = {}
        self.peers: list[Card] = []  # the other workers that take jobs for this model
        self.adapter_orders: dict[str, AdapterOrder] = {}  # by name; read with each card
        self.outage = Outage()
        self._describe, self._on_release, self._on_order = describe, on_release, on_order
        self._redis = connect(url)
        self._tracer = start_tracer("worker")
        self._outbox: SimpleQueue[Callable[[], News] | threading.Event] = SimpleQueue()
        self._encode = msgspec.msgpack.Encoder().encode
        self._bulk: BulkQueue[Attempt] = BulkQueue()
        self._unheard_since: dict[str, float] = {}
        self._clock_offset_s: float | None = None
        self._started_s = time.monotonic()
        self._live_s = 0.0
        self._card_lock = threading.Lock()
        self._closed = False

    def post(self, news: Callable[[], News]) -> None:
        """`news` is called on the link's thread, so the caller pays nothing for its work."""
        self._outbox.put(news)

    def send(self, attempt: Attempt, entry: Entry | Iterator[Entry]) -> None:
        self.post(lambda: [(attempt, entry)])

    def flush(self) -> None:
        self._outbox.put(sent := threading.Event())
        sent.wait(timeout=3)

    def adopt(self, attempts: list[Attempt]) -> None:
        """Speaks before any work starts, so that a job which kills its worker gets the blame."""
        for attempt in attempts:
            if self._tracer and attempt.job.traceparent:
                attempt.trace = AttemptTrace(self._tracer, attempt.job, self._describe().id)
            self.attempts[attempt.member] = attempt
        self._note_live_jobs(attempts)
        self.post(lambda: [(attempt, Alive()) for attempt in attempts])
        self.flush()

    def hand_back(self, attempts: Iterable[Attempt], crashed: bool = False) -> None:
        news = [(attempt, HandedBack(crashed=crashed)) for attempt in attempts]
        self.post(lambda: news)
        self.flush()

    def refresh_card(self) -> None:
        """Writes this worker's card, and then reads those of its peers."""
        with self._card_lock:
            if not self._closed:
                self._write_card(self._describe())

    def has_twin(self, card: Card) -> bool:
        """Whether another worker would resume the jobs that this one has begun."""
        return any(peer.can_resume_for(card) for peer in self.peers)

    def wake_claimer(self) -> None:
        """Ends its wait, so that it looks at this worker's card and at the tenants again."""
        card = self._describe()
        queue = keys.reserved(card.model, card.id)
        pipe: Any = self._redis.pipeline()
        pipe.zadd(queue, {keys.WAKE: 0}).pexpire(queue, 1000).execute()

    def close(self, last_card: Card | None = None) -> None:
        """Withdraws the card, or leaves a last one that says why the worker could not start."""
        with self._card_lock, suppress(*REDIS_ERRORS):
            self._closed = True
            card = self._describe()
            if last_card:
                self._write_card(last_card)
            else:
                self._redis.hdel(keys.cards(card.model), card.id)
        if self._tracer:
            self._tracer.close()

    def run_sender(self) -> None:
        worker, next_card_s = self._describe().id, 0.0
        while True:
            items = []
            with suppress(Empty):
                items.append(self._outbox.get(timeout=max(0.0, next_card_s - time.monotonic())))
                items += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            news = self._without_bulk(pair for item in items if callable(item) for pair in item())
            now = time.monotonic()
            bulk, owing_receipts = self._bulk.take(now)
            news += bulk
            if card_is_due := now >= next_card_s:
                quiet = (
                    a for a in list(self.attempts.values()) if now - a.spoke_s > _ALIVE_AFTER_S
                )
                news += [(attempt, Alive()) for attempt in quiet]
                next_card_s = now + _CARD_EVERY_S
            try:
                self._publish(worker, news, owing_receipts, now)
                if card_is_due:
                    self.refresh_card()
                    self.outage.ended()
            except REDIS_ERRORS as error:  # gateways will see the gap and send those jobs again
                self.outage.began(error)
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()

    def run_listener(self) -> None:
        channel = keys.worker_channel(self._describe().id)
        decode = msgspec.msgpack.Decoder(Drop | Drain | Cordon | Receipt).decode
        while True:
            try:
                with self._redis.pubsub() as subscription:
                    subscription.subscribe(channel)
                    while message := _next_message(subscription):
                        if message["type"] == "message":
                            self._obey(decode(message["data"]))
            except msgspec.DecodeError as error:
                log.warning("Ignoring a message on %s: %s", channel, error)
            except REDIS_ERRORS:
                time.sleep(0.1)

    def _obey(self, order: Drop | Drain | Cordon | Receipt) -> None:
        if isinstance(order, Drain | Cordon):
            self._on_order(order)
        elif isinstance(order, Receipt):
            self.post(partial(self._open_window, order.gateway))
        else:
            for member in order.members:
                self._release(member)

    def _release(self, member: str) -> None:
        if attempt := self.attempts.pop(member, None):
            self._on_release(attempt)
            if attempt.trace:
                attempt.trace.end()

    def _open_window(self, gateway: str) -> News:
        self._bulk.receipt(gateway)
        return ()

    def _without_bulk(self, news: News) -> list[tuple[Attempt, Entry]]:
        """Moves bulk to its queue, and with it any output that must not overtake it."""
        bulk = self._bulk
        at_once: list[tuple[Attempt, Entry]] = []
        for attempt, entry in news:
            if not isinstance(entry, msgspec.Struct) and not attempt.job.receipts:
                at_once += [(attempt, piece) for piece in entry]
            elif not isinstance(entry, msgspec.Struct):
                bulk.add(attempt, attempt.job.gateway, entry)
            elif attempt in bulk.waiting and isinstance(entry, Tokens):
                bulk.add(attempt, attempt.job.gateway, [entry])
            else:
                at_once.append((attempt, entry))
        for attempt in [a for a in bulk.waiting if a.member not in self.attempts]:
            del bulk.waiting[attempt]
        return at_once

    def _publish(
        self,
        worker: str,
        news: Iterable[tuple[Attempt, Entry]],
        owing_receipts: Collection[str],
        now: float,
    ) -> None:
        by_gateway: dict[str, list[Entry]] = defaultdict(list)
        for attempt, entry in news:
            if attempt.member not in self.attempts:
                continue
            job, kind = attempt.job, type(entry)
            entry.job, entry.attempt, entry.number = job.id, job.attempt, attempt.next_number
            attempt.next_number += kind is not Alive
            attempt.spoke_s = now
            by_gateway[job.gateway].append(entry)
            if attempt.trace:
                attempt.trace.note(entry)
            if attempt.account and isinstance(entry, Tokens):
                attempt.account.output_tokens += len(entry.ids)
            if entry.finish if isinstance(entry, Tokens) else kind in (Refused, HandedBack):
                self._release(attempt.member)

        unheard = self._unheard_since
        for gateway, entries in by_gateway.items():
            report = Report(worker, entries, wants_receipt=gateway in owing_receipts)
            if self._redis.publish(keys.gateway_channel(gateway), self._encode(report)):
                unheard.pop(gateway, None)
            elif now - unheard.setdefault(gateway, now) > _UNHEARD_S:
                log.warning("Gateway %s has gone; dropping its jobs.", gateway)
                del unheard[gateway]
                for attempt in list(self.attempts.values()):
                    if attempt.job.gateway == gateway:
                        self._release(attempt.member)

    def _note_live_jobs(self, attempts: list[Attempt]) -> None:
        if any(not attempt.job.idle for attempt in attempts):
            self._live_s = time.monotonic()

    def _write_card(self, card: Card) -> None:
        if self._clock_offset_s is None:
            self._set_clock(self._redis.time())
        self._note_live_jobs(list(self.attempts.values()))
        offset_s = self._clock_offset_s or 0
        card.written_s = time.monotonic() + offset_s
        card.live_s = self._live_s + offset_s if self._live_s else 0.0
        card.jobs = len(self.attempts)
        pipe: Any = self._redis.pipeline(transaction=False)
        pipe.hset(keys.cards(card.model), card.id, msgspec.msgpack.encode(card))
        pipe.sadd(keys.MODELS, card.model)
        pipe.hgetall(keys.cards(card.model)).hgetall(keys.adapter_orders(card.model))
        *_, stored, stored_orders, clock = pipe.time().execute()
        self._set_clock(clock)
        self.peers = [
            peer
            for peer in read_cards(stored)
            if peer.id != card.id and peer.takes_jobs and not peer.expired(card.written_s)
        ]
        # A removal from before this worker started does not overrule its flags.
        self.adapter_orders = {
            name: order
            for name, order in read_adapter_orders(stored_orders).items()
            if order.path or order.written_s > self._started_s + offset_s
        }

    def _set_clock(self, clock: Any) -> None:
        self._clock_offset_s = clock[0] + clock[1] / 1e6 - time.monotonic()


def _next_message(subscription: Any) -> Any:
    """None if the server answers nothing, not even a ping: then it is time to reconnect."""
    if message := subscription.get_message(timeout=2):
        return message
    subscription.ping()
    return subscription.get_message(timeout=2)
