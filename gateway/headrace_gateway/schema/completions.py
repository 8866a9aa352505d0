from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Discriminator, Field, Tag

from headrace_gateway import limits
from headrace_gateway.schema.common import Alternatives, Chosen, ModelRequest, TokenCount, TokenId


def _form(given: Any) -> str:
    """The first item decides, so that an error is about the form that the client meant."""
    if not isinstance(given, list):
        return "Text"
    first = given[0] if given else ""
    return "Texts" if isinstance(first, str) else "IdLists" if isinstance(first, list) else "Ids"


_SEVERAL = Field(min_length=1, max_length=limits.PROMPTS, fail_fast=True)
TokenIds = Annotated[
    list[TokenId], Field(min_length=1, max_length=limits.PROMPT_TOKENS, fail_fast=True)
]
Prompts = Annotated[
    Annotated[str, Tag("Text")]
    | Annotated[TokenIds, Tag("Ids")]
    | Annotated[list[str], _SEVERAL, Tag("Texts")]
    | Annotated[list[TokenIds], _SEVERAL, Tag("IdLists")],
    Discriminator(_form),
]


def each_prompt(prompts: Prompts) -> list[str | list[int]]:
    is_one = _form(prompts) in ("Text", "Ids")
    return cast(list[str | list[int]], [prompts] if is_one else prompts)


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
