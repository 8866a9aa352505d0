"""The routes with which an operator adds and removes LoRA adapters, on all of a model's workers."""

import time
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import Field

from headrace_gateway.access import ADMIN
from headrace_gateway.body import json_body, read_body, validated
from headrace_gateway.errors import ApiError, json_response
from headrace_gateway.schema.common import Label, Shape
from headrace_gateway.state import Gateway
from headrace_queue.adapters import order_adapter
from headrace_queue.cards import Card, CardAdapter
from headrace_queue.pool import ServedModel

router = APIRouter(prefix="/admin/adapters")


class AdapterRequest(Shape):
    name: Label = Field(min_length=1)
    path: Label = Field(min_length=1, description="A folder on the workers, or a hub id.")
    model: Label | None = Field(None, description="The base, if several models are served.")


@router.post("", openapi_extra=json_body(AdapterRequest))
async def add_adapter(request: Request) -> Response:
    """Make a model's workers load an adapter. The reply comes when they have."""
    wanted = await read_body(request, partial(validated, AdapterRequest))
    gateway, name = Gateway.of(request), wanted.name
    await gateway.await_redis()
    await gateway.dispatcher.fresh_view()
    base = await _base(gateway, wanted.model)
    if gateway.dispatcher.pool.find(name):
        message = f"{name} is served already. Choose another name, or remove it first."
        raise ApiError(409, message, "name", "name_in_use")
    order = await order_adapter(gateway.dispatcher.redis, base.name, name, wanted.path)

    def outcomes() -> dict[str, CardAdapter]:
        """By worker, for those that have loaded it or failed to."""
        found = {card.id: card.adapters.get(name) for card in _with_slots(base)}
        return {
            worker: own
            for worker, own in found.items()
            if own and own.order == order.id and (own.fingerprint or own.error)
        }

    await _until(gateway, lambda: len(outcomes()) == len(_with_slots(base)))
    for worker, outcome in outcomes().items():
        if outcome.error:
            await _remove(gateway, base.name, name)
            message = f"{name} was not added, since worker {worker} cannot load it. {outcome.error}"
            raise ApiError(400, message, "path", "adapter_refused")
    loaded = sorted(outcomes())
    is_done = loaded and len(loaded) == len(_with_slots(base))
    body = {"id": name, "parent": base.name, "workers": loaded}
    return json_response(body, 200 if is_done else 202)


@router.delete("/{name:path}")
async def remove_adapter(name: str, request: Request) -> Response:
    """Remove an adapter from every worker. Its running jobs finish."""
    gateway = Gateway.of(request)
    await gateway.await_redis()
    await gateway.dispatcher.fresh_view()
    adapter = gateway.dispatcher.pool.find_adapter(name) or await gateway.find_model(name, ADMIN)
    if adapter.base is None:
        raise ApiError(409, f"{name} is a whole model, not an adapter.", "name", "not_adapter")
    for offer in adapter.offers:
        if name in offer.adapters:
            message = f"{name} is offered on demand by {offer.host}. Start that without it."
            raise ApiError(409, message, "name", "model_in_use")
    is_done = await _remove(gateway, adapter.base, name)
    return json_response({"id": name, "deleted": is_done}, 200 if is_done else 202)


async def _base(gateway: Gateway, name: str | None) -> ServedModel:
    models = list(gateway.dispatcher.pool.models)
    if name is None and len(models) != 1:
        message = f"model is required, since {len(models)} models are served."
        raise ApiError(400, message, "model", "missing_required_parameter")
    base = await gateway.find_model(models[0] if name is None else name, ADMIN)
    if base.base:
        message = f"{base.name} is itself an adapter. Give its base, {base.base}."
        raise ApiError(400, message, "model")
    if not base.ready:
        message = f"{base.name} has no ready worker to check the adapter. Start or load it first."
        raise ApiError(409, message, "model", "no_worker")
    if not _with_slots(base):
        message = (
            f"No worker for {base.name} has memory set aside for adapters. Start its workers with "
            "--max-loras N."
        )
        raise ApiError(409, message, "model", "no_adapter_slots")
    return base


def _with_slots(model: ServedModel) -> list[Card]:
    return [card for card in model.ready if card.adapter_slots]


async def _remove(gateway: Gateway, base: str, name: str) -> bool:
    """Returns whether it has gone from this base. Another may have one of the same name."""

    def is_gone() -> bool:
        model = gateway.dispatcher.pool.models.get(base)
        return model is None or name not in model.adapters

    await order_adapter(gateway.dispatcher.redis, base, name, None)
    await _until(gateway, is_gone)
    return is_gone()


async def _until(gateway: Gateway, condition: Callable[[], bool]) -> None:
    """Gives up after --queue-timeout. The workers go on with the order."""
    deadline_s = time.monotonic() + gateway.settings.queue_timeout_s
    while not condition() and time.monotonic() < deadline_s:
        await gateway.dispatcher.next_tick()
