"""RESP2, the protocol of Redis: commands in, replies out."""

from collections.abc import Iterator, Sequence

Reply = bytes | str | int | float | Exception | Sequence["Reply"] | None
"""A str is a status such as OK, and a float goes as text."""

_LONGEST_HEADER = 16


class ProtocolError(Exception):
    pass


class Parser:
    """Takes bytes as they come, and yields each command when it is whole."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes  # in one argument, and arguments in one command
        self._buffer = bytearray()
        self._command: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> Iterator[list[bytes]]:
        self._buffer += data
        while header := self._header(b"$" if self._missing else b"*"):
            size, start = header
            if not self._missing:
                self._missing = size
                del self._buffer[:start]
                continue
            if len(self._buffer) < start + size + 2:
                return
            if self._buffer[start + size : start + size + 2] != b"\r\n":
                raise ProtocolError("an argument is longer than its header says")
            self._command.append(bytes(self._buffer[start : start + size]))
            del self._buffer[: start + size + 2]
            self._missing -= 1
            if not self._missing:
                command, self._command = self._command, []
                yield command

    def _header(self, mark: bytes) -> tuple[int, int] | None:
        end = self._buffer.find(b"\r\n", 0, _LONGEST_HEADER)
        if end < 0 and len(self._buffer) < _LONGEST_HEADER:
            return None
        digits = self._buffer[1:end]
        if end < 0 or not self._buffer.startswith(mark) or not digits.isdigit():
            raise ProtocolError(f"expected {mark.decode()} and a length")
        if int(digits) > self.most_bytes:
            raise ProtocolError(f"a length is over {self.most_bytes}")
        return int(digits), end + 2


def encode(reply: Reply) -> bytes:
    if isinstance(reply, bytes):
        return b"$%d\r\n%b\r\n" % (len(reply), reply)
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    if isinstance(reply, float):
        return encode(repr(reply).encode())
    if isinstance(reply, str):
        return f"+{reply}\r\n".encode()
    if isinstance(reply, Exception):
        return f"-{' '.join(str(reply).split())}\r\n".encode()
    if reply is None:
        return b"$-1\r\n"
    return b"*%d\r\n%b" % (len(reply), b"".join(map(encode, reply)))
