"""All that a gateway process holds. None of it outlives the requests in progress."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Request

from headrace_gateway.access import Access
from headrace_gateway.admin.metrics import Metrics
from headrace_gateway.arriving import Arriving
from headrace_gateway.bookkeeping import keeping_books
from headrace_gateway.errors import ApiError, redis_trouble
from headrace_gateway.keyfile import Caller
from headrace_gateway.offload import Parsers
from headrace_gateway.settings import GatewaySettings
from headrace_gateway.storage import Storage
from headrace_queue.background import in_background
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.dispatcher import Dispatcher
from headrace_queue.patience import patience
from headrace_queue.pool import ServedModel
from headrace_queue.quotas import Quotas
from headrace_queue.storage.usage import Ledger
from headrace_queue.tracing import start_tracer

_REDIS_PATIENCE_S = 5.0  # a new request waits out a restart or a failover, but no more


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.access = Access(settings)
        self.tracer = start_tracer("gateway")
        self.dispatcher = Dispatcher(
            settings.redis_url,
            settings.queue_timeout_s,
            settings.max_queued,
            settings.models,
            self.tracer,
        )
        self.quotas = Quotas(settings.redis_url, self.dispatcher.pool.now_s)
        self.storage = Storage(settings)
        self.metrics = Metrics(self.dispatcher, self.storage)
        self.ledger = Ledger(self.storage.redis)
        self.parsers = Parsers()
        self.arriving = Arriving()
        self.new_batch = asyncio.Event()
        self.draining = False
        self.open_requests = 0

    @staticmethod
    def of(request: Request) -> "Gateway":
        gateway: Gateway = request.app.state.gateway
        return gateway

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with (
            keeping_books(self.ledger, self.storage),  # first, so that it outlasts every request
            self.dispatcher.running(),
            in_background(self.quotas.run(), self.access.follow_keys_file()),
        ):
            with suppress(*REDIS_ERRORS):
                await self.storage.inspect()
            yield
        if self.tracer:
            self.tracer.close()

    async def await_redis(self) -> None:
        trouble = self.dispatcher.trouble
        if not trouble:
            return
        with suppress(TimeoutError):
            async with patience(min(_REDIS_PATIENCE_S, self.settings.queue_timeout_s)):
                while True:
                    await self.dispatcher.next_tick()
                    if not self.dispatcher.trouble:
                        return
                    if self.dispatcher.trouble == trouble and not trouble.may_pass:
                        break
                    trouble = self.dispatcher.trouble
        raise redis_trouble(trouble)

    def models_for(self, caller: Caller) -> dict[str, ServedModel]:
        """Those that it may use, under each of their names."""
        pool = self.dispatcher.pool
        found = {name: pool.find(name) for name in pool.names}
        return {n: model for n, model in found.items() if model and self._may_use(caller, model)}

    async def find_model(self, name: str, caller: Caller) -> ServedModel:
        """A model that the caller may not use is refused just as one that does not exist."""
        pool = self.dispatcher.pool
        if not pool.find(name):
            await self.await_redis()
            await self.dispatcher.next_tick()  # its worker may have only just come
        model = pool.find(name)
        if model and self._may_use(caller, model):
            return model
        served = ", ".join(self.models_for(caller))
        if caller.models is None:
            finding = f"here. The models are: {served or 'none, as no worker has joined yet'}"
        else:
            finding = f"to this key. Of those that are served, it may use: {served or 'none'}"
        message = f"The model {name[:200]!r} is not served {finding}."
        raise ApiError(404, message, "model", "model_not_found")

    def _may_use(self, caller: Caller, model: ServedModel) -> bool:
        find = self.dispatcher.pool.find
        return caller.models is None or any(find(name) is model for name in caller.models)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def owner_of(request: Request) -> str:
    return caller_of(request).name
