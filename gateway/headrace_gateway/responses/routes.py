from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from headrace_gateway.api.chat import chat_order
from headrace_gateway.body import JsonRoute
from headrace_gateway.errors import ApiError, json_response, unsupported
from headrace_gateway.generation import Order
from headrace_gateway.reply import Reply
from headrace_gateway.responses.builder import ResponseBuilder, new_id
from headrace_gateway.responses.translation import FIELD_NAMES, ITEMS, as_chat, input_items
from headrace_gateway.schema.replies import MAY_STREAM
from headrace_gateway.schema.responses import Item, ResponseRequest
from headrace_gateway.state import Gateway, owner_of
from headrace_gateway.storage import page
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.storage.store import Record, StorageFull

router = APIRouter(route_class=JsonRoute)


@router.post("/responses", response_model=dict[str, object], responses=MAY_STREAM)
async def create_response(wanted: ResponseRequest, request: Request) -> Reply:
    order, builder = await prepare_response(wanted, Gateway.of(request), owner_of(request))
    return Reply(order, builder, builder if wanted.stream else None)


async def prepare_response(
    wanted: ResponseRequest, gateway: Gateway, owner: str
) -> tuple[Order, ResponseBuilder]:
    """Each stored response holds its whole conversation, so deleting one breaks no other."""
    storage, earlier = gateway.storage, []
    if wanted.previous_response_id is not None:
        previous = await storage.find(
            owner, "response", wanted.previous_response_id, "previous_response_id"
        )
        earlier = previous.extra["input"] + previous.body["output"]
    own = input_items(wanted)
    order = chat_order(as_chat(wanted, [*ITEMS.validate_python(earlier), *own]), FIELD_NAMES)

    async def keep(response: dict[str, Any]) -> None:
        """An answer is never thrown away because it cannot be stored; it says so instead."""
        if not response["store"]:
            return
        try:
            await storage.of(owner).put(
                "response", Record(response, {"input": earlier + list(map(_listed, own))})
            )
        except (StorageFull, *REDIS_ERRORS) as error:
            response |= {"store": False, "warning": f"This response was not stored: {error}"}

    builder = ResponseBuilder(wanted, keep)
    if wanted.store and storage.warning:
        builder.response |= {"store": storage.available, "warning": storage.warning}
    return order, builder


def _listed(item: Item) -> dict[str, Any]:
    listed = item.model_dump(exclude_defaults=True) | {
        "id": new_id("item"),
        "type": item.type,
        "status": "completed",
    }
    if isinstance(text := listed.get("content"), str):
        part = (
            {"type": "output_text", "annotations": []}
            if listed["role"] == "assistant"
            else {"type": "input_text"}
        )
        listed["content"] = [part | {"text": text}]
    return listed


@router.get("/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise unsupported("stream", "A stored response is whole already.")
    return json_response(
        (await Gateway.of(request).storage.find(owner_of(request), "response", response_id)).body
    )


@router.get("/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    request: Request,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    stored = await Gateway.of(request).storage.find(owner_of(request), "response", response_id)
    items = stored.extra["input"][:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise ApiError(400, "after names no item of this response.", "after")
    return json_response(page(items[ids.index(after) + 1 if after else 0 :], limit))


@router.delete("/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    storage, owner = Gateway.of(request).storage, owner_of(request)
    await storage.find(owner, "response", response_id)
    await storage.of(owner).delete("response", response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
