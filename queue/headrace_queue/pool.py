"""A gateway's view of the workers and queues, refreshed from Redis."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace
from redis.asyncio import Redis

from headrace_queue import keys
from headrace_queue.adapters import AdapterOrder, read_adapter_orders
from headrace_queue.cards import Card, load_bound, read_cards
from headrace_queue.offers import Offer, read_offers

log = logging.getLogger(__name__)

_SWEEP_EVERY_S = 5.0
_SWEEP_DEPTH = 256
_TENANT_LIFE_S = 60.0  # after its last job, so that workers wait only on lanes in use


@dataclass
class ServedModel:
    """A LoRA adapter is one too. It has its own queues, and those of its base's workers that hold
    it."""

    name: str
    remembered: bool = False  # so that an empty pool is a wait and no 404
    first_seen_s: float = field(default_factory=time.time)
    cards: list[Card] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    fingerprints: set[str] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    last_ready_s: float = 0.0
    tenants: list[str] = field(default_factory=list)  # those with names
    depths: dict[str, int] = field(default_factory=dict)  # by queue
    base: str | None = None  # if it is an adapter
    adapters: dict[str, "ServedModel"] = field(default_factory=dict)

    @property
    def scope(self) -> str:
        """What its queues are keyed by."""
        return keys.scope(self.base, self.name) if self.base else self.name

    @property
    def with_adapters(self) -> list["ServedModel"]:
        return [self, *self.adapters.values()]

    @property
    def queued(self) -> int:
        return self._depth(idle=False)

    @property
    def queued_idle(self) -> int:
        return self._depth(idle=True)

    @property
    def ready(self) -> list[Card]:
        return [card for card in self.cards if card.state == "ready"]

    @property
    def running(self) -> list[Card]:
        """The workers that are starting or ready."""
        return [card for card in self.cards if card.state != "failed"]

    @property
    def can_serve(self) -> bool:
        """Whether a worker would take a new request, or be started for it."""
        return any(c.takes_jobs for c in self.cards) or any(not o.error for o in self.offers)

    @property
    def failure(self) -> str | None:
        """Why no worker can start, if that is the latest news."""
        if self.running or self.can_serve:
            return None
        if self.offers:
            return self.offers[0].error
        if not self.cards:
            return None
        latest = max(self.cards, key=lambda card: card.written_s)
        return latest.error if latest.written_s > self.last_ready_s else None

    @property
    def note(self) -> str:
        """What a supervisor has to say of it, while it has no worker."""
        return "" if self.running else next((o.note for o in self.offers if o.note), "")

    def update(self, cards: list[Card], offers: list[Offer], now_s: float) -> None:
        self.cards = sorted((c for c in cards if not c.expired(now_s)), key=lambda c: c.id)
        self.offers = [o for o in offers if o.model == self.name and not o.expired(now_s)]
        sources: list[Card | Offer] = [*self.cards, *self.offers]
        if sources:
            self.aliases = {alias for source in sources for alias in source.aliases}
        if self.ready or self.offers:
            self.remembered = True
        for card in self.ready:
            self.fingerprints.add(card.fingerprint)
            self.last_ready_s = max(self.last_ready_s, card.written_s)

    def update_adapters(self, orders: Mapping[str, AdapterOrder], now_s: float) -> set[str]:
        """Follows `update`. Returns the names of those that were removed, and are gone."""
        added = {name for name, order in orders.items() if order.path}
        sources: list[Card | Offer] = [*self.running, *self.offers]
        present = added.union(*(source.adapters for source in sources))
        removed = orders.keys() - present
        self.adapters = {
            name: self.adapters.get(name) or ServedModel(name, base=self.name)
            for name in (present | self.adapters.keys()) - removed
        }
        for name, adapter in self.adapters.items():
            cards = [card.for_adapter(name) for card in self.cards if name in card.adapters]
            offers = [
                replace(offer, model=name, aliases=[])
                for offer in self.offers
                if name in offer.adapters or name in added
            ]
            adapter.update(cards, offers, now_s)
        return removed

    def queues(self, idle: bool) -> list[str]:
        lanes = [keys.lane(self.scope, tenant, idle) for tenant in ("", *self.tenants)]
        return lanes + [keys.resumed(self.scope, mark, idle) for mark in sorted(self.fingerprints)]

    def worker_for(self, affinity: bytes) -> Card | None:
        """Rendezvous hashing with a bound on load: the first of two that is not too busy."""
        ready = [card for card in self.cards if card.takes_jobs]
        if len(ready) < 2:
            return None
        bound = load_bound([card.jobs for card in ready])
        ready.sort(key=lambda card: blake2b(affinity + card.id.encode(), digest_size=8).digest())
        for card in ready[:2]:
            if card.jobs < min(bound, card.max_sequences):
                return card
        return None

    def _depth(self, idle: bool) -> int:
        """Its adapters' jobs count too, since they wait for the same workers."""
        return sum(m.depths.get(queue, 0) for m in self.with_adapters for queue in m.queues(idle))


