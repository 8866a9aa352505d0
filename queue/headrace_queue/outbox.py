"""A gateway's writes to the queue: in order, and batched into one round trip."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

import msgspec

from headrace_queue import keys
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.flight import Flight
from headrace_queue.messages import Drop
from headrace_queue.outages import Outage
from headrace_queue.transactions import Command, Transactions

_RESERVED_TTL_MS = 5000


class Outbox:
    """A write that fails is not repeated. A lost job falls silent and is queued again, and a lost
    drop is sent again when the worker next speaks."""

    def __init__(
        self,
        url: str,
        outage: Outage,
        payload_ttl_s: float,
        on_depth: Callable[[Flight, int], None],
    ) -> None:
        self._redis, self._outage, self._on_depth = Transactions(url), outage, on_depth
        self._payload_ttl_ms = int(1000 * payload_ttl_s)
        self._commands: list[Command] = []
        self._depth_checks: list[tuple[int, Flight]] = []
        self._drops: dict[str, set[str]] = defaultdict(set)
        self._encode = msgspec.msgpack.Encoder().encode
        self._pending = asyncio.Event()

    def enqueue(self, flight: Flight) -> None:
        key = keys.payload(flight.model, flight.member)
        self._commands.append(("SET", key, self._encode(flight.job), "PX", self._payload_ttl_ms))
        self.list_in_queue(flight)

    def list_in_queue(self, flight: Flight) -> None:
        self._commands.append(("ZADD", flight.queue, flight.score, flight.member))
        if flight.reserved:
            self._commands.append(("PEXPIRE", flight.queue, _RESERVED_TTL_MS))
        elif flight.job.attempt == 1 and not flight.job.idle:
            self._depth_checks.append((len(self._commands), flight))
            self._commands.append(("ZCARD", flight.queue))
        self._pending.set()

    def withdraw(self, flight: Flight) -> None:
        """Ends the current attempt, wherever it is."""
        if flight.worker:
            self.drop(flight.worker, flight.member)
            return
        self._commands.append(("ZREM", flight.queue, flight.member))
        self._commands.append(("DEL", keys.payload(flight.model, flight.member)))
        self._pending.set()

    def drop(self, worker: str, member: str) -> None:
        self._drops[worker].add(member)
        self._pending.set()

    async def run(self) -> None:
        while True:
            await self._pending.wait()
            await self._flush()

    async def _flush(self) -> None:
        self._pending.clear()
        commands = self._commands
        for worker, members in self._drops.items():
            commands.append(
                ("PUBLISH", keys.worker_channel(worker), self._encode(Drop(list(members))))
            )
        checks, self._depth_checks, self._commands = self._depth_checks, [], []
        self._drops.clear()
        try:
            replies = await self._redis.run(commands)
        except REDIS_ERRORS as error:
            self._outage.began(error)
            return
        for index, flight in checks:
            self._on_depth(flight, replies[index])
