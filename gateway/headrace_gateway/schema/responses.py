from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from headrace_gateway import limits
from headrace_gateway.schema.chat import MANY_PARTS, Effort, Function, JsonSchema
from headrace_gateway.schema.common import Alternatives, Label, Metadata, Sampled, Shape, TokenCount


class InputPart(Shape):
    """Images, audio and files are refused: the models here read only text."""

    type: Literal["input_text", "output_text", "refusal", "reasoning_text"]
    text: str = ""
    refusal: str = ""


Parts = Annotated[list[InputPart], MANY_PARTS]


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class CallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Parts = []


def _kind(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return str(kind or "message").title()  # capitals mark a label in an error's path


Item = Annotated[
    Annotated[MessageItem, Tag("Message")]
    | Annotated[CallItem, Tag("Function_Call")]
    | Annotated[CallOutputItem, Tag("Function_Call_Output")]
    | Annotated[ReasoningItem, Tag("Reasoning")],
    Discriminator(
        _kind,
        custom_error_type="unsupported_item",
        custom_error_message=(
            "an item's type must be message, function_call, function_call_output or reasoning"
        ),
    ),
]


class _OnlyFunctions(Shape):
    """Hosted and custom tools are refused."""

    type: Literal["function"]


class FunctionTool(Function, _OnlyFunctions):
    pass


class NamedFunction(_OnlyFunctions):
    name: str


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Shape):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")


class Reasoning(Shape):
    effort: Effort | None = None


class ResponseRequest(Sampled):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Sampled.refused,
        **dict.fromkeys(("conversation", "prompt", "image"), ()),
        "context_management": ([],),
        "background": (False,),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(max_length=limits.INCLUDES, fail_fast=True)] = []
    top_logprobs: Alternatives = 0
    store: bool = True
    metadata: Metadata = {}
    chat_template_kwargs: dict[str, Any] = Field({}, description="Extension.")
