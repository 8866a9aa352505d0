"""Answering one line of a batch, exactly as its route would."""

import asyncio
import secrets
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from headrace_gateway.api.chat import ChatChoices, chat_order
from headrace_gateway.api.completions import TextChoices, completion_order
from headrace_gateway.api.embeddings import Vectors, embedding_order
from headrace_gateway.batching.lines import Line
from headrace_gateway.errors import ApiError, invalid, unsupported
from headrace_gateway.generation import Generation, Order
from headrace_gateway.reply import Presenter, encode
from headrace_gateway.responses.routes import prepare_response
from headrace_gateway.schema.chat import ChatRequest
from headrace_gateway.schema.completions import CompletionRequest, EmbeddingRequest
from headrace_gateway.schema.responses import ResponseRequest
from headrace_gateway.state import Gateway


def result(
    line: Line, response: dict[str, Any] | None = None, error: dict[str, str] | None = None
) -> bytes:
    id = f"batch_req_{secrets.token_hex(12)}"
    return (
        encode({"id": id, "custom_id": line.custom_id, "response": response, "error": error})
        + b"\n"
    )


async def answer(
    gateway: Gateway, owner: str, endpoint: str, models: Collection[str], line: Line
) -> tuple[str, bytes]:
    """Completed or failed, and the line of results. A pool that is down only makes it wait."""
    status = 200
    while True:
        try:
            order, presenter = await _prepare(gateway, owner, endpoint, line.body)
            if order.model not in models:
                raise ApiError(
                    404,
                    f"The model {order.model[:200]!r} is not served here.",
                    "model",
                    "model_not_found",
                )
            with Generation(order, gateway.dispatcher, gateway.metrics, idle=True) as generation:
                choices = await generation.choices()
            body = await presenter.whole(choices, generation.usage)
        except ApiError as error:
            if error.status_code == 503:
                await asyncio.sleep(1)
                continue
            status, body = error.status_code, error.body
        response = {
            "status_code": status,
            "request_id": f"req_{secrets.token_hex(12)}",
            "body": body,
        }
        return "completed" if status == 200 else "failed", result(line, response)


async def _prepare(
    gateway: Gateway, owner: str, endpoint: str, body: dict[str, Any]
) -> tuple[Order, Presenter]:
    if body.get("stream"):
        raise unsupported("stream", "A batch's results come in a file.")
    try:
        match endpoint:
            case "/v1/chat/completions":
                order = chat_order(chat := ChatRequest.model_validate(body))
                return order, ChatChoices(chat, order)
            case "/v1/completions":
                order = completion_order(text := CompletionRequest.model_validate(body))
                return order, TextChoices(text, order)
            case "/v1/embeddings":
                embedding = EmbeddingRequest.model_validate(body)
                return embedding_order(embedding), Vectors(embedding)
            case _:
                return await prepare_response(ResponseRequest.model_validate(body), gateway, owner)
    except ValidationError as error:
        raise invalid(error.errors()) from error
