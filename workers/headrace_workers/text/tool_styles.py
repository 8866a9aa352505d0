"""How models write tool calls, and how a conversation with tools is shown to each."""

import json
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from typing import Any

import msgspec

Message = dict[str, Any]


@dataclass(frozen=True)
class Style:
    """A call is `opening`, then {"name": ..., `arguments_key`: {...}}, then `closing`."""

    opening: str
    closing: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # a call needs no opening if it begins the answer
    listed: bool = False  # one opening, then a JSON list of calls
    name_end: str = ""  # if set, a call is the name, this, and the arguments, with no object around
    native: bool = True  # the model's template has a place for tools

    @property
    def markers(self) -> set[str]:
        return {self.opening, self.closing, self.name_end} - {""}


HERMES = Style("<tool_call>", "</tool_call>")
LLAMA = Style("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = Style("[TOOL_CALLS]", listed=True)
MISTRAL_NAMED = Style("[TOOL_CALLS]", name_end="[ARGS]")
SUPPLIED = Style("<tool_call>", "</tool_call>", native=False)

_INSTRUCTIONS = """You may call these functions, each described by a line of JSON:
<tools>
{tools}
</tools>

To call one, write this, with nothing after it. Its result will come back in <tool_response> tags.
<tool_call>
{{"name": "NAME", "arguments": {{...}}}}
</tool_call>"""


def recognise(template: str) -> Style:
    if "tools" not in template or "tool_calls" not in template:
        return SUPPLIED
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and not any(
        xml in template for xml in ("<function=", "<arg_key>")
    ):
        return HERMES
    return LLAMA if "ipython" in template else SUPPLIED


def call_id(seed: str) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    return blake2b(seed.encode(), digest_size=5).hexdigest()[:9]


def conversation(style: Style, messages: list[Message], tools: list[Any]) -> list[Message]:
    """The messages as this style's template expects them."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
    if not style.native:
        return _in_plain_turns(messages, tools)
    if style.bare:  # Llama's templates take one call a turn
        return [
            turn
            for message in messages
            for turn in [message | {"tool_calls": [c]} for c in message.get("tool_calls", ())]
            or [message]
        ]
    if style.opening == MISTRAL.opening:
        for message in messages:
            for holder, key in [
                (message, "tool_call_id"),
                *((c, "id") for c in message.get("tool_calls", ())),
            ]:
                if key in holder:
                    holder[key] = call_id(holder[key])
    return messages


def _as_object(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments or "{}")
    except (msgspec.DecodeError, RecursionError):
        return arguments  # a model's own broken JSON, sent back


def _in_plain_turns(messages: list[Message], tools: list[Any]) -> list[Message]:
    def dumped(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in group)
            turns.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [
                f"<tool_call>\n{dumped(c['function'])}\n</tool_call>"
                for c in message.pop("tool_calls", ())
            ]
            turns.append(
                message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
            )
    if tools:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(dumped(tool["function"]) for tool in tools)
        )
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return turns
