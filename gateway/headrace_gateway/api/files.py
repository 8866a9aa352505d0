import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException

from headrace_gateway import limits
from headrace_gateway.body import capped
from headrace_gateway.errors import ApiError, json_response
from headrace_gateway.state import Gateway, owner_of
from headrace_gateway.storage import page
from headrace_queue.storage.batches import StoredBatch, active_batches
from headrace_queue.storage.store import sortable_id

router = APIRouter()

_PART_BYTES = 256 << 10
_FORM_BYTES = 64 << 10  # for the fields and boundaries around a file
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"const": "batch"},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}


def file_body(id: str, name: str, purpose: str, size: int, expires_at: int) -> dict[str, Any]:
    return {
        "id": id,
        "object": "file",
        "bytes": size,
        "created_at": int(time.time()),
        "expires_at": expires_at,
        "filename": name,
        "purpose": purpose,
        "status": "processed",
    }


@router.post(
    "/files", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}}
)
async def create_file(request: Request) -> Response:
    """The upload is spooled to disk and copied to Redis in parts, so is never whole in memory."""
    storage = Gateway.of(request).storage
    store = storage.of(owner_of(request))
    form = await _read_form(capped(request, "The upload", limits.FILE_BYTES + _FORM_BYTES))
    try:
        file, seconds = form.get("file"), str(form.get("expires_after[seconds]", store.retention_s))
        if not isinstance(file, UploadFile):
            raise ApiError(
                400, "Send the file as multipart/form-data, in a field named file.", "file"
            )
        if form.get("purpose") != "batch":
            raise ApiError(
                400, "purpose must be batch, as files have no other use here.", "purpose"
            )
        if (file.size or 0) > limits.FILE_BYTES:
            raise ApiError(
                413, f"The file is over {limits.FILE_BYTES:,} bytes. Split it.", "file", "too_large"
            )
        if not (
            seconds.isdecimal() and len(seconds) < 10 and 0 < int(seconds) <= store.retention_s
        ):
            message = f"expires_after[seconds] must be from 1 to {store.retention_s}."
            raise ApiError(400, message, "expires_after")
        if len(file.filename or "") > limits.NAME_CHARACTERS:
            message = f"The file's name is over {limits.NAME_CHARACTERS:,} characters. Shorten it."
            raise ApiError(400, message, "file")
        await storage.inspect()
        storage.check_room(file.size or 0)

        async def parts() -> AsyncIterator[bytes]:
            while part := await file.read(_PART_BYTES):
                yield part

        id, expires_at = sortable_id("file-"), int(time.time()) + int(seconds)
        body = file_body(id, file.filename or "file", "batch", file.size or 0, expires_at)
        await store.put_file(body, parts())
    finally:
        await form.close()
    return json_response(storage.with_warning(body))


async def _read_form(request: Request) -> FormData:
    try:
        return await request.form(max_files=1, max_fields=8)
    except ApiError:
        raise
    except (HTTPException, ValueError, LookupError) as error:
        raise ApiError(400, f"The form cannot be read: {error}", "file") from error


@router.get("/files")
async def list_files(
    request: Request,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Response:
    found = []
    async for file in (
        Gateway.of(request).storage.of(owner_of(request)).each("file", after, order == "desc")
    ):
        if purpose in (None, file.body["purpose"]):
            found.append(file.body)
        if len(found) > limit:
            break
    return json_response(page(found, limit))


@router.get("/files/{file_id}")
async def retrieve_file(file_id: str, request: Request) -> Response:
    return json_response(
        (await Gateway.of(request).storage.find(owner_of(request), "file", file_id)).body
    )


@router.get("/files/{file_id}/content", response_class=StreamingResponse)
async def download_file(file_id: str, request: Request) -> Response:
    storage, owner = Gateway.of(request).storage, owner_of(request)
    file = await storage.find(owner, "file", file_id)
    headers = {"content-length": str(file.body["bytes"])}
    return StreamingResponse(
        storage.of(owner).content(file), headers=headers, media_type="application/octet-stream"
    )


@router.delete("/files/{file_id}")
async def delete_file(file_id: str, request: Request) -> Response:
    storage, owner = Gateway.of(request).storage, owner_of(request)
    await storage.find(owner, "file", file_id)
    store = storage.of(owner)
    for its_owner, id in await active_batches(storage.redis):
        batch = await StoredBatch.find(store, id) if its_owner == owner else None
        if batch and batch.record.body["input_file_id"] == file_id and await batch.is_running():
            raise ApiError(
                400,
                f"The batch {id} is reading this file. Cancel it, or let it end.",
                code="file_in_use",
            )
    await store.delete("file", file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})
