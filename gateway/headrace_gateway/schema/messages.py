"""Requests to Anthropic's Messages API."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from headrace_gateway import limits
from headrace_gateway.schema.chat import MANY_PARTS, Effort
from headrace_gateway.schema.common import Label, Name, Shape, StopString, TokenCount


class TextBlock(Shape):
    type: Literal["text"]
    text: str


class ImageSource(Shape):
    """A file's id is refused. The image's format is read from its data, and not from media_type."""

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Shape):
    type: Literal["image"]
    source: ImageSource


def _block_kind(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
    return str(kind).removeprefix("redacted_").title()  # capitals mark a label in an error's path


def _one_of(kinds: str) -> Discriminator:
    message = f"a block's type must be {kinds}"
    return Discriminator(
        _block_kind, custom_error_type="unsupported_block", custom_error_message=message
    )


Texts = str | Annotated[list[TextBlock], MANY_PARTS]
Content = Annotated[
    Annotated[TextBlock, Tag("Text")] | Annotated[ImageBlock, Tag("Image")],
    _one_of("text or image"),
]


class ThinkingBlock(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[Content], MANY_PARTS] = ""
    is_error: bool = False


Block = Annotated[
    Annotated[TextBlock, Tag("Text")]
    | Annotated[ImageBlock, Tag("Image")]
    | Annotated[ThinkingBlock, Tag("Thinking")]
    | Annotated[ToolUseBlock, Tag("Tool_Use")]
    | Annotated[ToolResultBlock, Tag("Tool_Result")],
    _one_of("text, image, thinking, tool_use or tool_result"),
]


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], MANY_PARTS]


class ToolDefinition(Shape):
    """One of any type but custom is Anthropic's own, and is left out."""

    type: Name = "custom"
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError('a tool needs "name"')
        return self


class ToolSelection(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: Label = ""
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int = Field(default=-1, ge=0, lt=2**31)


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(Shape):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("container", "thread", "compaction"), ()),
        "mcp_servers": ([],),
    }

    model: Label
    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: Texts = ""
    tools: Annotated[list[ToolDefinition], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: ToolSelection = ToolSelection(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older place of the format.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Extension.")


class MessagesRequest(CountRequest):
    max_tokens: TokenCount
    stream: bool = False
    stop_sequences: Annotated[
        list[StopString], Field(max_length=limits.STOP_STRINGS, fail_fast=True)
    ] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Extension.")
    cache_salt: Label = Field("", description="Extension.")
