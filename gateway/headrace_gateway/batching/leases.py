"""Finding batches that no gateway is running, and keeping the leases of those that this one is."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress

from headrace_gateway.batching.run import BatchRun
from headrace_gateway.state import Gateway
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.outages import diagnose
from headrace_queue.storage.batches import StoredBatch, active_batches
from headrace_queue.storage.store import NewerFormat, Store

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 8  # of one key's batches, on one gateway
_EVERY_S = 1.0


async def run_batches(gateway: Gateway) -> None:
    """A run that fails, as when Redis restarts, is simply started again from what is stored."""
    running: dict[str, asyncio.Task[None]] = {}
    try:
        while True:
            running = {id: task for id, task in running.items() if not task.done()}
            gateway.new_batch.clear()
            with suppress(*REDIS_ERRORS):
                await gateway.storage.inspect()
                if gateway.storage.available and not gateway.draining:
                    await _tend(gateway, running)
            with suppress(TimeoutError):
                async with asyncio.timeout(_EVERY_S):
                    await gateway.new_batch.wait()
    finally:
        for task in running.values():
            task.cancel()


async def _tend(gateway: Gateway, running: dict[str, asyncio.Task[None]]) -> None:
    by_owner: dict[str, list[str]] = defaultdict(list)
    for owner, id in await active_batches(gateway.storage.redis):
        by_owner[owner].append(id)
    for owner, ids in by_owner.items():
        store = gateway.storage.of(owner)
        cancelling = await StoredBatch.cancelling(store, ids)
        room = _MOST_AT_ONCE - sum(id in running for id in ids)
        for id in ids:
            # A batch that is being cancelled ends soon, so it need not wait for its turn.
            may_start = room > 0 or (id in cancelling and room > -_MOST_AT_ONCE)
            if id in running:
                if not await _hold(gateway, store, id):
                    running[id].cancel()
            elif may_start and (batch := await _hold(gateway, store, id)):
                running[id] = asyncio.create_task(_run(gateway, batch))
                room -= 1


async def _hold(gateway: Gateway, store: Store, id: str) -> StoredBatch | None:
    """The batch, if this gateway has its lease now."""
    try:
        batch = await StoredBatch.find(store, id)
    except NewerFormat:  # for an upgraded gateway to run
        return None
    if batch is None:
        await StoredBatch.retire(store, id)
        return None
    return batch if await batch.hold(gateway.dispatcher.id) else None


async def _run(gateway: Gateway, batch: StoredBatch) -> None:
    log.info("Running batch %s.", batch.id)
    try:
        await BatchRun(gateway, batch).to_its_end()
    except* REDIS_ERRORS as errors:
        log.warning(
            "Batch %s waits for Redis. %s", batch.id, diagnose(errors.exceptions[0]).message
        )
    except* Exception:
        log.exception("Batch %s met an error, and will be tried again.", batch.id)
