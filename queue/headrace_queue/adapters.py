"""An operator's orders to add and remove LoRA adapters, which all of a model's workers follow."""

import secrets
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from redis.asyncio import Redis

from headrace_queue import keys

_REMOVAL_LIFE_S = 60


class AdapterOrder(Struct, frozen=True):
    """The latest for one name. An addition stands, so that later workers load the adapter too."""

    id: str
    path: str | None  # a folder or a hub id; None removes the adapter
    written_s: float  # by Redis's clock

    def expired(self, now_s: float) -> bool:
        return self.path is None and now_s - self.written_s > _REMOVAL_LIFE_S


async def order_adapter(redis: Redis, model: str, name: str, path: str | None) -> AdapterOrder:
    seconds, microseconds = await redis.time()
    order = AdapterOrder(secrets.token_hex(6), path, seconds + microseconds / 1e6)
    await redis.hset(keys.adapter_orders(model), name, msgspec.msgpack.encode(order))
    return order


def read_adapter_orders(stored: Mapping[bytes, bytes]) -> dict[str, AdapterOrder]:
    orders = {}
    for name, packed in stored.items():
        with suppress(msgspec.DecodeError):  # a later release's, perhaps
            orders[name.decode()] = msgspec.msgpack.decode(packed, type=AdapterOrder)
    return orders
