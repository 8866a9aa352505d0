from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from headrace_gateway.admin import adapters, control, page
from headrace_gateway.admin.health import describe_models
from headrace_gateway.errors import ApiError, json_response, redis_trouble
from headrace_gateway.state import Gateway

router = APIRouter()
router.include_router(control.router)
router.include_router(adapters.router)


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health() -> Response:
    """The process lives."""
    return json_response({"status": "ok"})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(request: Request) -> Response:
    """Redis takes writes, some model is ready or on demand, and this gateway is not draining."""
    gateway = Gateway.of(request)
    if gateway.draining:
        raise ApiError(503, "This gateway is shutting down.", code="draining")
    if gateway.dispatcher.trouble:
        raise redis_trouble(gateway.dispatcher.trouble)
    if not any(model.can_serve for model in gateway.dispatcher.pool.models.values()):
        raise ApiError(503, "No worker is ready. See /admin/health.", code="no_worker")
    return json_response({"status": "ready"})


@router.get("/admin/health")
async def pool_health(request: Request) -> Response:
    """Redis, and each model's queue and workers."""
    gateway = Gateway.of(request)
    dispatcher = gateway.dispatcher
    return json_response(
        {
            "gateway": {
                "id": dispatcher.id,
                "draining": gateway.draining,
                "open_requests": gateway.open_requests,
            },
            "redis": {
                "connected": dispatcher.connected,
                "error": dispatcher.outage.error,
                "warning": gateway.storage.warning,
            },
            "models": describe_models(dispatcher.pool),
        }
    )


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(await Gateway.of(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/admin", response_class=Response, responses={200: {"content": {"text/html": {}}}})
async def admin_page() -> Response:
    """One page, which asks for the admin key and then shows /admin/health."""
    return page.response()
