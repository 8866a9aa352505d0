"""Sorting a model's text into reasoning, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from headrace_queue.messages import CallDelta
from headrace_workers.text.stops import undecided
from headrace_workers.text.tool_styles import Style, call_id

THINK, END_THINK = "<think>", "</think>"

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step of the parser. It yields whenever it needs more text."""

_CALL_HEADING = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(frozen=True)
class Expectation:
    """What an answer may hold besides plain text."""

    thinking: Literal["no", "maybe", "begun"] = "no"
    style: Style | None = None  # None: no tools are offered
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True
    json_answer: bool = False  # so a marker within it is part of a string

    @property
    def markers(self) -> set[str]:
        return (self.style.markers if self.style else set()) | (
            {THINK, END_THINK} if self.thinking != "no" else set()
        )


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class _JsonDepth:
    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 0, False, False

    def step(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
        else:
            self._in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")


class AnswerParser:
    """What it makes of a text never depends on how that text was split. Anything that looks like
    a call, but is not one to an offered tool, stays content."""

    def __init__(self, expected: Expectation, job_id: str) -> None:
        self.calls = 0
        self.satisfied = False  # the one call that was allowed is complete
        self._expected, self._job_id = expected, job_id
        self._text, self._ended, self._out = "", False, Parsed()
        self._steps = self._answer()

    def feed(self, text: str, final: bool = False) -> Parsed:
        self._text, self._ended, self._out = self._text + text, final, Parsed()
        next(self._steps, None)
        return self._out

    def _answer(self) -> Reading[None]:
        expected, style = self._expected, self._expected.style
        space = yield from self._skip()
        if expected.thinking == "begun" or (
            expected.thinking == "maybe" and (yield from self._take(THINK))
        ):
            yield from self._skip()
            yield from self._pass_until(END_THINK, "reasoning")
            yield from self._skip()
            space = ""
        if style is None:
            self._out.content += space
            yield from self._pass_until(None, "content")
            return

        if style.bare and (yield from self._sees("{")):
            yield from self._calls(style, space)
        elif (yield from self._take(style.opening)):
            yield from self._calls(style, space + style.opening)
        else:
            self._out.content += space
        opening = None if expected.json_answer else style.opening
        while not self.satisfied and (space := (yield from self._pass_until(opening, "content"))):
            yield from self._calls(style, space)

    def _calls(self, style: Style, raw: str) -> Reading[None]:
        """`raw` is what has been read since the last content, to be given back if no call comes."""
        raw += yield from self._skip("[")
        while (
            yield from (self._named_call(style, raw) if style.name_end else self._object_call(raw))
        ):
            if not self._expected.parallel_calls:
                self.satisfied = True
                return
            yield from self._skip(",;]")
            if style.closing and (yield from self._take(style.closing)):
                yield from self._skip()
            raw = ""
            if (yield from self._take(style.opening)):
                raw = style.opening + (yield from self._skip("["))
            elif style.name_end or not (yield from self._sees("{")):
                return

    def _object_call(self, raw: str) -> Reading[bool]:
        text, nesting = "", _JsonDepth()
        is_object = yield from self._sees("{")
        while is_object and (character := (yield from self._character())):
            text += character
            nesting.step(character)
            heading = character == "{" and nesting.depth == 2 and _CALL_HEADING.fullmatch(text)
            if heading and heading[1] in self._expected.tool_names:
                self._begin_call(heading[1], "{")
                yield from self._arguments(nesting, until_depth=1)
                while nesting.depth and (character := (yield from self._character())):
                    nesting.step(character)
                return True
            if nesting.depth == 0:
                if self._whole_call(text):
                    return True
                break
        self._out.content += raw + text
        return False

    def _whole_call(self, text: str) -> bool:
        """A call whose arguments came first, or as a string, or not at all."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not isinstance(name, str) or name not in self._expected.tool_names:
            return False
        written = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self._begin_call(name, written.encode(errors="backslashreplace").decode())
        return True

    def _named_call(self, style: Style, raw: str) -> Reading[bool]:
        for name in sorted(self._expected.tool_names):
            if (yield from self._take(name + style.name_end)):
                yield from self._skip()
                self._begin_call(name, "")
                yield from self._arguments(_JsonDepth(), until_depth=0)
                return True
        self._out.content += raw
        return False

    def _begin_call(self, name: str, arguments: str) -> None:
        self._out.calls.append(
            CallDelta(self.calls, arguments, call_id(f"{self._job_id} {self.calls}"), name)
        )
        self.calls += 1

    def _arguments(self, nesting: _JsonDepth, until_depth: int) -> Reading[None]:
        while character := (yield from self._character()):
            if not self._out.calls:
                self._out.calls.append(CallDelta(self.calls - 1, ""))
            self._out.calls[-1].arguments += character
            nesting.step(character)
            if nesting.depth == until_depth:
                return

    def _pass_until(self, marker: str | None, part: str) -> Reading[str]:
        """Sends text on as `part`.

        Returns the marker with the space before it, or "" at the end.
        """
        while True:
            text, found = self._text, self._text.find(marker) if marker else -1
            if marker and (found >= 0 or not self._ended):
                end = len(
                    text[: found if found >= 0 else len(text) - undecided(text, [marker])].rstrip()
                )
            else:
                end = len(text)
            setattr(self._out, part, getattr(self._out, part) + text[:end])
            if marker and found >= 0:
                self._text = text[found + len(marker) :]
                return text[end : found + len(marker)]
            self._text = text[end:]
            if self._ended:
                return ""
            yield

    def _character(self) -> Reading[str]:
        while not self._text and not self._ended:
            yield
        character, self._text = self._text[:1], self._text[1:]
        return character

    def _sees(self, literal: str) -> Reading[bool]:
        while len(self._text) < len(literal) and literal.startswith(self._text) and not self._ended:
            yield
        return self._text.startswith(literal)

    def _take(self, literal: str) -> Reading[bool]:
        if seen := (yield from self._sees(literal)):
            self._text = self._text[len(literal) :]
        return seen

    def _skip(self, also: str = "") -> Reading[str]:
        while not (rest := self._text.lstrip(" \t\r\n" + also)) and not self._ended:
            yield
        skipped, self._text = self._text[: len(self._text) - len(rest)], rest
        return skipped
