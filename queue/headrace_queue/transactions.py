"""Transactions for the paths that every request takes, where redis-py's pipelines cost too much."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import hiredis
import redis

from headrace_queue.connection import connect_async

Command = Any  # a tuple of words and numbers

_TIMEOUT_S = 2.5
_SURELY_FRESH_S = 0.05


class Transactions:
    """One task may use it. After a failure, the next transaction connects anew."""

    def __init__(self, url: str) -> None:
        self._client = connect_async(url)
        self._connection: Any = None
        self._used_s = 0.0

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        if not commands:
            return []
        packed = b"".join(map(hiredis.pack_command, [("MULTI",), *commands, ("EXEC",)]))
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if self._connection and await self._is_stale():
                    await self._disconnect()
                if self._connection is None:
                    self._connection = await self._client.connection_pool.get_connection()
                    self._connection.socket_timeout = None
                await self._connection.send_packed_command(packed, check_health=False)
                for _ in range(1 + len(commands)):
                    await self._connection.read_response()
                replies: list[Any] = await self._connection.read_response()
        except BaseException:
            await self._disconnect()
            raise
        self._used_s = time.monotonic()
        if failure := next((r for r in replies if isinstance(r, redis.RedisError)), None):
            raise failure
        return replies

    async def _is_stale(self) -> bool:
        """Whether Redis closed it while it lay unused."""
        if time.monotonic() - self._used_s < _SURELY_FRESH_S:
            return False
        try:
            await self._connection.send_command("PING", check_health=False)
            await self._connection.read_response()
        except redis.ConnectionError:
            return True
        return False

    async def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.disconnect(nowait=True)
            await self._client.connection_pool.release(connection)
