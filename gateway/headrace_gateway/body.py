"""Reading a request's JSON within limits, whatever its Content-Type says."""

from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

from headrace_gateway import limits
from headrace_gateway.errors import ApiError


def parse_json(raw: bytes, what: str = "The body") -> Any:
    """Refuses NaN, lone surrogates and deep nesting, so that nothing later meets them."""
    try:
        value = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(
            400, f"{what} is not valid JSON in UTF-8: {error}.", code="invalid_json"
        ) from error
    except RecursionError as error:
        raise _too_deep(what) from error
    if raw.count(b"[") + raw.count(b"{") > limits.NESTING:
        level = [value]
        for _ in range(limits.NESTING + 1):
            containers = [item for item in level if type(item) in (dict, list)]
            if not containers:
                return value
            level = [x for c in containers for x in (c.values() if type(c) is dict else c)]
        raise _too_deep(what)
    return value


def _too_deep(what: str) -> ApiError:
    return ApiError(
        400, f"{what} nests deeper than {limits.NESTING} levels. Flatten it.", code="too_deep"
    )


def capped(request: Request, what: str, most_bytes: int) -> Request:
    """The same request, whose body raises an ApiError if it grows too large or breaks off."""
    received = 0

    async def receive() -> Message:
        nonlocal received
        if int(request.headers.get("content-length", 0)) <= most_bytes:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ApiError(400, "The connection closed before the body ended.")
            if (received := received + len(message.get("body", b""))) <= most_bytes:
                return message
        words = f"{what} is over the limit of {most_bytes:,} bytes. Send less at once."
        raise ApiError(413, words, code="too_large")

    return _JsonRequest(request.scope, receive)


class _JsonRequest(Request):
    async def json(self) -> Any:
        return parse_json(await self.body())


class JsonRoute(APIRoute):
    """`curl -d` labels its JSON as a form, so the label is not believed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_json(request: Request) -> Response:
            others = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
            request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(capped(request, "The body", limits.BODY_BYTES))

        return as_json
