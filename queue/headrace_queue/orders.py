"""What an operator or a supervisor can ask of a pool."""

import msgspec
from redis.asyncio import Redis

from headrace_queue import keys
from headrace_queue.messages import Cordon, Drain

_WANTED_MS = 10_000  # a supervisor looks several times a second
_RETIRED_MS = 60_000  # and so does a gateway, unless it is cut off from Redis
_STARTING_MS = 2000  # by when the others see the worker in its offer


async def tell_worker(redis: Redis, worker: str, order: Drain | Cordon) -> bool:
    """Whether that worker was listening."""
    return bool(await redis.publish(keys.worker_channel(worker), msgspec.msgpack.encode(order)))


async def ask_to_load(redis: Redis, model: str) -> None:
    """One of the supervisors that offer the model takes the order."""
    await redis.set(keys.wanted(model), "1", px=_WANTED_MS)


async def claim_start(redis: Redis, model: str) -> bool:
    """Of the supervisors that see a request at the same moment, only one gets True."""
    return bool(await redis.set(keys.starting(model), "1", px=_STARTING_MS, nx=True))


async def retire(redis: Redis, model: str) -> None:
    """Makes every gateway forget a model that has no worker."""
    # The cards are those of workers that could not start.
    await redis.delete(keys.cards(model), keys.adapter_orders(model))
    await redis.set(keys.retired(model), "1", px=_RETIRED_MS)
