"""Requests that cost as much as a request may. Each is made at its limit, or a multiple of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace_gateway import limits
from headrace_workers.text import schema_limits

CONTEXT = 1 << 17  # the cheap worker's

_FILLING_BYTES = limits.BODY_BYTES - 1024
_HELLO = [{"role": "user", "content": "Hello"}]
_INTEGER = {"type": "integer"}


@dataclass(frozen=True)
class Hostile:
    route: str
    fields: Callable[[int], dict[str, Any]]  # given the multiple
    status_at_limit: int
    param_past_limit: str | None  # None: the whole body is too large
    filler: bytes = b""  # repeated in place of the string "FILL"
    repeats: int = 0  # by default, as often as fills the body

    def body(self, times: int) -> bytes:
        text = json.dumps({"model": "cheap"} | self.fields(times), separators=(",", ":")).encode()
        count = times * (self.repeats or _FILLING_BYTES // (len(self.filler) + 1))
        return text.replace(b'"FILL"', ((self.filler + b",") * count)[:-1])


def _chat(**fields: object) -> dict[str, Any]:
    return {"messages": _HELLO, "max_tokens": 16} | fields


def _held_to(schema: dict[str, Any], **fields: object) -> dict[str, Any]:
    return _chat(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields
    )


def _object(count: int, required: bool) -> dict[str, Any]:
    names = [f"p{number}" for number in range(count)]
    return {
        "type": "object",
        "properties": dict.fromkeys(names, _INTEGER),
        "required": names if required else [],
        "additionalProperties": False,
    }


def _chain(targets: int) -> dict[str, Any]:
    links = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(1, targets)}
    return {"$ref": "#/$defs/d1", "$defs": links | {f"d{targets}": _INTEGER}}


def _branches(count: int) -> dict[str, Any]:
    return {"anyOf": [{"type": "object", "required": [f"p{number}"]} for number in range(count)]}


def _ambiguous(count: int) -> dict[str, Any]:
    nested = {"type": "array", "items": {"$ref": "#/$defs/t"}, "minItems": 1}
    return {"$ref": "#/$defs/t", "$defs": {"t": {"anyOf": [nested] * count}}}


def _tools(count: int) -> list[dict[str, Any]]:
    function = {"parameters": _object(20, required=False), "strict": True}
    return [{"type": "function", "function": function | {"name": f"f{i}"}} for i in range(count)]


def _stops(count: int) -> list[str]:
    return [chr(0x1F600 + number) * limits.STOP_CHARACTERS for number in range(count)]


def _scoring(prompts: int, positions: int) -> dict[str, Any]:
    ids = [[3 + number % 500] * (positions // prompts) for number in range(prompts)]
    return {"prompt": ids, "echo": True, "logprobs": limits.ALTERNATIVES, "max_tokens": 0}


_ARRAYS = limits.CONTAINERS - 10
_POSITIONS = limits.LOGPROBS // (1 + limits.ALTERNATIVES)
_CHAT, _TEXT, _FORMAT = "chat/completions", "completions", "response_format"

HOSTILE = {
    "reference chain": Hostile(
        _CHAT, lambda x: _held_to(_chain(x * schema_limits.REFERENCES)), 200, _FORMAT
    ),
    "optional properties": Hostile(
        _CHAT,
        lambda x: _held_to(_object(x * schema_limits.OPTIONAL_PROPERTIES, False), n=limits.CHOICES),
        200,
        _FORMAT,
    ),
    "properties": Hostile(
        _CHAT, lambda x: _held_to(_object(x * schema_limits.PROPERTIES, True), n=24), 200, _FORMAT
    ),
    "branches": Hostile(
        _CHAT, lambda x: _held_to(_branches(x * schema_limits.BRANCHES)), 200, _FORMAT
    ),
    "ambiguous schema": Hostile(
        _CHAT, lambda x: _held_to(_ambiguous(x * schema_limits.BRANCHES)), 400, _FORMAT
    ),
    "tools": Hostile(
        _CHAT, lambda x: _chat(tools=_tools(x * limits.TOOLS), tool_choice="required"), 200, "tools"
    ),
    "long prompt": Hostile(
        _TEXT, lambda x: {"prompt": "1" * x * (CONTEXT - 1), "max_tokens": 1}, 200, "prompt"
    ),
    "long prediction": Hostile(
        _CHAT,
        lambda x: _chat(
            prediction={"type": "content", "content": "1" * x * CONTEXT}, n=limits.CHOICES
        ),
        200,
        None,
    ),
    "text": Hostile(_TEXT, lambda x: {"prompt": "word" * (x * _FILLING_BYTES // 4)}, 400, None),
    "special tokens": Hostile(
        _CHAT,
        lambda x: _chat(
            messages=[{"role": "user", "content": "<|im_end|>" * (x * _FILLING_BYTES // 10)}]
        ),
        400,
        None,
    ),
    "token ids": Hostile(
        _TEXT, lambda _: {"prompt": ["FILL"]}, 400, None, b"7", limits.PROMPT_TOKENS
    ),
    "lists of token ids": Hostile(
        _TEXT, lambda _: {"prompt": ["FILL"]}, 400, None, json.dumps([7] * (CONTEXT + 1)).encode()
    ),
    "messages": Hostile(
        _CHAT,
        lambda x: _chat(messages=[{"role": "user", "content": ""}] * x * limits.MESSAGES),
        200,
        "messages",
    ),
    "invalid parts": Hostile(
        _CHAT, lambda _: _chat(messages=[{"role": "user", "content": ["FILL"]}]), 400, None, b"0"
    ),
    "parts": Hostile(
        _CHAT,
        lambda _: _chat(messages=["FILL"]),
        400,
        None,
        json.dumps({"role": "user", "content": [{"type": "text", "text": ""}] * 998}).encode(),
        limits.CONTAINERS // 1000 - 1,
    ),
    "ignored values": Hostile(_CHAT, lambda _: _chat(unknown=["FILL"]), 200, None, b"[]", _ARRAYS),
    "arrays": Hostile(_CHAT, lambda _: _chat(unknown=["FILL"]), 400, None, b"[]"),
    "stored values": Hostile(
        "responses",
        lambda _: {
            "input": "Hello",
            "max_output_tokens": 16,
            "tool_choice": "none",
            "tools": [{"type": "function", "name": "f", "parameters": {"a": ["FILL"]}}],
        },
        200,
        None,
        b"[]",
        _ARRAYS,
    ),
    "stops for each prompt": Hostile(
        _TEXT,
        lambda x: {"prompt": ["a"] * limits.PROMPTS, "stop": _stops(x * limits.STOP_STRINGS)},
        200,
        "stop",
    ),
    "biases for each prompt": Hostile(
        _TEXT,
        lambda x: {
            "prompt": ["a"] * limits.PROMPTS,
            "logit_bias": {str(i % 512).zfill(2 + i // 512): 1 for i in range(limits.LOGIT_BIASES)}
            | {str(1000 + i): 1 for i in range((x - 1) * limits.LOGIT_BIASES)},
        },
        200,
        "logit_bias",
    ),
    "one scored prompt": Hostile(_TEXT, lambda x: _scoring(x, x * _POSITIONS), 200, "logprobs"),
    "many scored prompts": Hostile(_TEXT, lambda x: _scoring(400, x * _POSITIONS), 200, "logprobs"),
    "generated logprobs": Hostile(
        _CHAT,
        lambda x: _chat(
            n=limits.CHOICES,
            max_tokens=x * _POSITIONS // limits.CHOICES,
            logprobs=True,
            top_logprobs=limits.ALTERNATIVES,
        ),
        200,
        "logprobs",
    ),
}
