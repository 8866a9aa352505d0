"""A chat job's prompt, and what its answer may hold."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from headrace_queue.jobs import Chat
from headrace_workers.errors import BadRequest
from headrace_workers.text.answer_parser import END_THINK, THINK, Expectation
from headrace_workers.text.template import ChatTemplate
from headrace_workers.text.tool_styles import Message, conversation, recognise
from headrace_workers.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class RenderedChat:
    text: str
    expected: Expectation
    functions: list[dict[str, Any]]  # those that may be called
    assistant_header: str  # the end of `text`, which opens the answer; "" unless asked for


def render_chat(
    chat: Chat,
    created: int,
    templates: dict[str, ChatTemplate],
    vocabulary: Vocabulary,
    effort_field: str,
    find_header: bool = False,
) -> RenderedChat:
    tools = [] if chat.tool_choice == "none" else json.loads(chat.tools_json)
    template = (tools and templates.get("tool_use")) or templates.get("default")
    if not template:
        raise BadRequest(
            "This model has no chat template. Use /v1/completions, or start its worker with "
            "--chat-template FILE.",
            "model",
        )
    style = recognise(template.source)
    messages = conversation(style, json.loads(chat.messages_json), tools)
    values = _effort_values(chat.reasoning_effort, template, effort_field) | json.loads(
        chat.template_values_json
    )
    values["tools"] = tools if tools and style.native else None
    messages, values = vocabulary.disarm(messages), vocabulary.disarm(values)
    try:
        text = template.render(messages, created, values)
    except BadRequest:
        if messages[0]["role"] != "system":
            raise
        messages = _without_system_turn(messages)
        text = template.render(messages, created, values)
    header = ""
    if find_header:
        with suppress(BadRequest):  # some templates insist on a generation prompt
            history = template.render(messages, created, values, add_generation_prompt=False)
            header = text[len(history) :] if text.startswith(history) else ""

    functions = [t["function"] for t in tools if chat.forced_tool in (None, t["function"]["name"])]
    expected = Expectation(
        thinking=_thinking(template, text),
        style=style if functions else None,
        tool_names=frozenset(function["name"] for function in functions),
        parallel_calls=chat.parallel_calls,
        json_answer=chat.schema_json is not None,
    )
    return RenderedChat(text, expected, functions, header)


def _without_system_turn(messages: list[Message]) -> list[Message]:
    """For templates that refuse one, such as Gemma's: it opens the first user turn instead."""
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _thinking(template: ChatTemplate, prompt: str) -> Literal["no", "maybe", "begun"]:
    ending = prompt.rstrip()
    if ending.endswith(THINK):
        return "begun"
    return "maybe" if END_THINK in template.source and not ending.endswith(END_THINK) else "no"


def _effort_values(effort: str | None, template: ChatTemplate, field: str) -> dict[str, Any]:
    if effort is None:
        return {}
    if "reasoning_effort" in template.source:
        return {"reasoning_effort": effort}
    if "enable_thinking" in template.source:
        return {"enable_thinking": effort not in ("none", "minimal")}
    if effort == "none" and "think>" not in template.source:
        return {}
    raise BadRequest(
        f"This model's template has no control over reasoning. Leave {field} out.",
        field,
        "unsupported_parameter",
    )
