"""A gateway's view of the workers and queues, refreshed from Redis."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from typing import Any

from redis.asyncio import Redis

from headrace_queue import keys
from headrace_queue.cards import Card, load_bound, read_cards

_SWEEP_EVERY_S = 5.0
_SWEEP_DEPTH = 256


@dataclass
class ServedModel:
    name: str
    remembered: bool = False  # so that an empty pool is a wait and no 404
    first_seen_s: float = field(default_factory=time.time)
    cards: list[Card] = field(default_factory=list)
    fingerprints: set[str] = field(default_factory=set)
    last_ready_s: float = 0.0
    queued: int = 0
    queued_idle: int = 0

    @property
    def ready(self) -> list[Card]:
        return [card for card in self.cards if card.state == "ready"]

    @property
    def failure(self) -> str | None:
        """Why no worker can start, if that is the latest news."""
        if not self.cards or any(card.state != "failed" for card in self.cards):
            return None
        latest = max(self.cards, key=lambda card: card.written_s)
        return latest.error if latest.written_s > self.last_ready_s else None

    def queues(self, idle: bool) -> list[str]:
        return [keys.shared(self.name, idle, mark) for mark in (None, *sorted(self.fingerprints))]

    def worker_for(self, affinity: bytes) -> Card | None:
        """Rendezvous hashing with a bound on load: the first of two that is not too busy."""
        ready = self.ready
        if len(ready) < 2:
            return None
        bound = load_bound([card.jobs for card in ready])
        ready.sort(key=lambda card: blake2b(affinity + card.id.encode(), digest_size=8).digest())
        for card in ready[:2]:
            if card.jobs < min(bound, card.max_sequences):
                return card
        return None


class Pool:
    def __init__(self, redis: Redis, expected_models: Iterable[str] = ()) -> None:
        self.models = {name: ServedModel(name, remembered=True) for name in expected_models}
        self._redis = redis
        self._clock_offset_s = time.time() - time.monotonic()
        self._swept_s = 0.0

    def now_s(self) -> float:
        """Redis's clock."""
        return time.monotonic() + self._clock_offset_s

    async def refresh(self) -> None:
        pipe: Any = self._redis.pipeline(transaction=False)
        listed = {name.decode() for name in (await pipe.smembers(keys.MODELS).execute())[0]}
        models = [self.models.get(name) or ServedModel(name) for name in listed | set(self.models)]
        pipe.time()
        for model in models:
            pipe.hgetall(keys.cards(model.name))
            for queue in model.queues(idle=False) + model.queues(idle=True):
                pipe.zcard(queue)
        replies = iter(await pipe.execute())
        seconds, microseconds = next(replies)
        now_s = seconds + microseconds / 1e6
        self._clock_offset_s = now_s - time.monotonic()

        for model in models:
            cards, lanes = list(read_cards(next(replies))), 1 + len(model.fingerprints)
            model.queued, model.queued_idle = (
                sum(islice(replies, lanes)),
                sum(islice(replies, lanes)),
            )
            model.cards = sorted((c for c in cards if not c.expired(now_s)), key=lambda c: c.id)
            for card in model.ready:
                model.remembered = True
                model.fingerprints.add(card.fingerprint)
                model.last_ready_s = max(model.last_ready_s, card.written_s)
            if dead := [card.id for card in cards if card.expired(now_s)]:
                pipe.hdel(keys.cards(model.name), *dead)
            if not model.cards and model.name in listed:
                pipe.srem(keys.MODELS, model.name)
        self.models = {m.name: m for m in models if m.remembered or m.cards}
        await pipe.execute()
        if now_s - self._swept_s > _SWEEP_EVERY_S:
            self._swept_s = now_s
            await self._sweep()

    async def _sweep(self) -> None:
        """Removes the members whose payloads have expired, which a dead gateway leaves behind."""
        pipe: Any = self._redis.pipeline(transaction=False)
        for model in [m for m in self.models.values() if m.queued or m.queued_idle]:
            for queue in model.queues(idle=False) + model.queues(idle=True):
                (members,) = await pipe.zrange(queue, 0, _SWEEP_DEPTH - 1).execute()
                for member in members:
                    pipe.exists(keys.payload(model.name, member.decode()))
                alive = await pipe.execute()
                if orphans := [m for m, exists in zip(members, alive, strict=True) if not exists]:
                    await self._redis.zrem(queue, *orphans)
