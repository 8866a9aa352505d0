"""A chat job's prompt."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace_queue.jobs import Chat, Job
from headrace_workers.errors import BadRequest
from headrace_workers.text.answer import Thinking
from headrace_workers.text.formats.base import Format
from headrace_workers.text.images import ImageTexts
from headrace_workers.text.profile import Profile, roles_with_image_parts
from headrace_workers.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class RenderedChat:
    text: str
    format: Format
    thinking: Thinking
    functions: list[dict[str, Any]]  # those that may be called
    assistant_header: str  # the end of `text`, which opens the answer; "" unless asked for


@dataclass(frozen=True)
class ChatRenderer:
    vocabulary: Vocabulary
    profiles: Mapping[str, Profile]  # by the template's name
    default_values: Mapping[str, Any]

    def __call__(
        self, chat: Chat, job: Job, find_header: bool = False, images: ImageTexts | None = None
    ) -> RenderedChat:
        tools = [] if chat.tool_choice == "none" else json.loads(chat.tools_json)
        profile = (tools and self.profiles.get("tool_use")) or self.profiles.get("default")
        if not profile:
            raise BadRequest(
                "This model has no chat template. Use /v1/completions, or start its worker with "
                "--chat-template FILE.",
                "model",
            )
        template, format = profile.template, profile.format
        effort_field = job.field_names.get("effort", "reasoning_effort")
        values = {
            **self.default_values,
            **_thinking_values(chat, profile, effort_field),
            **json.loads(chat.template_values_json),
            "tools": profile.shown_tools(tools),
        }
        given = json.loads(chat.messages_json)
        if images:
            given = images.marked(given)
        final_text, cut = given[-1]["content"], secrets.token_hex(8)
        if chat.continue_final_message:
            given[-1]["content"] += cut
        messages, values = self.vocabulary.disarm([profile.arrange(given, tools), values])
        if images:
            roles = roles_with_image_parts(profile, images.placeholder)
            messages = images.in_parts(messages, roles)

        opens_answer = chat.add_generation_prompt and not chat.continue_final_message
        text = template.render(messages, job.created, values, opens_answer)
        thinking, header = format.thinking_after(text), ""
        if chat.continue_final_message:
            text, thinking = _before(text, cut), _thinking_within(final_text, format)
        if find_header and opens_answer:
            with suppress(BadRequest):  # some templates insist on a generation prompt
                history = template.render(messages, job.created, values, False)
                header = text[len(history) :] if text.startswith(history) else ""
        if images:
            text = images.expanded(text)

        allowed = [chat.forced_tool] if chat.forced_tool else chat.allowed_tools
        functions = [tool["function"] for tool in tools]
        functions = [f for f in functions if allowed is None or f["name"] in allowed]
        return RenderedChat(text, format, thinking, functions, header)


def _before(text: str, cut: str) -> str:
    if cut not in text:
        raise BadRequest(
            "The model's chat template does not show the last message, so it cannot be continued.",
            "messages",
        )
    return text[: text.rindex(cut)]


def _thinking_within(message: str, format: Format) -> Thinking:
    reasoning = format.reasoning
    is_open = reasoning and message.rfind(reasoning.opening) > message.rfind(reasoning.closing)
    return "begun" if is_open else "no"


def _thinking_values(chat: Chat, profile: Profile, field: str) -> dict[str, Any]:
    effort, values = chat.reasoning_effort, profile.thinking.values(chat)
    never_thinks = effort == "none" and not profile.format.reasoning
    if values or effort is None or chat.thinking is not None or never_thinks:
        return values
    raise BadRequest(
        f"This model's template has no control over reasoning. Leave {field} out.",
        field,
        "unsupported_parameter",
    )
