"""Running a background response, on whichever gateway holds its lease.

Clients see only what its log holds. So the next holder resumes the job from the tokens in the log,
just as one gateway does when a worker dies.
"""

import asyncio
import logging
import random
from dataclasses import replace
from functools import partial

from fastapi import Request

from headrace_gateway import limits
from headrace_gateway.errors import ApiError, as_api_error
from headrace_gateway.fetching import fetch_images
from headrace_gateway.generation import Generation, Order
from headrace_gateway.keyfile import Caller
from headrace_gateway.reply import admit
from headrace_gateway.responses.builder import ResponseBuilder
from headrace_gateway.responses.progress import Progress, Step, begin
from headrace_gateway.state import Gateway
from headrace_gateway.storage import Work
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.messages import Tokens
from headrace_queue.storage.responses import WINDOW_S, StoredResponse, has_active

log = logging.getLogger(__name__)

_PASSING = 429, 503  # the statuses of faults that may pass
_WRITE_EVERY_S = 0.05
_QUEUE_AGAIN_S, _LONGEST_PAUSE_S = 1.0, 30.0


async def submit(
    request: Request, order: Order, builder: ResponseBuilder, conversation: bytes
) -> StoredResponse:
    """Stores it and starts it. It does not wait for a worker."""
    gateway, caller = Gateway.of(request), request.state.caller
    storage = gateway.storage
    stored = StoredResponse(storage.of(caller.name), builder.response["id"])
    model = await gateway.find_model(order.model, caller)
    await gateway.await_redis()
    if await has_active(stored.store, limits.OPEN_RESPONSES):
        message = (
            f"This key has {limits.OPEN_RESPONSES:,} background responses that have not ended. "
            "Let some end, or cancel them."
        )
        raise ApiError(429, message, code="rate_limit_exceeded")
    storage.check_room(2 * len(conversation))  # in its record, and as its prompt
    if storage.warning:
        builder.warn(storage.warning)
    try:
        await admit(gateway, caller, request.scope, stored.id)
        await fetch_images(order, gateway, caller.name)
        named = replace(order, model=model.name)  # the next holder may not know an alias
        await begin(stored, gateway.dispatcher.id, named, builder, conversation)
    except BaseException:
        gateway.quotas.release(caller.name, stored.id)
        raise
    start(gateway, stored)
    return stored


def start(gateway: Gateway, stored: StoredResponse) -> None:
    """This gateway must have its lease. It counts as an open request of its key while it runs."""
    caller = gateway.access.named(stored.store.owner)
    gateway.quotas.adopt(caller.name, caller.quota, stored.id)
    work = Work("response", caller.name, stored.id)
    task = gateway.storage.start(work, partial(_run, gateway, caller, stored))
    task.add_done_callback(lambda _: gateway.quotas.release(caller.name, stored.id))


async def cancel(gateway: Gateway, stored: StoredResponse) -> None:
    """Ends it from here, since its holder may be dead. A live holder then drops its job."""
    await stored.refuse_steps()
    progress = await Progress.replay(stored)
    if progress and await progress.cancel():
        caller = gateway.access.named(stored.store.owner)
        gateway.quotas.adopt(caller.name, caller.quota, stored.id)
        await _free_place(gateway, caller, stored)


async def _run(gateway: Gateway, caller: Caller, stored: StoredResponse) -> None:
    """If this returns or fails before the response has ended, it is run again from the log."""
    pause_s = _QUEUE_AGAIN_S
    while progress := await Progress.replay(stored):
        if progress.state.cancelled:  # by a gateway that may have died before it wrote the end
            await progress.cancel()
            return
        try:
            await _generate(gateway, caller, progress)
        except REDIS_ERRORS:
            raise
        except Exception as error:
            failure = as_api_error(error)
            if _is_worth_waiting(gateway, failure, progress):
                await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
                # A full queue refuses at once, and each try reads the whole conversation again.
                is_full = failure.code == "queue_full"
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if is_full else _QUEUE_AGAIN_S
                continue
            if failure.status_code in _PASSING and progress.age_s >= WINDOW_S:
                message = f"This response has waited {WINDOW_S // 3600} hours. {failure.detail}"
                failure = ApiError(failure.status_code, message, code=failure.code)
            trace = error if failure.status_code == 500 and failure is not error else None
            log.warning("Response %s fails. %s", stored.id, failure.detail, exc_info=trace)
            await _fail(gateway, caller, stored, failure)
        return
    await stored.retire()


async def _generate(gateway: Gateway, caller: Caller, progress: Progress) -> None:
    order, stored, holder = progress.order, progress.stored, gateway.dispatcher.id
    resumption = progress.resumption
    if resumption:
        log.info("Response %s resumes after %d tokens.", stored.id, len(resumption.delivered))
    generation = Generation(
        replace(order, head_start_s=order.head_start_s + progress.age_s),  # it keeps its place
        gateway,
        caller,
        streamed=True,
        counted=False,  # the write that ends the response counts it
        resumption=resumption,
    )

    def step(entries: list[Tokens]) -> Step:
        prompt_tokens = generation.usage.prompt_tokens or progress.prompt_tokens
        return Step(generation.fingerprint, prompt_tokens, entries)

    with generation:
        await generation.accepted()
        if not await progress.advance(holder, step([])):
            return
        async for batch in generation.batches():
            entries = [entry for _, entry in batch]
            if entries[-1].finish:
                await _free_place(gateway, caller, stored)
                await progress.finish(step(entries))
                return
            await _await_room(gateway, progress)
            if not await progress.advance(holder, step(entries)):
                return
            await asyncio.sleep(_WRITE_EVERY_S)


async def _await_room(gateway: Gateway, progress: Progress) -> None:
    """Redis may be full of other keys' work, which will pass."""
    while not gateway.storage.has_room() and progress.age_s < WINDOW_S:
        await asyncio.sleep(_QUEUE_AGAIN_S)
    gateway.storage.check_room()


def _is_worth_waiting(gateway: Gateway, failure: ApiError, progress: Progress) -> bool:
    """A pool that is busy or down only delays it. Weights that were replaced will not return."""
    model, resumption = gateway.dispatcher.pool.find(progress.order.model), progress.resumption
    served = {card.fingerprint for card in model.ready} if model else set()
    was_replaced = resumption and served and resumption.fingerprint not in served
    if failure.code == "worker_cannot_start" or (failure.code == "queue_timeout" and was_replaced):
        return False
    return failure.status_code in _PASSING and progress.age_s < WINDOW_S


async def _fail(gateway: Gateway, caller: Caller, stored: StoredResponse, error: ApiError) -> None:
    """It ends with what its log holds, which may be less than this gateway has heard."""
    progress = await Progress.replay(stored)
    await _free_place(gateway, caller, stored)
    if progress:
        await progress.fail(error)


async def _free_place(gateway: Gateway, caller: Caller, stored: StoredResponse) -> None:
    """Before its client hears of the end, since the next request may go to another gateway."""
    if caller.quota:
        await gateway.quotas.release(caller.name, stored.id).wait()
