"""Loops that run for as long as a block does, and how to stop them."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any


@asynccontextmanager
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """If a loop fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = {group.create_task(loop) for loop in loops}
        try:
            yield
        finally:
            await stop(tasks)


async def stop(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Cancels them until they have ended.

    Before Python 3.12, a cancel is lost if it comes just as one of redis-py's waits ends.
    """
    running = set(tasks)
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=0.1)
