"""Learning what a chat template takes and how it writes calls, by trying it on samples."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from headrace_workers.errors import BadRequest
from headrace_workers.text.answer import Expectation
from headrace_workers.text.answer_parser import AnswerParser
from headrace_workers.text.effort import ThinkingControls
from headrace_workers.text.formats import FORMATS
from headrace_workers.text.formats.base import Format
from headrace_workers.text.formats.hermes import Supplied
from headrace_workers.text.template import ChatTemplate
from headrace_workers.text.turns import Message, TurnRules

log = logging.getLogger(__name__)

_EMPTY_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_NAME, _ARGUMENTS = "sample_tool", {"place": "sample value"}
_CALL_ID = "call00001"
# Sample turns of the assistant that have no text, with the arguments of the call that each makes.
_SILENT_TURNS = {"call": json.dumps(_ARGUMENTS), "broken call": '{"place": "sam', "empty": None}
_SCHEMA = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "A place."}},
    "required": ["place"],
}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A.", "parameters": _SCHEMA}}
]


@dataclass(frozen=True)
class Profile:
    template: ChatTemplate
    format: Format
    parses_arguments: bool = True  # the template wants a call's arguments as an object
    shows_broken_arguments: bool = True  # it also takes those that are no object, as they are
    turns: TurnRules = TurnRules()  # noqa: RUF009 - it is frozen
    thinking: ThinkingControls = ThinkingControls()  # noqa: RUF009

    def arrange(self, messages: list[Message], tools: list[Any]) -> list[Message]:
        """The messages as the template takes them. This may change those that it is given."""
        for message in messages:
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()) if self.parses_arguments else ():
                call["function"]["arguments"] = self._arguments(call["function"]["arguments"])
        return self.turns.fit(self.format.conversation(messages, tools))

    def shown_tools(self, tools: list[Any]) -> list[Any] | None:
        if not (tools and self.format.shows_tools):
            return None
        # A template that lays tools out field by field fails on one that lacks a field.
        used = {key: value for key, value in _EMPTY_FIELDS.items() if key in self.template.source}
        functions = (self.format.function(_completed(tool["function"], used)) for tool in tools)
        return [tool | {"function": shown} for tool, shown in zip(tools, functions, strict=True)]

    def _arguments(self, text: str) -> Any:
        """Clients send back a call that a limit cut short. That must not end the conversation."""
        parsed = _as_object(text)
        if isinstance(parsed, dict) or self.shows_broken_arguments:
            return parsed
        return {"arguments": text}


def profile_of(template: ChatTemplate) -> Profile:
    found = next(filter(_reads_its_own_call, _candidates(template)), None)
    if found is None and re.search(r"tool_call|\btools\b", template.source):
        log.warning(
            "The chat template in %s has tools, but in no format that Headrace knows. The "
            "model will be told of tools in its system turn, and asked for the Hermes format.",
            template.origin,
        )
    profile = found or Profile(template, Supplied(template.source))
    profile = replace(profile, thinking=_thinking_controls(profile))
    if not _shows(profile, "user", "assistant", "user"):  # then its refusals teach nothing
        return profile
    turns = TurnRules(
        system=_shows(profile, "system", "user"),
        later_system=_shows(profile, "system", "system", "user", "assistant", "system", "user"),
        repeated_roles=_shows(profile, "user", "user", "assistant", "assistant", "user"),
        assistant_first=_shows(profile, "assistant", "user"),
        user_after_result=_shows(profile, "user", "call", "tool", "user"),
        empty_assistant=_shows(profile, "user", "empty", "user"),
        no_user=_shows(profile, "system"),
        system_when_result_is_last=_shows(profile, "system", "user", "call", "tool"),
    )
    shows_broken_arguments = _shows(profile, "user", "broken call", "tool")
    return replace(profile, turns=turns, shows_broken_arguments=shows_broken_arguments)


def roles_with_image_parts(profile: Profile, placeholder: str) -> list[str]:
    """Those in whose turns the template writes its placeholder for an image."""
    samples = {"user": ("user",), "tool": ("user", "call", "tool")}
    image = [{"type": "image"}]
    return [
        role
        for role, roles in samples.items()
        if placeholder in _sample(profile, *roles, last_content=image)
    ]


def _candidates(template: ChatTemplate) -> Iterator[Profile]:
    for kind in FORMATS:
        if kind.recognises(template.source):
            format = kind(template.source)
            if "tools" in template.source or not format.shows_tools:
                yield Profile(template, format)
                yield Profile(template, format, parses_arguments=False)


def _reads_its_own_call(profile: Profile) -> bool:
    """Markers alone can mislead, since several families put their own syntax inside the same."""
    format, text = profile.format, _sample(profile, "user", "call", "tool")
    expected = Expectation(tools={_NAME: format.parameter_types(_SCHEMA, constrained=False)})
    for start in re.finditer(re.escape("{" if format.bare else format.openings[0]), text):
        parser = AnswerParser(format, expected, "")
        calls = parser.feed(text[start.start() :]).calls
        if calls and _as_object(calls[0].arguments) == _ARGUMENTS:
            return True
    return False


def _thinking_controls(profile: Profile) -> ThinkingControls:
    source, efforts = profile.template.source, profile.format.efforts
    switch = re.search(r"\benable_thinking\b|\bthinking(?= is defined)", source)
    name = switch[0] if switch else None
    if "reasoning_effort" not in source:
        return ThinkingControls(name)
    thinks = {name: True} if name else {}
    taken = (e for e in efforts if _sample(profile, "user", reasoning_effort=e, **thinks))
    return ThinkingControls(name, tuple(taken) or efforts)


def _shows(profile: Profile, *roles: str) -> bool:
    """Whether the text of each of these turns reaches the prompt, in order."""
    texts = (_text(index) for index, role in enumerate(roles) if role not in _SILENT_TURNS)
    return bool(re.search(".*".join(texts), _sample(profile, *roles), re.DOTALL))


def _sample(profile: Profile, *roles: str, last_content: object = None, **variables: object) -> str:
    """The prompt for these turns, or "" if the template refuses them."""
    # A template for tools alone fails without any.
    for tools in (_TOOLS,) if "tool" in roles else ([], _TOOLS):
        messages = [_turn(role, index) for index, role in enumerate(roles)]
        with suppress(BadRequest):
            values = variables | {"tools": profile.shown_tools(tools)}
            turns = profile.arrange(messages, tools)
            if last_content and turns[-1]["role"] == roles[-1]:
                turns[-1]["content"] = last_content
            return profile.template.render(turns, 0, values)
    return ""


def _turn(role: str, index: int) -> Message:
    if role == "tool":
        return {"role": role, "content": _text(index), "tool_call_id": _CALL_ID}
    if role not in _SILENT_TURNS:
        return {"role": role, "content": _text(index)}
    message: Message = {"role": "assistant", "content": ""}
    if _SILENT_TURNS[role]:
        function = {"name": _NAME, "arguments": _SILENT_TURNS[role]}
        message["tool_calls"] = [{"id": _CALL_ID, "type": "function", "function": function}]
    return message


def _completed(function: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    return function | {key: value for key, value in fields.items() if key not in function}


def _text(index: int) -> str:
    return f"Sample turn {index}"


def _as_object(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments or "{}")
    except (msgspec.DecodeError, RecursionError):
        return arguments  # a model's own broken JSON, sent back
