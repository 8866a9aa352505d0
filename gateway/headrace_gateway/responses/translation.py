"""A request for a response, as the chat request that makes the same prompt."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from headrace_gateway.errors import ApiError, invalid
from headrace_gateway.schema.chat import ChatRequest
from headrace_gateway.schema.common import Sampled
from headrace_gateway.schema.responses import (
    CallItem,
    CallOutputItem,
    InputPart,
    Item,
    MessageItem,
    ResponseRequest,
)

FIELD_NAMES = {
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "schema": "text.format",
    "effort": "reasoning.effort",
}
ITEMS = TypeAdapter(list[Item])


def input_items(request: ResponseRequest) -> list[Item]:
    return (
        [MessageItem(role="user", content=request.input)]
        if isinstance(request.input, str)
        else request.input
    )


def as_chat(request: ResponseRequest, items: Sequence[Item]) -> ChatRequest:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if not (messages := system + _messages(items)):
        raise ApiError(400, "input is empty. Give a string or a list of messages.", "input")
    choice, form = request.tool_choice, request.text.format
    if form.type == "json_schema" and "schema_" not in form.model_fields_set:
        raise ApiError(400, "text.format of this type needs a schema.", "text.format.schema")
    fields = request.model_dump(
        include={
            *Sampled.model_fields,
            "parallel_tool_calls",
            "top_logprobs",
            "chat_template_kwargs",
        }
    )
    fields |= {
        "messages": messages,
        "max_tokens": request.max_output_tokens,
        "logprobs": bool(request.top_logprobs) or "message.output_text.logprobs" in request.include,
        "tools": [{"type": "function", "function": tool.model_dump()} for tool in request.tools],
        "tool_choice": choice
        if isinstance(choice, str)
        else {"type": "function", "function": {"name": choice.name}},
        "response_format": {"type": form.type, "json_schema": {"schema": form.schema_}},
        "reasoning_effort": request.reasoning.effort,
    }
    try:
        return ChatRequest.model_validate(fields)
    except (ValidationError, ApiError) as error:
        failure = error if isinstance(error, ApiError) else invalid(error.errors())
        if str(failure.param).startswith("messages"):
            failure.param = "input"
        raise failure from None


def _messages(items: Sequence[Item]) -> list[dict[str, Any]]:
    """Reasoning, text and calls are separate items, where in chat they are one turn."""
    messages: list[dict[str, Any]] = []

    def assistant(joins: bool) -> dict[str, Any]:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        if isinstance(item, CallItem):
            function = {"name": item.name, "arguments": item.arguments}
            assistant(joins=True)["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, CallOutputItem):
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
            )
        elif not isinstance(item, MessageItem):
            assistant(joins=False)["reasoning_content"] = _text(item.content)
        elif item.role == "assistant":
            assistant(joins=bool(messages) and not messages[-1]["content"])["content"] = _text(
                item.content
            )
        else:
            messages.append({"role": item.role, "content": _text(item.content)})
    return messages


def _text(content: str | list[InputPart]) -> str:
    return content if isinstance(content, str) else "\n".join(p.text or p.refusal for p in content)
