"""The ASGI application. Run as a module, this prints the API's description."""

import json
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from headrace_gateway.admin import routes as admin
from headrace_gateway.admin import usage
from headrace_gateway.admin.adapters import AdapterRequest
from headrace_gateway.api import (
    batches,
    chat,
    completions,
    embeddings,
    files,
    models,
    rerank,
    tokens,
)
from headrace_gateway.errors import handle_errors
from headrace_gateway.messages import routes as messages
from headrace_gateway.middleware import Door, Traced
from headrace_gateway.responses import routes as responses
from headrace_gateway.schema.batches import BatchRequest
from headrace_gateway.schema.chat import ChatRequest
from headrace_gateway.schema.completions import (
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    RerankRequest,
    TokenizeRequest,
)
from headrace_gateway.schema.messages import CountRequest, MessagesRequest
from headrace_gateway.schema.replies import ERRORS
from headrace_gateway.schema.responses import ResponseRequest
from headrace_gateway.state import Gateway

_BODIES = (
    *(ChatRequest, CompletionRequest, ResponseRequest, EmbeddingRequest, BatchRequest),
    *(MessagesRequest, CountRequest, RerankRequest, TokenizeRequest, DetokenizeRequest),
    AdapterRequest,
)

# These take only the request, so they can skip FastAPI's routers and its injection of arguments.
_BUSIEST = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_response,
    "/v1/messages": messages.create_message,
    "/v1/embeddings": embeddings.create_embeddings,
}


def create_app(gateway: Gateway) -> FastAPI:
    app = _routed()
    app.router.routes[:0] = [Route(path, call, methods=["POST"]) for path, call in _BUSIEST.items()]
    app.state.gateway = gateway
    app.add_middleware(Door, gateway=gateway)
    if gateway.tracer:
        app.add_middleware(Traced, tracer=gateway.tracer)
    if origins := gateway.settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def describe() -> dict[str, Any]:
    return _routed().openapi()


def _routed() -> FastAPI:
    app = FastAPI(
        title="Headrace",
        version="1",
        summary="Quantized language models behind OpenAI's API.",
        docs_url=None,  # that page loads scripts from elsewhere
        redoc_url=None,
        responses=ERRORS,
        generate_unique_id_function=lambda route: route.name,
    )
    handle_errors(app)
    for module in (chat, completions, responses, messages, embeddings, files, batches, models):
        app.include_router(module.router, prefix="/v1")
    for module in (rerank, tokens, admin, usage):
        app.include_router(module.router)
    description = app.openapi()
    _, bodies = models_json_schema(
        [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
    )
    description["components"]["schemas"] |= bodies["$defs"]
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"key": []}, {}]
    return app


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
