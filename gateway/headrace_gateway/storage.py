"""A gateway's access to stored data, and what it must say when that will not last."""

import logging
from typing import Any

from headrace_gateway.errors import ApiError
from headrace_gateway.settings import GatewaySettings
from headrace_queue.broker.server import NAME as BROKER
from headrace_queue.connection import connect_async
from headrace_queue.storage.store import Record, Store

log = logging.getLogger(__name__)

_NO_STORAGE = (
    "The built-in broker cannot keep files, batches or responses. Install redis-server or "
    "valkey-server and start Headrace again, or give --redis-url."
)
_NO_PERSISTENCE = (
    "This Redis has no append-only file, so files, batches and responses are lost if it restarts. "
    "Start it with --appendonly yes."
)


class Storage:
    """It has connections of its own, so that a large file never delays the queue."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.redis = connect_async(settings.redis_url, timeout_s=10)
        self.warning: str | None = None
        self._settings = settings

    @property
    def available(self) -> bool:
        return self.warning != _NO_STORAGE

    async def inspect(self) -> None:
        info = await self.redis.info()
        warning = None if info.get("aof_enabled") else _NO_PERSISTENCE
        warning = _NO_STORAGE if info.get("server_name") == BROKER else warning
        if warning and warning != self.warning:
            log.warning("%s", warning)
        self.warning = warning

    def of(self, owner: str) -> Store:
        if not self.available:
            raise ApiError(400, _NO_STORAGE, code="storage_unavailable")
        settings = self._settings
        return Store(self.redis, owner, settings.storage_cap_bytes, settings.retention_s)

    async def find(self, owner: str, kind: str, id: str, param: str | None = None) -> Record:
        if record := await self.of(owner).get(kind, id):
            return record
        message = f"This key has no {kind} {id[:100]!r}. It may have expired or been deleted."
        raise ApiError(404, message, param, f"{kind}_not_found")

    def with_warning(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"warning": self.warning} if self.warning else body


def page(items: list[Any], limit: int) -> dict[str, Any]:
    """`items` holds one more than `limit` if there are more."""
    ids = [item["id"] for item in items[:limit]] or [None]
    return {
        "object": "list",
        "data": items[:limit],
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": len(items) > limit,
    }
