from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace_gateway import limits
from headrace_gateway.errors import ApiError
from headrace_gateway.schema.common import Alternatives, Chosen, Name, Shape, TokenCount

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MANY_PARTS = Field(max_length=limits.PARTS, fail_fast=True)


class Part(Shape):
    """Images, audio and files are refused: the models here read only text."""

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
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
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], MANY_PARTS] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not (
            self.role == "assistant" and (self.tool_calls or self.refusal or self.reasoning_content)
        ):
            raise ValueError('a message needs "content"')
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.refusal or "" if self.content is None else self.content
        if not isinstance(content, str):
            content = "\n".join(getattr(part, part.type) for part in content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        extras = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return message | {key: value for key, value in extras.items() if value}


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


class JsonSchema(Shape):
    name: str = "answer"
    description: str | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('this type needs "json_schema"')
        return self

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(Chosen):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Chosen.refused,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Extension. Variables for the template."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        names = [tool.function.name for tool in self.tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ApiError(
                400, f"Two tools are named {twice}. Give each a name of its own.", "tools"
            )
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            message = (
                f"tool_choice names {self.tool_choice.function.name[:128]!r}, which is not in "
                "tools."
            )
            raise ApiError(400, message, "tool_choice")
        if self.tool_choice == "required" and not names:
            raise ApiError(400, "tool_choice is 'required', but there are no tools.", "tool_choice")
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
