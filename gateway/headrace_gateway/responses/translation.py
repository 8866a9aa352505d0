"""A request for a response, as the chat request that makes the same prompt."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from headrace_gateway.errors import ApiError
from headrace_gateway.responses.tools import Toolset, as_function_call
from headrace_gateway.schema.chat import ChatRequest, misplaced_image, translated
from headrace_gateway.schema.common import Sampled
from headrace_gateway.schema.responses import (
    CallItem,
    CallOutputItem,
    CustomCallItem,
    InputPart,
    Item,
    MessageItem,
    ReasoningItem,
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


def as_chat(request: ResponseRequest, items: Sequence[Item], tools: Toolset) -> ChatRequest:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if not (messages := system + _messages(items)):
        raise ApiError(400, "input is empty. Give a string or a list of messages.", "input")
    form = request.text.format
    if form.type == "json_schema" and "schema_" not in form.model_fields_set:
        raise ApiError(400, "text.format of this type needs a schema.", "text.format.schema")
    shared = {*Sampled.model_fields, "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"}
    fields = request.model_dump(include=shared, exclude_unset=True, by_alias=True) | {
        "messages": messages,
        "max_tokens": request.max_output_tokens,
        "logprobs": bool(request.top_logprobs) or "message.output_text.logprobs" in request.include,
        "tools": tools.functions,
        "tool_choice": tools.choice(request.tool_choice),
        "response_format": {
            "type": form.type,
            "json_schema": {"schema": form.schema_, "strict": form.strict},
        },
        "reasoning_effort": request.reasoning.effort,
        "verbosity": request.text.verbosity,
    }
    return translated(fields, "input")


def _messages(items: Sequence[Item]) -> list[dict[str, Any]]:
    """Reasoning, text and calls are separate items, where in chat they are one turn."""
    messages: list[dict[str, Any]] = []

    def assistant(joins: bool) -> dict[str, Any]:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        if isinstance(item, CallItem | CustomCallItem):
            call = {"id": item.call_id, "function": as_function_call(item)}
            assistant(joins=True)["tool_calls"].append(call)
        elif isinstance(item, CallOutputItem):
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}
            )
        elif isinstance(item, ReasoningItem):
            if item.content or item.summary:
                assistant(joins=False)["reasoning_content"] = _text(item.content or item.summary)
        elif isinstance(item, MessageItem) and item.role == "assistant":
            last = messages[-1] if messages else {}
            turn = assistant(joins=bool(last.get("tool_calls")) or not last.get("content"))
            turn["content"] = "\n\n".join(filter(None, [turn["content"], _text(item.content)]))
        elif isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _content(content: str | list[InputPart]) -> str | list[dict[str, Any]]:
    if isinstance(content, str) or not _has_images(content):
        return _text(content)
    return [
        {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        if part.type == "input_image"
        else {"type": "text", "text": part.text or part.refusal}
        for part in content
    ]


def _text(content: str | list[InputPart]) -> str:
    if _has_images(content):
        raise misplaced_image("assistant", "input")
    return content if isinstance(content, str) else "\n".join(p.text or p.refusal for p in content)


def _has_images(content: str | list[InputPart]) -> bool:
    return isinstance(content, list) and any(part.type == "input_image" for part in content)
