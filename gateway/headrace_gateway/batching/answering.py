"""Answering the lines of a batch, exactly as their routes would."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import Any

from headrace_gateway.api.chat import plan_chat
from headrace_gateway.api.completions import plan_completion
from headrace_gateway.api.embeddings import plan_embeddings
from headrace_gateway.batching.lines import Line
from headrace_gateway.errors import ApiError, unsupported
from headrace_gateway.fetching import fetch_images
from headrace_gateway.generation import Generation
from headrace_gateway.reply import Plan, encode
from headrace_gateway.responses.routes import plan_response
from headrace_gateway.state import Gateway
from headrace_queue.storage.batches import Result
from headrace_queue.storage.usage import Use

# The window of lines that are queued or running. One that is long, or is several jobs, counts for
# more than one.
WINDOW_LINES = 512
_LINE_BYTES = 64 << 10
_FETCHING_LINES = 8  # their images, at the largest, are within a key's ARRIVING_BYTES

_PLANNERS = {
    "/v1/chat/completions": plan_chat,
    "/v1/completions": plan_completion,
    "/v1/embeddings": plan_embeddings,
}


def result(
    custom_id: str, response: dict[str, Any] | None = None, error: dict[str, str] | None = None
) -> bytes:
    id = f"batch_req_{secrets.token_hex(12)}"
    return encode({"id": id, "custom_id": custom_id, "response": response, "error": error}) + b"\n"


def outcome(custom_id: str, status: int, body: object, use: Use | None = None) -> Result:
    response = {"status_code": status, "request_id": f"req_{secrets.token_hex(12)}", "body": body}
    return Result("completed" if status == 200 else "failed", result(custom_id, response), use)


async def answer_lines(
    gateway: Gateway,
    owner: str,
    models: Mapping[str, str],
    lines: AsyncIterator[tuple[int, Line]],
    record: Callable[[tuple[int, Result]], None],
    window_lines: int = WINDOW_LINES,
) -> None:
    """Each result is recorded with its line's index, as soon as it is ready."""
    window, fetching = asyncio.Semaphore(window_lines), asyncio.Semaphore(_FETCHING_LINES)
    entering = asyncio.Lock()  # or several lines could each hold a part of the places they need

    async def one(index: int, line: Line, plan: Plan) -> None:
        try:
            await _fetch_patiently(gateway, owner, plan)
            size = max(len(line.body), sum(len(image.data) for image in plan.order.images))
            places = min(plan.order.jobs + size // _LINE_BYTES, window_lines)
            async with entering:
                for _ in range(places):
                    await window.acquire()
        except ApiError as error:
            record((index, outcome(line.custom_id, error.status_code, error.body)))
            return
        finally:
            fetching.release()
        record((index, await answer(gateway, owner, line.custom_id, plan)))
        for _ in range(places):
            window.release()

    async with asyncio.TaskGroup() as running:
        async for index, line in lines:
            await asyncio.sleep(0)  # live streams share this loop
            try:
                plan = await plan_line(gateway, owner, line.endpoint, models, line.body)
            except ApiError as error:
                record((index, outcome(line.custom_id, error.status_code, error.body)))
                continue
            await fetching.acquire()
            running.create_task(one(index, line, plan))


async def plan_line(
    gateway: Gateway, owner: str, endpoint: str, models: Mapping[str, str], body: bytes
) -> Plan:
    if endpoint in _PLANNERS:
        plan = await gateway.parsers.run(owner, _PLANNERS[endpoint], body)
    else:
        plan = await plan_response(body, gateway, owner)
    if plan.streamer:
        raise unsupported("stream", "A batch's results come in a file.")
    if plan.order.model not in models:
        message = f"The model {plan.order.model[:200]!r} is not served here, or not to this key."
        raise ApiError(404, message, "model", "model_not_found")
    # A gateway knows an alias only once it has seen a worker, and the line may wait for one.
    return replace(plan, order=replace(plan.order, model=models[plan.order.model]))


async def _fetch_patiently(gateway: Gateway, owner: str, plan: Plan) -> None:
    """A 429 says only that the key has too much else arriving just now."""
    while True:
        try:
            return await fetch_images(plan.order, gateway, owner)
        except ApiError as error:
            if error.status_code != 429:
                raise
        await asyncio.sleep(1)


async def answer(gateway: Gateway, owner: str, custom_id: str, plan: Plan) -> Result:
    """A pool that is down only makes it wait. Its usage is counted when its result is stored."""
    while True:
        caller = gateway.access.named(owner)
        try:
            with Generation(plan.order, gateway, caller, idle=True, counted=False) as generation:
                choices = await generation.choices()
        except ApiError as error:
            if error.status_code != 503:
                return outcome(custom_id, error.status_code, error.body)
            await asyncio.sleep(1)
        else:
            body = await plan.presenter.whole(choices, generation.usage)
            return outcome(custom_id, 200, body, generation.use)
