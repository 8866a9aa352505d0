import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from headrace_gateway import limits
from headrace_gateway.errors import ApiError, invalid
from headrace_gateway.schema.common import Alternatives, Chosen, Name, Shape, TokenCount

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Detail = Literal["auto", "low", "high", "original"]
MANY_PARTS = Field(max_length=limits.PARTS, fail_fast=True)

# Claude Code heads its system prompt with this line, which changes with each request. It is meant
# for Anthropic's billing, and would keep everything after it out of the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ImageUrl(Shape):
    url: str = Field(description="A data URL in base64, or one on a host that the server lists.")
    detail: Detail = "auto"


class Part(Shape):
    """Audio and files are refused."""

    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None

    @property
    def is_image(self) -> bool:
        return self.type == "image_url"

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f'a part of this type needs "{self.type}"')
        return self


class FunctionCall(Shape):
    name: str
    arguments: str = "{}"


class ToolCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Shape):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], MANY_PARTS] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], MANY_PARTS] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        other = self.tool_calls or self.refusal or self.reasoning or self.reasoning_content
        if self.content is None and not (self.role == "assistant" and other):
            raise ValueError('a message needs "content"')
        if self.role not in ("user", "tool") and self.images:
            raise misplaced_image(self.role, "messages")
        return self

    @property
    def images(self) -> list[ImageUrl]:
        if not isinstance(self.content, list):
            return []
        return [part.image_url for part in self.content if part.is_image and part.image_url]

    def for_template(self) -> dict[str, Any]:
        """Its content is a string, unless it has images."""
        content: Any = self.refusal or "" if self.content is None else self.content
        if not isinstance(content, str):
            content = _template_parts(content) if self.images else _joined(content)
        message = {"role": self.role, "content": content}
        if self.role in ("system", "developer"):
            message = {"role": "system", "content": _BILLING_LINE.sub("", content)}
        extras = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return message | {key: value for key, value in extras.items() if value}


def misplaced_image(role: str, field: str) -> ApiError:
    message = f"The {role} has an image in {field}. Move it to a user's turn or a tool's result."
    return ApiError(400, message, field, "invalid_value")


def _joined(parts: Iterable[Part]) -> str:
    return "\n".join(getattr(part, part.type) for part in parts)


def _template_parts(parts: list[Part]) -> list[dict[str, str]]:
    shown = []
    for is_image, run in groupby(parts, lambda part: part.is_image):
        if is_image:
            shown += [{"type": "image"} for _ in run]
        else:
            shown.append({"type": "text", "text": _joined(run)})
    return shown


class Function(Shape):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Shape):
    """Hosted and custom tools are refused."""

    type: Literal["function"]
    function: Function


class FunctionName(Shape):
    name: str


class NamedTool(Shape):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(max_length=limits.TOOLS, fail_fast=True)]


class AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class PredictedPart(Shape):
    type: Literal["text"]
    text: str


class Prediction(Shape):
    type: Literal["content"]
    content: str | Annotated[list[PredictedPart], Field(max_length=limits.PARTS, fail_fast=True)]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatRequest(Chosen):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Chosen.refused,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "echo": (False,),
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    verbosity: Verbosity = "medium"
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Extension. Variables for the template."
    )
    add_generation_prompt: bool = Field(True, description="Extension.")
    continue_final_message: bool = Field(False, description="Extension.")
    add_special_tokens: bool = Field(False, description="Extension.")
    include_reasoning: bool = Field(True, description="Extension.")

    @property
    def chosen_tools(self) -> list[str]:
        """Those that tool_choice names."""
        choice = self.tool_choice
        if isinstance(choice, AllowedChoice):
            return [tool.function.name for tool in choice.allowed_tools.tools]
        return [choice.function.name] if isinstance(choice, NamedTool) else []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        names = [tool.function.name for tool in self.tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ApiError(
                400, f"Two tools are named {twice}. Give each a name of its own.", "tools"
            )
        for name in self.chosen_tools:
            if name not in names:
                message = f"tool_choice names {name[:128]!r}, which is not in tools."
                raise ApiError(400, message, "tool_choice")
        mode, callable_tools = self.tool_choice, names
        if isinstance(mode, AllowedChoice):
            mode, callable_tools = mode.allowed_tools.mode, self.chosen_tools
        if mode == "required" and not callable_tools:
            raise ApiError(400, "tool_choice is 'required', but there are no tools.", "tool_choice")
        opens_turn = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and opens_turn:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise ApiError(400, message, "continue_final_message")
        called: set[str | None] = set()
        for index, turn in enumerate(self.messages):
            called.update(call.id for call in turn.tool_calls)
            if turn.role == "tool" and turn.tool_call_id not in called:
                message = (
                    f"A tool's result answers the call {turn.tool_call_id!r:.80}, which no "
                    "earlier message made."
                )
                raise ApiError(400, message, f"messages[{index}].tool_call_id")
        return self


def translated(fields: dict[str, Any], messages_field: str) -> ChatRequest:
    """Another dialect's request. Its turns are not numbered as these are, so errors name none."""
    try:
        return ChatRequest.model_validate(fields)
    except (ValidationError, ApiError) as error:
        failure = error if isinstance(error, ApiError) else invalid(error.errors())
        if str(failure.param).startswith("messages"):
            failure.param = messages_field
        raise failure from None
