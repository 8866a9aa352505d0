"""Answering a request from its generation, as one body or as a stream of events."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from headrace_gateway.errors import ApiError, json_response
from headrace_gateway.fetching import fetch_images
from headrace_gateway.generation import Generation, Order, Usage
from headrace_gateway.keyfile import Caller
from headrace_gateway.state import Gateway
from headrace_queue.messages import Tokens

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LOGPROBS_A_WRITE = 64  # positions. After so many, other streams get a turn.
encode = msgspec.json.Encoder().encode


class Presenter(Protocol):
    async def whole(self, choices: list[Tokens], usage: Usage) -> object: ...


class Streamer(Protocol):
    """Each method returns whole server-sent events, or nothing."""

    def opening(self, usage: Usage) -> bytes: ...

    def chunk(self, index: int, entry: Tokens) -> bytes: ...

    async def closing(self, usage: Usage) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


@dataclass(frozen=True)
class Plan:
    """What a request's body comes to: the jobs to run, and how to show what they make."""

    order: Order
    presenter: Presenter
    streamer: Streamer | None = None


class Reply(Response):
    """It sends no status line until a worker has accepted every job, so a refusal is a real 4xx."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._order, self._presenter, self._streamer = plan.order, plan.presenter, plan.streamer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway: Gateway = scope["app"].state.gateway
        caller: Caller = scope["state"]["caller"]
        try:
            async with asyncio.timeout(None) as patience:

                def abandon(reason: str) -> None:
                    scope["state"].setdefault("error_code", reason)
                    if not patience.expired():
                        patience.reschedule(0)

                with watching(receive, partial(abandon, "client_left")):
                    await gateway.find_model(self._order.model, caller)
                    await gateway.await_redis()
                    await admit(gateway, caller, scope, scope["state"]["request_id"])
                    await fetch_images(self._order, gateway, caller.name)
                    response = await self._generate(
                        gateway, scope, send, partial(abandon, "slow_client")
                    )
        except TimeoutError:
            if not patience.expired():
                raise
            return
        finally:
            if caller.quota:
                # Before the reply ends, since the client's next request may go to another gateway.
                await gateway.quotas.release(caller.name, scope["state"]["request_id"]).wait()
        if isinstance(response, bytes):
            await send({"type": "http.response.body", "body": response})
        else:
            await response(scope, receive, send)

    async def _generate(
        self, gateway: Gateway, scope: Scope, send: Send, on_overflow: Callable[[], None]
    ) -> Response | bytes:
        """The whole response, or the last bytes of a stream."""
        caller: Caller = scope["state"]["caller"]
        generation = Generation(
            self._order,
            gateway,
            caller,
            streamed=self._streamer is not None,
            on_overflow=on_overflow,
        )
        try:
            with generation:
                await generation.accepted()
                if self._streamer:
                    return await _stream(generation, self._streamer, scope, send)
                choices = await generation.choices()
            return json_response(await self._presenter.whole(choices, generation.usage))
        finally:
            scope["state"]["usage"] = {"model": self._order.model} | vars(generation.usage)


async def _stream(generation: Generation, streamer: Streamer, scope: Scope, send: Send) -> bytes:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    await send(more(streamer.opening(generation.usage)))
    try:
        async for batch in generation.batches():
            events, positions = [], 0
            for index, entry in batch:
                events.append(streamer.chunk(index, entry))
                if entry.logprobs:
                    positions += len(entry.logprobs)
                    if positions >= _LOGPROBS_A_WRITE:
                        await send(more(b"".join(events)))
                        await asyncio.sleep(0)
                        events, positions = [], 0
            if body := b"".join(events):
                await send(more(body))
        return await streamer.closing(generation.usage)
    except ApiError as error:
        scope["state"]["error_code"] = error.code
        return streamer.failure(error)


def more(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


@contextmanager
def watching(receive: Receive, on_disconnect: Callable[[], None]) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        on_disconnect()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def admit(gateway: Gateway, caller: Caller, scope: Scope, id: str) -> None:
    """Applies the key's limits. Release `id` from the quotas afterwards, whatever the outcome."""
    if caller.quota is None:
        return
    admission = await gateway.quotas.admit(caller.name, caller.quota, id)
    for unit, window in admission.windows.items():
        values = {
            "limit": window.limit,
            "remaining": window.remaining,
            "reset": f"{window.reset_s:g}s",
        }
        scope["state"]["headers"] += [
            (f"x-ratelimit-{k}-{unit}".encode(), str(v).encode()) for k, v in values.items()
        ]
    if admission.exceeded is None:
        return
    if admission.exceeded == "concurrency":
        wait_s, limit = 1, f"{caller.quota.concurrent_requests} requests at once"
    else:
        window = admission.windows[admission.exceeded]
        wait_s, limit = (
            max(1, math.ceil(window.reset_s)),
            f"{window.limit} {admission.exceeded} a minute",
        )
    message = f"This key has reached its limit of {limit}. Try again in {wait_s} s."
    raise ApiError(429, message, code="rate_limit_exceeded", headers={"retry-after": str(wait_s)})
