"""A gateway's channel, kept open through whatever befalls Redis."""

import asyncio
from collections.abc import Callable

from headrace_queue.connection import REDIS_ERRORS, connect_async
from headrace_queue.outages import Outage

_MOST_UNANSWERED = 8  # pings are counted, not timed, so that a stalled gateway keeps its channel


class Subscription:
    def __init__(
        self, url: str, channel: str, outage: Outage, receive: Callable[[bytes], None]
    ) -> None:
        self.active = False
        self._url, self._channel, self._outage, self._receive = url, channel, outage, receive
        self._unanswered = 0
        self._patience: asyncio.Timeout | None = None

    def expect_echo(self) -> None:
        """Call before each ping. When too many have not come back, the channel is opened anew."""
        self._unanswered += 1
        if self._unanswered > _MOST_UNANSWERED and self._patience and not self._patience.expired():
            self._patience.reschedule(0)

    async def run(self) -> None:
        while True:
            self._unanswered = 0
            try:
                async with asyncio.timeout(None) as self._patience:
                    await self._listen()
            except REDIS_ERRORS as error:
                self._outage.began(error)
            finally:
                self.active, self._patience = False, None
            await asyncio.sleep(0.05)

    async def _listen(self) -> None:
        # redis-py's own PubSub resubscribes in silence, and costs more for each message.
        async with connect_async(self._url) as client:
            connection = await client.connection_pool.get_connection()
            await connection.send_command("SUBSCRIBE", self._channel)
            await connection.read_response()
            connection.socket_timeout = None
            self.active = True
            while True:
                _, _, data = await connection.read_response()
                self._unanswered = 0
                self._receive(data)