class Pool:
    def __init__(self, redis: Redis, expected_models: Iterable[str] = ()) -> None:
        self.models = {name: ServedModel(name, remembered=True) for name in expected_models}
        self.retired: set[str] = set()  # until a worker or an offer brings one back
        self._redis = redis
        self._clock_offset_s = time.time() - time.monotonic()
        self._swept_s = 0.0
        self._hidden: set[str] = set()  # the scopes of adapters whose names mean something else

    def now_s(self) -> float:
        """Redis's clock."""
        return time.monotonic() + self._clock_offset_s

    @property
    def served(self) -> list[ServedModel]:
        """The models, and their adapters."""
        return [each for model in self.models.values() for each in model.with_adapters]

    def find(self, name: str) -> ServedModel | None:
        """A model by its own name; or else by an alias; or else an adapter."""
        if name in self.models:
            return self.models[name]
        aliased = next((model for model in self.models.values() if name in model.aliases), None)
        return aliased or self.find_adapter(name)

    def find_adapter(self, name: str) -> ServedModel | None:
        """Of several with this name, all gateways choose the same: the first by its base's name,
        and one that can be served before one that cannot."""
        found = [model.adapters[name] for model in self.models.values() if name in model.adapters]
        return min(found, key=lambda own: (not own.can_serve, own.base), default=None)

    def scope_of(self, name: str) -> str:
        served = self.find(name)
        return served.scope if served else name

    @property
    def names(self) -> list[str]:
        return sorted({name for m in self.served for name in (m.name, *m.aliases)})

    async def refresh(self) -> None:
        pipe: Any = self._redis.pipeline(transaction=False)
        members, stored_offers = await pipe.smembers(keys.MODELS).hgetall(keys.OFFERS).execute()
        listed, offers = {name.decode() for name in members}, list(read_offers(stored_offers))
        names = listed | set(self.models) | {offer.model for offer in offers}
        models = [self.models.get(name) or ServedModel(name) for name in names]
        served = [each for model in models for each in model.with_adapters]
        queues = [m.queues(idle=False) + m.queues(idle=True) for m in served]
        pipe.time()
        for model, own_queues in zip(served, queues, strict=True):
            pipe.zrange(keys.tenants(model.scope), 0, -1)
            pipe.zrange(keys.fingerprints(model.scope), 0, -1)
            for queue in own_queues:
                pipe.zcard(queue)
        for model in models:
            pipe.hgetall(keys.cards(model.name)).hgetall(keys.adapter_orders(model.name))
            pipe.exists(keys.retired(model.name))
        replies = iter(await pipe.execute())
        seconds, microseconds = next(replies)
        now_s = seconds + microseconds / 1e6
        self._clock_offset_s = now_s - time.monotonic()

        for model, own_queues in zip(served, queues, strict=True):
            model.tenants = [tenant.decode() for tenant in next(replies)]
            model.fingerprints.update(mark.decode() for mark in next(replies))
            model.depths = {queue: next(replies) for queue in own_queues}
        removed_adapters: set[str] = set()
        for model in models:
            cards, orders = list(read_cards(next(replies))), read_adapter_orders(next(replies))
            is_retired = next(replies)
            model.update(cards, offers, now_s)
            removed_adapters |= model.update_adapters(orders, now_s)
            if done := [name for name, order in orders.items() if order.expired(now_s)]:
                pipe.hdel(keys.adapter_orders(model.name), *done)
            if model.cards or model.offers:
                self.retired.discard(model.name)
                if is_retired:  # it has come back
                    pipe.delete(keys.retired(model.name))
            elif is_retired:
                self.retired.update(each.name for each in model.with_adapters)
            if dead := [card.id for card in cards if card.expired(now_s)]:
                pipe.hdel(keys.cards(model.name), *dead)
            if not model.cards and model.name in listed:
                pipe.srem(keys.MODELS, model.name)
        if lapsed := [offer.id for offer in offers if offer.expired(now_s)]:
            pipe.hdel(keys.OFFERS, *lapsed)
        self.models = {
            m.name: m for m in models if (m.remembered or m.cards) and m.name not in self.retired
        }
        self.retired = (self.retired | removed_adapters) - {each.name for each in self.served}
        self._warn_of_hidden_adapters()
        await pipe.execute()
        if now_s - self._swept_s > _SWEEP_EVERY_S:
            self._swept_s = now_s
            for model in self.served:
                await self._sweep(model)
                await self._retire_tenants(model, now_s)

    def _warn_of_hidden_adapters(self) -> None:
        for adapter in [each for each in self.served if each.base and each.can_serve]:
            found = self.find(adapter.name)
            if found and found is not adapter and adapter.scope not in self._hidden:
                self._hidden.add(adapter.scope)
                log.warning(
                    "The adapter %s of %s gets no requests, since that name also belongs to %s. "
                    "Give it another name.",
                    adapter.name,
                    adapter.base,
                    f"an adapter of {found.base}" if found.base else f"the model {found.name}",
                )

    async def _sweep(self, model: ServedModel) -> None:
        """Removes the members whose payloads have expired, which a dead gateway leaves behind."""
        pipe: Any = self._redis.pipeline(transaction=False)
        for queue in [queue for queue, depth in model.depths.items() if depth]:
            (members,) = await pipe.zrange(queue, 0, _SWEEP_DEPTH - 1).execute()
            for member in members:
                pipe.exists(keys.payload(model.scope, member.decode()))
            alive = await pipe.execute()
            orphans = [m for m, exists in zip(members, alive, strict=True) if not exists]
            if orphans:
                await self._redis.zrem(queue, *orphans)

    async def _retire_tenants(self, model: ServedModel, now_s: float) -> None:
        if not model.tenants:
            return
        # A lane that has not been counted yet may hold jobs.
        busy = {
            tenant: now_s
            for tenant in model.tenants
            for idle in (False, True)
            if model.depths.get(keys.lane(model.scope, tenant, idle), 1)
        }
        if busy:
            await self._redis.zadd(keys.tenants(model.scope), busy)
        await self._redis.zremrangebyscore(keys.tenants(model.scope), 0, now_s - _TENANT_LIFE_S)
