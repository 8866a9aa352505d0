"""A bound on the bytes that one key has on their way into a gateway."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace_gateway import limits
from headrace_gateway.errors import ApiError


class Arriving:
    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()  # by owner

    @contextmanager
    def counting(self, owner: str) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each chunk's size. They count until the block ends."""
        counted = 0

        def count(size: int) -> None:
            nonlocal counted
            counted += size
            self._bytes[owner] += size
            if self._bytes[owner] > limits.ARRIVING_BYTES:
                message = (
                    f"This key is sending over {limits.ARRIVING_BYTES:,} bytes of requests at "
                    "once. Try again shortly."
                )
                raise ApiError(429, message, code="rate_limit_exceeded")

        try:
            yield count
        finally:
            self._bytes[owner] -= counted
