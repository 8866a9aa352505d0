from typing import Literal

from pydantic import Field

from headrace_gateway.schema.common import Label, Metadata, Shape


class Expiry(Shape):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, lt=2**31)


class BatchRequest(Shape):
    input_file_id: Label
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None
