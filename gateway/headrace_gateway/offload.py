"""Keeping slow work off the event loop, which every stream shares."""

import asyncio
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from headrace_gateway.errors import ApiError
from headrace_queue.sandbox import Budget, Overrun, Sandbox

T = TypeVar("T")
U = TypeVar("U")

INLINE_BYTES = 64 << 10  # the worst such body takes about 10 ms
BUDGET = Budget(cpu_s=10, memory_bytes=2 << 30)

_CHILDREN = 3
_LOGPROBS_A_TURN = 256


class Parsers:
    """Small inputs are parsed on the loop, and large ones in a sandbox."""

    def __init__(self) -> None:
        self._sandbox: Sandbox[Any] = Sandbox(operator.call, ApiError, BUDGET, _CHILDREN)

    async def run(self, owner: str, parse: Callable[..., T], *arguments: bytes | str) -> T:
        """`parse` and its result must be picklable, and the result quick to unpickle."""
        if sum(map(len, arguments)) <= INLINE_BYTES:
            return parse(*arguments)
        try:
            parsed: T = await asyncio.wrap_future(self._sandbox.submit(owner, parse, *arguments))
        except Overrun as error:
            message = f"Reading the body {error}. Send less at once."
            raise ApiError(400, message, code="too_complex") from error
        return parsed


async def in_turns(
    render: Callable[[T], U], items: Iterable[T], each_turn: int = _LOGPROBS_A_TURN
) -> list[U]:
    """Like `map`, but other tasks run meanwhile."""
    rendered = []
    for item in items:
        rendered.append(render(item))
        if len(rendered) % each_turn == 0:
            await asyncio.sleep(0)
    return rendered
