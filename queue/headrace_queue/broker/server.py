"""The broker's connections: logins, transactions, pub/sub and blocking pops."""

import asyncio
import hmac
import time
from collections import deque
from typing import cast

from headrace_queue.broker.data import Data
from headrace_queue.broker.resp import Parser, ProtocolError, Reply, encode

NAME = "headrace-broker"

_MOST_BEFORE_LOGIN = 4096
_MOST_BYTES = 512 << 20
_MOST_UNREAD = 32 << 20  # a subscriber that falls this far behind is cut off, as in Redis


class Broker:
    def __init__(self, password: str) -> None:
        self.password = password.encode()
        self.data = Data()
        self.subscribers: dict[bytes, set[Client]] = {}
        self.blocked: dict[Client, tuple[list[bytes], asyncio.TimerHandle]] = {}

    async def serve(self, port: int) -> None:
        loop = asyncio.get_running_loop()
        async with await loop.create_server(lambda: Client(self), "127.0.0.1", port):
            while True:
                await asyncio.sleep(1)
                self.data.forget_expired()

    def pop_first(self, queues: list[bytes]) -> Reply:
        return next(([q, *popped] for q in queues if (popped := self.data.do_zpopmin(q))), None)

    def wake_blocked(self) -> None:
        for client in list(self.blocked):
            if client in self.blocked and (popped := self.pop_first(self.blocked[client][0])):
                client.unblock(popped)


class Client(asyncio.Protocol):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._parser = Parser(_MOST_BEFORE_LOGIN)
        self._backlog: deque[list[bytes]] = deque()
        self._transaction: list[list[bytes]] | None = None
        self._channel: bytes | None = None
        self._logged_in = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if waiting := self._broker.blocked.pop(self, None):
            waiting[1].cancel()
        if self._channel is not None:
            self._broker.subscribers[self._channel].discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._backlog.extend(self._parser.feed(data))
        except ProtocolError as error:
            self.transport.write(encode(Exception(f"ERR Protocol error: {error}")))
            self.transport.close()
        else:
            self._work()

    def unblock(self, reply: Reply) -> None:
        self._broker.blocked.pop(self)[1].cancel()
        self.transport.write(encode(reply))
        self._work()

    def _work(self) -> None:
        replies, added = [], False
        while self._backlog and self not in self._broker.blocked:
            command = self._backlog.popleft()
            added |= command[0].upper() in (b"ZADD", b"EXEC")
            reply = self._run(command)
            if self not in self._broker.blocked:
                replies.append(encode(reply))
        self.transport.write(b"".join(replies))
        if added:
            self._broker.wake_blocked()

    def _run(self, command: list[bytes]) -> Reply:
        name = command[0].decode("latin-1").lower()
        if not self._logged_in and name != "auth":
            return Exception("NOAUTH Authentication required.")
        if self._transaction is not None and name != "exec":
            self._transaction.append(command)
            return "QUEUED"
        handler = getattr(self, f"do_{name}", None) or getattr(
            self._broker.data, f"do_{name}", None
        )
        if handler is None:
            return Exception(f"ERR unknown command {name!a}: this is {NAME}, not Redis")
        try:
            return cast(Reply, handler(*command[1:]))
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError):
            return Exception(f"ERR wrong arguments for {name!a}")

    def do_auth(self, *login: bytes) -> Reply:
        if not hmac.compare_digest(login[-1], self._broker.password):
            return Exception("WRONGPASS invalid username-password pair")
        self._logged_in, self._parser.most_bytes = True, _MOST_BYTES
        return "OK"

    def do_ping(self, message: bytes = b"") -> Reply:
        return "PONG" if self._channel is None else [b"pong", message]

    def do_client(self, *_: bytes) -> Reply:
        return "OK"

    def do_info(self, *_: bytes) -> Reply:
        return f"redis_version:6.2.0\r\nserver_name:{NAME}\r\n".encode()

    def do_time(self) -> Reply:
        return [b"%d" % part for part in divmod(time.time_ns() // 1000, 10**6)]

    def do_multi(self) -> Reply:
        self._transaction = []
        return "OK"

    def do_exec(self) -> Reply:
        commands, self._transaction = self._transaction or [], None
        return [self._run(command) for command in commands]

    def do_subscribe(self, channel: bytes) -> Reply:
        self._channel = channel
        self._broker.subscribers.setdefault(channel, set()).add(self)
        return [b"subscribe", channel, 1]

    def do_publish(self, channel: bytes, message: bytes) -> Reply:
        listeners = self._broker.subscribers.get(channel, ())
        for listener in listeners:
            listener.transport.write(encode([b"message", channel, message]))
            if listener.transport.get_write_buffer_size() > _MOST_UNREAD:
                listener.transport.abort()
        return len(listeners)

    def do_bzpopmin(self, *words: bytes) -> Reply:
        *queues, wait_s = words
        if (popped := self._broker.pop_first(queues)) is None:
            timer = asyncio.get_running_loop().call_later(float(wait_s) or 1e6, self.unblock, None)
            self._broker.blocked[self] = queues, timer
        return popped
