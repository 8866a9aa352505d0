import asyncio
from contextlib import suppress

from headrace_queue.background import in_background


def test_a_loop_that_loses_a_cancel_still_ends():
    rounds = []

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        rounds.append("lost one")
        await asyncio.sleep(60)

    async def block():
        async with asyncio.timeout(10), in_background(stubborn()):
            await asyncio.sleep(0)

    asyncio.run(block())
    assert rounds == ["lost one"]
