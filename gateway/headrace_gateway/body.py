"""Reading a request's JSON within limits, whatever its Content-Type says."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.types import Message

from headrace_gateway import limits
from headrace_gateway.errors import ApiError, invalid
from headrace_gateway.state import Gateway, owner_of

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """A route's body, for the API's description. FastAPI itself would parse it on the loop."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"content": {"application/json": {"schema": schema}}, "required": True}}


async def read_body(request: Request, parse: Callable[[bytes], T]) -> T:
    async with whole_body(request) as raw:
        return await Gateway.of(request).parsers.run(owner_of(request), parse, raw)


@asynccontextmanager
async def whole_body(request: Request) -> AsyncIterator[bytes]:
    """Until the block ends, the body counts towards what its key may have arriving."""
    chunks: list[bytes] = []
    with Gateway.of(request).arriving.counting(owner_of(request)) as count:
        async for chunk in capped(request, "The body", limits.BODY_BYTES).stream():
            chunks.append(chunk)
            count(len(chunk))
        chunks = [b"".join(chunks)]
        yield chunks[0]


def validated(model: type[Model], raw: bytes) -> Model:
    try:
        return model.model_validate(parse_json(raw))
    except ValidationError as error:
        raise invalid(error.errors(include_url=False)) from error


def parse_json(raw: bytes, what: str = "The body") -> Any:
    """Refuses NaN, lone surrogates and vast structures, so that nothing later meets them."""
    try:
        value = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(
            400, f"{what} is not valid JSON in UTF-8: {error}.", code="invalid_json"
        ) from error
    except RecursionError as error:
        raise _too_deep(what) from error
    if raw.count(b"[") + raw.count(b"{") > limits.NESTING:
        _check_structure(value, what)
    return value


def _check_structure(value: Any, what: str) -> None:
    level, count = [value], 0
    for _ in range(limits.NESTING + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        count += len(containers)
        if count > limits.CONTAINERS:
            message = (
                f"{what} has over {limits.CONTAINERS:,} objects and arrays. Send less at once."
            )
            raise ApiError(400, message, code="too_large")
        level = [x for c in containers for x in (c.values() if type(c) is dict else c)]
    raise _too_deep(what)


def _too_deep(what: str) -> ApiError:
    return ApiError(
        400, f"{what} nests deeper than {limits.NESTING} levels. Flatten it.", code="too_deep"
    )


def capped(request: Request, what: str, most_bytes: int) -> Request:
    """The same request, whose body raises an ApiError if it grows too large, stalls or breaks."""
    announced, received = int(request.headers.get("content-length", 0)), 0
    started_s = time.monotonic()

    async def receive() -> Message:
        nonlocal received
        if announced <= most_bytes:
            behind_s = time.monotonic() - started_s - received / limits.BODY_BYTES_A_SECOND
            message = await _next_part(request, limits.BODY_SILENCE_S - max(behind_s, 0))
            received += len(message.get("body", b""))
            if received <= most_bytes:
                return message
        words = f"{what} is over the limit of {most_bytes:,} bytes. Send less at once."
        raise ApiError(413, words, code="too_large")

    return Request(request.scope, receive)


async def _next_part(request: Request, wait_s: float) -> Message:
    try:
        async with asyncio.timeout(wait_s):
            message = await request.receive()
    except TimeoutError:
        words = (
            f"The body came too slowly. Send at least {limits.BODY_BYTES_A_SECOND:,} bytes a "
            f"second, with no pause of {limits.BODY_SILENCE_S} s."
        )
        raise ApiError(408, words, code="body_timeout", headers={"connection": "close"}) from None
    if message["type"] == "http.disconnect":
        raise ApiError(400, "The connection closed before the body ended.")
    return message
