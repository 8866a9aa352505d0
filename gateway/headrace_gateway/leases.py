"""Finding the batches and background responses that no gateway is running, and keeping the leases
of those that this one is."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from headrace_gateway.batching.run import BatchRun
from headrace_gateway.responses import background
from headrace_gateway.state import Gateway
from headrace_gateway.storage import Work
from headrace_queue.background import in_background, stop
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.storage.batches import StoredBatch, active_batches
from headrace_queue.storage.responses import StoredResponse, active_responses
from headrace_queue.storage.store import NewerFormat, Store

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 8  # of one key's batches, on one gateway
_EVERY_S = 1.0
_HAND_OVER_S = 2.0


@asynccontextmanager
async def holding_leases(gateway: Gateway) -> AsyncIterator[None]:
    """Runs stored work for as long as the block does, and then hands it on."""
    async with in_background(_tend_forever(gateway)):
        yield
    await _hand_over(gateway)


async def _tend_forever(gateway: Gateway) -> None:
    """A run that fails, as when Redis restarts, is simply started again from what is stored."""
    while True:
        gateway.new_batch.clear()
        with suppress(*REDIS_ERRORS):
            await gateway.storage.inspect()
            if gateway.storage.available:
                await _tend(gateway)
        with suppress(TimeoutError):
            async with asyncio.timeout(_EVERY_S):
                await gateway.new_batch.wait()


async def _tend(gateway: Gateway) -> None:
    """A draining gateway goes on with what it has, since it may be the only one."""
    storage = gateway.storage
    running = dict(storage.runs)  # before the lists are read, which a later run may be missing from
    active = [Work("batch", *pair) for pair in await active_batches(storage.redis)]
    active += [Work("response", *pair) for pair in await active_responses(storage.redis)]

    for (kind, owner), ids in _grouped(work for work in active if work in running).items():
        for id in await storage.of(owner).hold(kind, ids, gateway.dispatcher.id):
            del running[Work(kind, owner, id)]
    for task in running.values():  # it has ended elsewhere, or another gateway has its lease
        task.cancel()

    if not gateway.draining:
        for (kind, owner), ids in _grouped(w for w in active if w not in storage.runs).items():
            take = _take_batches if kind == "batch" else _take_responses
            await take(gateway, storage.of(owner), ids)


async def _take_responses(gateway: Gateway, store: Store, ids: list[str]) -> None:
    for id in await store.hold("response", ids, gateway.dispatcher.id):
        try:
            await store.get_json("response", id)
        except NewerFormat:  # for an upgraded gateway to run
            await store.release("response", [id], gateway.dispatcher.id)
        else:
            background.start(gateway, StoredResponse(store, id))


async def _take_batches(gateway: Gateway, store: Store, ids: list[str]) -> None:
    cancelling = await StoredBatch.cancelling(store, ids)
    room = _MOST_AT_ONCE - len(_grouped(gateway.storage.runs)["batch", store.owner])
    for id in ids:
        # A batch that is being cancelled ends soon, so it need not wait for its turn.
        may_start = room > 0 or (id in cancelling and room > -_MOST_AT_ONCE)
        batch = await _hold_batch(gateway, store, id) if may_start else None
        if batch:
            log.info("Running batch %s.", id)
            run = BatchRun(gateway, batch)
            gateway.storage.start(Work("batch", store.owner, id), run.to_its_end)
            room -= 1


async def _hold_batch(gateway: Gateway, store: Store, id: str) -> StoredBatch | None:
    """The batch, if this gateway has its lease now."""
    try:
        batch = await StoredBatch.find(store, id)
    except NewerFormat:  # for an upgraded gateway to run
        return None
    if batch is None:
        await StoredBatch.retire(store, id)
        return None
    return batch if await store.hold("batch", [id], gateway.dispatcher.id) else None


async def _hand_over(gateway: Gateway) -> None:
    """Gives up the leases, so that other gateways need not wait for them to run out."""
    storage = gateway.storage
    runs = dict(storage.runs)  # each takes itself off as it ends
    with suppress(TimeoutError, *REDIS_ERRORS):
        async with asyncio.timeout(_HAND_OVER_S):
            await stop(runs.values())  # first, since a run's write would take its lease again
            for (kind, owner), ids in _grouped(runs).items():
                await storage.of(owner).release(kind, ids, gateway.dispatcher.id)


def _grouped(works: Iterable[Work]) -> defaultdict[tuple[str, str], list[str]]:
    """Their ids, by kind and owner."""
    groups = defaultdict[tuple[str, str], list[str]](list)
    for kind, owner, id in works:
        groups[kind, owner].append(id)
    return groups
