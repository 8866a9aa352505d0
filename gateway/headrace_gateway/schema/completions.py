from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headrace_gateway import limits
from headrace_gateway.schema.common import Alternatives, Chosen, ModelRequest, TokenCount, TokenId

_Some = Field(min_length=1, max_length=limits.PROMPTS)
TokenIds = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
Prompts = Annotated[
    str
    | TokenIds
    | Annotated[list[str], _Some, Field(fail_fast=True)]
    | Annotated[list[TokenIds], _Some, Field(fail_fast=True)],
    Field(union_mode="left_to_right"),
]


def each_prompt(prompts: Prompts) -> list[str | list[int]]:
    if isinstance(prompts, str):
        return [prompts]
    several: list[str | list[int]] = [p for p in prompts if not isinstance(p, int)]
    return several or [[token for token in prompts if isinstance(token, int)]]


class CompletionRequest(Chosen):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Chosen.refused,
        "suffix": ("",),
        "response_format": ({"type": "text"},),
        "add_special_tokens": (True,),
    }

    prompt: Prompts
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: Alternatives | None = None
    echo: bool = False


class EmbeddingRequest(ModelRequest):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"truncate_prompt_tokens": ()}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: TokenCount | None = None
    truncate: bool = Field(False, description="Extension. Embed the start of a long input.")
