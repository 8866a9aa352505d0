"""Reading a request's JSON within limits, whatever its Content-Type says."""

from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from headrace_gateway import limits
from headrace_gateway.errors import ApiError


def parse_json(raw: bytes) -> Any:
    """Refuses NaN, lone surrogates and deep nesting, so that nothing later meets them."""
    try:
        value = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(
            400, f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json"
        ) from error
    except RecursionError as error:
        raise _too_deep() from error
    if raw.count(b"[") + raw.count(b"{") > limits.NESTING:
        level = [value]
        for _ in range(limits.NESTING + 1):
            containers = [item for item in level if type(item) in (dict, list)]
            if not containers:
                return value
            level = [x for c in containers for x in (c.values() if type(c) is dict else c)]
        raise _too_deep()
    return value


def _too_deep() -> ApiError:
    return ApiError(
        400, f"The body nests deeper than {limits.NESTING} levels. Flatten it.", code="too_deep"
    )


def too_large(what: str, most_bytes: int) -> ApiError:
    return ApiError(
        413,
        f"{what} is over the limit of {most_bytes:,} bytes. Send less at once.",
        code="too_large",
    )


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            if int(self.headers.get("content-length", 0)) > limits.BODY_BYTES:
                raise too_large("The body", limits.BODY_BYTES)
            received = bytearray()
            try:
                async for part in self.stream():
                    received += part
                    if len(received) > limits.BODY_BYTES:
                        raise too_large("The body", limits.BODY_BYTES)
            except ClientDisconnect as error:
                raise ApiError(400, "The connection closed before the body ended.") from error
            self._body = bytes(received)
        return self._body

    async def json(self) -> Any:
        return parse_json(await self.body())


class JsonRoute(APIRoute):
    """`curl -d` labels its JSON as a form, so the label is not believed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_json(request: Request) -> Response:
            others = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
            request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(_JsonRequest(request.scope, request.receive))

        return as_json
