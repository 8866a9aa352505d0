"""Fetching a request's images, from the hosts that the operator lists and from no others."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache

import httpx

from headrace_gateway import limits
from headrace_gateway.errors import ApiError
from headrace_gateway.generation import Order
from headrace_gateway.images import SEND_AS_DATA, url_error
from headrace_gateway.state import Gateway
from headrace_queue.jobs import Image

# A compressed body could grow far past the limit in one chunk.
_HEADERS = {"user-agent": "Headrace", "accept": "image/*", "accept-encoding": "identity"}
_CONNECTIONS = httpx.Limits(max_connections=8)

_tls = cache(httpx.create_ssl_context)  # making one takes tens of milliseconds


async def fetch_images(order: Order, gateway: Gateway, owner: str) -> None:
    """Gives each image that has a URL its data, so that every attempt has the same bytes."""
    images = order.images
    if not any(image.url for image in images):
        return
    # Each request has a client of its own, so that no cookie passes from one to another.
    http = httpx.AsyncClient(headers=_HEADERS, verify=_tls(), limits=_CONNECTIONS, timeout=None)
    try:
        with gateway.arriving.counting(owner) as count:
            field, held = order.field_names["prompt"], sum(len(image.data) for image in images)
            fetcher = _Fetcher(http, gateway.settings.media_domains, field, count, held)
            async with http, asyncio.TaskGroup() as fetches:
                for number, image in enumerate(images, 1):
                    if image.url:
                        fetches.create_task(fetcher.fill_in(image, number))
    except* ApiError as failures:
        raise failures.exceptions[0] from None
    order.check_size()


@dataclass
class _Fetcher:
    """For one request."""

    http: httpx.AsyncClient
    hosts: Collection[str]
    field: str
    count_for_key: Callable[[int], None]
    total_bytes: int

    async def fill_in(self, image: Image, number: int) -> None:
        try:
            async with asyncio.timeout(limits.FETCH_S):
                reply = await self._open(image.url, number)
                async with aclosing(reply):
                    image.data, image.url = await self._read(reply, number), ""
        except TimeoutError as error:
            finding = f"was not fetched within {limits.FETCH_S} s. {SEND_AS_DATA}"
            raise url_error(number, self.field, finding) from error
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OSError) as error:
            words = f"{type(error).__name__}: {error}"[:200]
            finding = f"could not be fetched ({words}). Check its URL"
            raise url_error(number, self.field, finding) from error

    async def _open(self, url: str, number: int) -> httpx.Response:
        """Follows redirects itself, to check each host before anything is sent to it."""
        request, relation = self.http.build_request("GET", url), "is at"
        for _ in range(1 + limits.REDIRECTS):
            if request.url.host not in self.hosts:
                finding = (
                    f"{relation} {request.url.host[:200]!r}, from which this server does not "
                    f"fetch. {SEND_AS_DATA}. Or have that host added to --allowed-media-domains"
                )
                raise url_error(number, self.field, finding)
            if request.url.port is not None and not 1 <= request.url.port <= 65535:
                port = str(request.url.port)[:20]
                finding = f"{relation} port {port}, which is not from 1 to 65535. Check its URL"
                raise url_error(number, self.field, finding)
            reply = await self.http.send(request, stream=True)
            if reply.next_request is None:
                return reply
            await reply.aclose()
            request, relation = reply.next_request, "redirects to"
        finding = f"redirects over {limits.REDIRECTS} times. Give its final URL"
        raise url_error(number, self.field, finding)

    async def _read(self, reply: httpx.Response, number: int) -> bytes:
        if not reply.is_success:
            answer = f"{reply.url.host} answered {reply.status_code}"
            raise url_error(number, self.field, f"could not be fetched: {answer}. Check its URL")
        chunks = []
        async for chunk in reply.aiter_raw():
            chunks.append(chunk)
            self.count_for_key(len(chunk))
            self.total_bytes += len(chunk)
            if self.total_bytes > limits.IMAGE_BYTES:
                message = (
                    f"The images in {self.field} have over {limits.IMAGE_BYTES:,} bytes in all. "
                    "Send fewer, or smaller ones."
                )
                raise ApiError(400, message, self.field, "too_large")
        return b"".join(chunks)
