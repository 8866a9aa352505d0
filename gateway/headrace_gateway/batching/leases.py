"""Finding batches that no gateway is running, and keeping the leases of those that this one is."""

import asyncio
import logging
from contextlib import suppress

from headrace_gateway.batching.run import BatchRun
from headrace_gateway.state import Gateway
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.storage.batches import StoredBatch, active_batches
from headrace_queue.storage.store import NewerFormat

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 8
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
    for owner, id in await active_batches(gateway.storage.redis):
        store = gateway.storage.of(owner)
        try:
            batch = await StoredBatch.find(store, id)
        except NewerFormat:  # for an upgraded gateway to run
            continue
        if batch is None:
            await StoredBatch.retire(store, id)
        elif id in running:
            if not await batch.hold(gateway.dispatcher.id):
                running[id].cancel()
        else:
            has_room = (
                len(running) < _MOST_AT_ONCE or (await batch.state()).get("status") == "cancelling"
            )
            if has_room and await batch.hold(gateway.dispatcher.id):
                running[id] = asyncio.create_task(_run(gateway, batch))


async def _run(gateway: Gateway, batch: StoredBatch) -> None:
    log.info("Running batch %s.", batch.id)
    try:
        await BatchRun(gateway, batch).to_its_end()
    except* REDIS_ERRORS as errors:
        log.warning("Batch %s waits for Redis: %s", batch.id, errors.exceptions[0])
    except* Exception:
        log.exception("Batch %s met an error, and will be tried again.", batch.id)
