"""A gateway's writes to the queue: in order, and batched into one round trip."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import redis

from headrace_queue import keys
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.flight import Flight
from headrace_queue.messages import Drop, Receipt
from headrace_queue.outages import Outage
from headrace_queue.payloads import Part, pack
from headrace_queue.pipeline import Command, Pipeline
from headrace_queue.pool import Pool

_RESERVED_TTL_MS = 5000
_MOST_BYTES_A_TRIP = 16 << 20  # so that a trip ends well within its timeout


@dataclass
class _Trip:
    commands: list[Command] = field(default_factory=list)
    readers: list[tuple[int, Callable[[Any], None]]] = field(default_factory=list)  # of replies
    parts: set[Part] = field(default_factory=set)
    tenants: set[tuple[str, str]] = field(default_factory=set)  # each after its scope
    drops: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    size: int = 0


class Outbox:
    """A write that fails is not repeated. A lost job falls silent and is queued again, and a lost
    drop is sent again when the worker next speaks.

    The writes are no transaction, since a full Redis refuses all of one, even what would free it.
    """

    def __init__(
        self,
        url: str,
        outage: Outage,
        pool: Pool,
        payload_ttl_s: float,
        on_depth: Callable[[Flight, int], None],
        on_refusal: Callable[[Flight, redis.ResponseError], None],
    ) -> None:
        self.payload_ttl_s = payload_ttl_s
        self._redis, self._outage, self._pool = Pipeline(url), outage, pool
        self._on_depth, self._on_refusal = on_depth, on_refusal
        self._ttl_ms = int(1000 * payload_ttl_s)
        self._trips: list[_Trip] = []
        self._encode = msgspec.msgpack.Encoder().encode
        self._pending = asyncio.Event()

    def enqueue(self, flights: Iterable[Flight]) -> None:
        trip = self._trip()
        for flight in flights:
            payload = pack(flight.job, flight.parts)
            values = {keys.payload(flight.scope, flight.member): payload}
            for part in set(flight.parts.values()) - trip.parts:
                trip.parts.add(part)
                values[part.key] = part.packed
            flight.trouble, flight.stored_bytes = None, sum(map(len, values.values()))
            trip.size += flight.stored_bytes
            for key, value in values.items():
                command = "SET", key, value, "PX", self._ttl_ms
                _add(trip, command, partial(self._check_stored, flight))
            self._list(trip, flight)

    def list_in_queue(self, flight: Flight) -> None:
        self._list(self._trip(), flight)

    def renew(self, flights: Iterable[Flight]) -> None:
        """Gives the payloads of jobs that still wait their whole lives again."""
        names = set()
        for flight in flights:
            names.add(keys.payload(flight.scope, flight.member))
            names.update(part.key for part in flight.parts.values())
        self._trip().commands += [("PEXPIRE", name, self._ttl_ms) for name in names]

    def withdraw(self, flight: Flight) -> None:
        """Ends the current attempt, wherever it is."""
        if flight.worker:
            self.drop(flight.worker, flight.member)
            return
        commands = self._trip().commands
        commands.append(("ZREM", flight.queue, flight.member))
        commands.append(("DEL", keys.payload(flight.scope, flight.member)))

    def delete_parts(self, parts: Iterable[Part]) -> None:
        self._trip().commands.append(("DEL", *(part.key for part in parts)))

    def drop(self, worker: str, member: str) -> None:
        self._trip().drops[worker].add(member)

    def send_receipt(self, worker: str, gateway: str) -> None:
        command = "PUBLISH", keys.worker_channel(worker), self._encode(Receipt(gateway))
        self._trip().commands.append(command)

    async def run(self) -> None:
        while True:
            await self._pending.wait()
            self._pending.clear()
            while self._trips:
                await self._make(self._trips.pop(0))

    def _trip(self) -> _Trip:
        if not self._trips or self._trips[-1].size > _MOST_BYTES_A_TRIP:
            self._trips.append(_Trip())
        self._pending.set()
        return self._trips[-1]

    def _list(self, trip: _Trip, flight: Flight) -> None:
        job = flight.job
        command = "ZADD", flight.queue, flight.score, flight.member
        _add(trip, command, partial(self._check_stored, flight))
        if job.tenant:
            trip.tenants.add((flight.scope, job.tenant))
        if flight.reserved:
            trip.commands.append(("PEXPIRE", flight.queue, _RESERVED_TTL_MS))
        elif job.delivered:  # so that its queue is counted even by those who never saw its worker
            key = keys.fingerprints(flight.scope)
            trip.commands += [("ZADD", key, 0, flight.fingerprint), ("PEXPIRE", key, self._ttl_ms)]
        elif job.attempt == 1 and not job.idle:
            _add(trip, ("ZCARD", flight.queue), partial(self._check_depth, flight))

    async def _make(self, trip: _Trip) -> None:
        for scope, tenant in trip.tenants:
            command = "ZADD", keys.tenants(scope), self._pool.now_s(), tenant
            _add(trip, command, partial(self._announce_tenant, scope))
        for worker, members in trip.drops.items():
            order = self._encode(Drop(list(members)))
            trip.commands.append(("PUBLISH", keys.worker_channel(worker), order))
        try:
            replies = await self._redis.run(trip.commands)
        except REDIS_ERRORS as error:
            self._outage.began(error)
            return
        for index, read in trip.readers:
            read(replies[index])

    def _check_stored(self, flight: Flight, reply: object) -> None:
        if isinstance(reply, redis.ResponseError):
            self._on_refusal(flight, reply)

    def _check_depth(self, flight: Flight, reply: object) -> None:
        if isinstance(reply, int):
            self._on_depth(flight, reply)

    def _announce_tenant(self, scope: str, added: object) -> None:
        """Workers wait only on the lanes that they know of, so a new one must wake them."""
        if added != 1:
            return
        for card in [c for model in self._pool.served if model.scope == scope for c in model.ready]:
            queue = keys.reserved(scope, card.id)
            wake = [("ZADD", queue, 0, keys.WAKE), ("PEXPIRE", queue, _RESERVED_TTL_MS)]
            self._trip().commands += wake


def _add(trip: _Trip, command: Command, read_reply: Callable[[Any], None]) -> None:
    trip.readers.append((len(trip.commands), read_reply))
    trip.commands.append(command)
