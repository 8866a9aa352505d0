"""A request for a message, as the job that chat would make of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from headrace_gateway.api.chat import chat_order
from headrace_gateway.generation import Order
from headrace_gateway.hosted import forced_error
from headrace_gateway.schema.chat import translated
from headrace_gateway.schema.messages import (
    CountRequest,
    ImageBlock,
    MessagesRequest,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from headrace_queue.jobs import Chat

Json = dict[str, Any]

_FIELD_NAMES = {"prompt": "messages", "schema": "output_config.format"}
_SHARED_FIELDS = {
    *("model", "chat_template_kwargs", "max_tokens", "cache_salt"),
    *("temperature", "top_p", "top_k", "seed"),
}


def hosted_tools(request: CountRequest) -> list[str]:
    return sorted({tool.type for tool in request.tools} - {"custom"})


def message_order(request: CountRequest) -> Order:
    system = [{"role": "system", "content": _content(request.system)}] if request.system else []
    messages = system + [message for turn in request.messages for message in _messages(turn)]
    last, form = messages[-1], request.output_config.format or request.output_format
    fields = request.model_dump(include=_SHARED_FIELDS) | _tool_fields(request)
    fields |= {
        "messages": messages,
        "stop": request.stop_sequences if isinstance(request, MessagesRequest) else None,
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        "response_format": form and {"type": form.type, "json_schema": {"schema": form.schema_}},
        "reasoning_effort": request.output_config.effort,
        "thinking_token_budget": request.thinking.budget_tokens,
    }
    order = chat_order(translated(fields, "messages"), _FIELD_NAMES)
    (prompt,) = order.prompts
    assert isinstance(prompt, Chat)
    prompt.thinking = request.thinking.type != "disabled"
    # max_tokens is required, so clients send a large number without knowing the context.
    return replace(order, settings=msgspec.structs.replace(order.settings, shrink_to_fit=True))


def _tool_fields(request: CountRequest) -> Json:
    choice, own = request.tool_choice, [tool for tool in request.tools if tool.type == "custom"]
    for tool in request.tools:
        is_forced = tool.name == choice.name or (choice.type == "any" and not own)
        if tool.type != "custom" and is_forced:
            raise forced_error(tool.type)
    functions = [
        tool.model_dump(include={"name", "description", "strict"})
        | {"parameters": tool.input_schema}
        for tool in own
    ]
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _messages(turn: Turn) -> Iterator[Json]:
    """Each result in a user's turn is a message of its own, and comes before the user's text."""
    blocks = turn.content
    if isinstance(blocks, str):
        blocks = [TextBlock(type="text", text=blocks)]
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        content = _content(result.content, opening="Error: " * result.is_error)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if results and len(results) == len(blocks):
        return
    thoughts = (block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    yield {
        "role": turn.role,
        "content": _content([b for b in blocks if isinstance(b, TextBlock | ImageBlock)]),
        "reasoning_content": "\n\n".join(filter(None, thoughts)),
        "tool_calls": [_call(block) for block in blocks if isinstance(block, ToolUseBlock)],
    }


def _call(block: ToolUseBlock) -> Json:
    arguments = msgspec.json.encode(block.input).decode()
    return {"id": block.id, "function": {"name": block.name, "arguments": arguments}}


def _content(blocks: str | Sequence[TextBlock | ImageBlock], opening: str = "") -> str | list[Json]:
    """A string, unless it has images."""
    if isinstance(blocks, str):
        return opening + blocks
    texts: list[list[str]] = [[]]  # the run before the first image, and the run after each
    images = []
    for block in blocks:
        if isinstance(block, TextBlock):
            texts[-1].append(block.text)
        else:
            images.append(_image(block))
            texts.append([])
    first, *later = ("\n\n".join(run) for run in texts)
    if not images:
        return opening + first
    parts: list[Json] = [{"type": "text", "text": opening + first}]
    for image, text in zip(images, later, strict=True):
        parts += [image, {"type": "text", "text": text}]
    return parts


def _image(block: ImageBlock) -> Json:
    source = block.source
    url = source.url if source.type == "url" else f"data:;base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}
