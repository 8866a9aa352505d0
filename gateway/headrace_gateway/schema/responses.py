from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from headrace_gateway import limits
from headrace_gateway.schema.chat import MANY_PARTS, Detail, Effort, Function, Verbosity
from headrace_gateway.schema.common import (
    Alternatives,
    JsonSchema,
    Label,
    Metadata,
    Name,
    Pattern,
    Sampled,
    Shape,
    TokenCount,
)


class InputPart(Shape):
    """Audio and files are refused."""

    type: Literal[
        "input_text", "input_image", "output_text", "refusal", "reasoning_text", "summary_text"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    detail: Detail | None = None

    @model_validator(mode="after")
    def _has_its_image(self) -> Self:
        if self.type == "input_image" and not self.image_url:
            raise ValueError('an image needs "image_url", since a file_id is not supported')
        return self


Parts = Annotated[list[InputPart], MANY_PARTS]


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class CallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Shape):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Parts


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class ItemReference(Shape):
    type: Literal["item_reference"] = "item_reference"
    id: Label


def _item_kind(item: Any) -> str:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    usual = "item_reference" if "id" in fields and "role" not in fields else "message"
    kind = str(fields.get("type") or usual).replace("custom_tool_call_", "function_call_")
    return kind.title()  # capitals mark a label in an error's path


Item = Annotated[
    Annotated[MessageItem, Tag("Message")]
    | Annotated[CallItem, Tag("Function_Call")]
    | Annotated[CustomCallItem, Tag("Custom_Tool_Call")]
    | Annotated[CallOutputItem, Tag("Function_Call_Output")]
    | Annotated[ReasoningItem, Tag("Reasoning")]
    | Annotated[ItemReference, Tag("Item_Reference")],
    Discriminator(
        _item_kind,
        custom_error_type="unsupported_item",
        custom_error_message=(
            "an item must be a message, reasoning, an item_reference, or the call or output of a "
            "function or custom tool"
        ),
    ),
]


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(Shape):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: Pattern = ""


class CustomTool(Shape):
    """Its input is free text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat = InputFormat(type="text")


class HostedTool(Shape):
    """One that OpenAI's servers would run, or whose schema only its models know. It is left out."""

    model_config = ConfigDict(extra="allow")

    type: Name


def _tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind).title() if kind in ("function", "custom", "namespace") else "Hosted"


_SEVERAL_TOOLS = Field(max_length=limits.TOOLS, fail_fast=True)


class Namespace(Shape):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[list[FunctionTool | CustomTool], _SEVERAL_TOOLS]


Tool = Annotated[
    Annotated[FunctionTool, Tag("Function")]
    | Annotated[CustomTool, Tag("Custom")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[HostedTool, Tag("Hosted")],
    Discriminator(_tool_kind),
]


class ChosenTool(Shape):
    type: Name
    name: Label = ""
    namespace: Label | None = None


class ToolChoice(ChosenTool):
    """One tool; or with the type allowed_tools, several."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], _SEVERAL_TOOLS] = []


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Shape):
    format: TextFormat = TextFormat(type="text")
    verbosity: Verbosity = "medium"


class Reasoning(Shape):
    effort: Effort | None = None


class ResponseRequest(Sampled):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Sampled.refused,
        **dict.fromkeys(("conversation", "prompt", "image", "prompt_logprobs"), ()),
        **dict.fromkeys(("continue_final_message", "add_special_tokens"), (False,)),
        "add_generation_prompt": (True,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[Tool], _SEVERAL_TOOLS] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(max_length=limits.INCLUDES, fail_fast=True)] = []
    top_logprobs: Alternatives = 0
    store: bool = True
    background: bool = False
    metadata: Metadata = {}
    chat_template_kwargs: dict[str, Any] = Field({}, description="Extension.")
