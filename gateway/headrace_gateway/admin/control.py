"""The routes with which an operator changes the pool."""

from fastapi import APIRouter, Request, Response

from headrace_gateway.access import ADMIN
from headrace_gateway.errors import ApiError, json_response
from headrace_gateway.state import Gateway
from headrace_queue import orders
from headrace_queue.messages import Cordon, Drain
from headrace_queue.pool import ServedModel

router = APIRouter(prefix="/admin")


@router.delete("/workers/{worker}")
async def drain_worker(worker: str, request: Request) -> Response:
    """Make a worker exit, as SIGTERM does."""
    await _tell(request, worker, Drain())
    return json_response({"id": worker, "draining": True})


@router.post("/workers/{worker}/cordon")
async def cordon_worker(worker: str, request: Request) -> Response:
    """Make a worker take nothing new, finish its jobs, and exit."""
    await _tell(request, worker, Cordon())
    return json_response({"id": worker, "cordoned": True})


@router.post("/models/{name:path}/load")
async def load_model(name: str, request: Request) -> Response:
    """Start a model that is offered on demand, as a waiting request would."""
    gateway = Gateway.of(request)
    model = await _offered(gateway, name)
    if model.failure:
        message = f"No worker for {model.name} can start. {model.failure}"
        raise ApiError(503, message, code="worker_cannot_start")
    await orders.ask_to_load(gateway.dispatcher.redis, model.name)
    return json_response({"id": model.name, "loading": True})


@router.post("/models/{name:path}/unload")
async def unload_model(name: str, request: Request) -> Response:
    """Stop a model that is offered on demand, once its jobs have finished."""
    gateway = Gateway.of(request)
    model = await _offered(gateway, name)
    workers = [offer.worker for offer in model.offers if offer.worker]
    heard = [await orders.tell_worker(gateway.dispatcher.redis, id, Cordon()) for id in workers]
    if workers and not any(heard):
        message = f"The worker for {model.name} is not listening yet, or has left. Try again."
        raise ApiError(409, message, "name", "not_listening")
    if model.running and not workers:
        ids = ", ".join(card.id for card in model.running)
        message = f"The workers for {model.name} ({ids}) were not started on demand. Cordon them."
        raise ApiError(409, message, "name", "not_on_demand")
    return json_response({"id": model.name, "unloading": True})


@router.delete("/models/{name:path}")
async def retire_model(name: str, request: Request) -> Response:
    """Remove a model that has no workers from /v1/models, on every gateway."""
    gateway = Gateway.of(request)
    model = await _latest(gateway, name)
    if model.offers:
        message = (
            f"{model.name} is offered on demand by {model.offers[0].host}. Start that without it."
        )
        raise ApiError(409, message, "name", "model_in_use")
    if model.running:
        workers = ", ".join(card.id for card in model.running)
        message = f"{model.name} still has workers ({workers}). Stop them first."
        raise ApiError(409, message, "name", "model_in_use")
    await orders.retire(gateway.dispatcher.redis, model.name)
    await gateway.dispatcher.fresh_view()
    return json_response({"id": model.name, "deleted": True})


async def _tell(request: Request, worker: str, order: Drain | Cordon) -> None:
    if not await orders.tell_worker(Gateway.of(request).dispatcher.redis, worker, order):
        raise ApiError(404, f"No worker {worker[:64]!r} is listening. See /admin/health.", "worker")


async def _latest(gateway: Gateway, name: str) -> ServedModel:
    await gateway.await_redis()
    await gateway.dispatcher.fresh_view()
    model = await gateway.find_model(name, ADMIN)
    if model.base:
        message = f"{name} is an adapter of {model.base}. Name that, or use /admin/adapters."
        raise ApiError(409, message, "name", "is_adapter")
    return model


async def _offered(gateway: Gateway, name: str) -> ServedModel:
    model = await _latest(gateway, name)
    if not model.offers:
        message = (
            f"{model.name} is not offered on demand, so start or stop its workers instead. "
            "`headrace worker A B` offers models."
        )
        raise ApiError(409, message, "name", "not_on_demand")
    return model
