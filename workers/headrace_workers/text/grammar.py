"""Grammars that hold an answer to a JSON schema, or to calls of the offered tools."""

import json
import os
import threading
from array import array
from collections.abc import Sequence
from typing import Any, Self

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from headrace_workers.errors import BadRequest
from headrace_workers.text.answer_parser import END_THINK, THINK, Expectation
from headrace_workers.text.tool_styles import Style
from headrace_workers.text.vocabulary import Vocabulary

# With free whitespace, a weak model pads its answer until the token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class GrammarConstraint:
    """The engine's `Constraint`."""

    _threads = LLExecutor(min(8, os.cpu_count() or 1))

    def __init__(self, matcher: LLMatcher, vocab: int) -> None:
        self._matcher, self._words = matcher, -(-vocab // 32)

    @classmethod
    def masks(cls, constraints: Sequence[Self]) -> "array[int]":
        words, count = constraints[0]._words, len(constraints)
        masks = array("i", [0]) * (words * count)
        rows = [(constraint._matcher, row) for row, constraint in enumerate(constraints)]
        cls._threads.unsafe_compute_mask_ptr(rows, masks.buffer_info()[0], 4 * words, count)
        return masks

    def advance(self, token: int) -> str | None:
        if self._matcher.consume_token(token):
            return None
        return f"The answer could not be held to its schema: {self._matcher.get_error()[:300]}"


class Grammars:
    """llguidance compiles without the GIL, so a slow grammar stalls only its own request."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def tokenizer(self) -> LLTokenizer:
        """Takes about a second for a large vocabulary, the first time."""
        with self._lock:
            if self._tokenizer is None:
                ends = sorted(self._vocabulary.end_tokens)
                self._tokenizer = LLTokenizer(self._vocabulary.as_json(), eos_token=ends or None)
            return self._tokenizer

    def constraint(
        self,
        expected: Expectation,
        schema: dict[str, Any] | None,
        functions: Sequence[dict[str, Any]],
        required: bool,
        delivered: list[int],
        schema_field: str,
    ) -> GrammarConstraint:
        """`functions` are those that may be called, and one must be if `required`."""
        try:
            self.tokenizer()
        except ValueError as error:
            raise BadRequest(
                f"This model's tokenizer cannot be used with a grammar: {error}", "model"
            ) from error
        rules, answers = ["TEXT: /(?s:.*)/"], []
        if schema is not None and not required:
            rules.append(f"answer: {self._json(schema, schema_field)}")
            answers.append("answer")
        if style := expected.style:
            rules += self._call_rules(style, functions, expected.parallel_calls)
            answers.append("calls" if style.bare else f"{self._marker(style.opening)} calls")
            if not required and schema is None:
                rules += self._text_or_calls(style)
                answers = ["free"]
        body = f"({' | '.join(answers)})"
        if expected.thinking != "no":
            rules.append(self._text_until("thought", END_THINK))
            opening = "" if expected.thinking == "begun" else self._marker(THINK)
            body = f"({opening} thought /\\n{{0,2}}/){'?' * bool(opening)} {body}"

        lark = "\n".join([f"start: {body}", *rules])
        matcher = LLMatcher(
            self.tokenizer(), LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS
        )
        matcher.consume_tokens(delivered)
        matcher.compute_bitmask()  # the first is the slow one, and may show that it is too complex
        if matcher.is_error():
            field = schema_field if schema is not None else "tools"
            raise BadRequest(
                f"{field} cannot be enforced: {matcher.get_error()[:500]}",
                field,
                "invalid_json_schema",
            )
        return GrammarConstraint(matcher, self.tokenizer().vocab_size)

    def _call_rules(
        self, style: Style, functions: Sequence[dict[str, Any]], parallel: bool
    ) -> list[str]:
        """`calls` is all that follows the first opening."""
        rules = []
        for index, function in enumerate(functions):
            arguments, name = f"arguments_{index}", function["name"]
            if style.name_end:
                rules.append(
                    f"call_{index}: {json.dumps(name)} {self._marker(style.name_end)} {arguments}"
                )
            else:
                # In JSON's own pieces: the lexer is greedy, and an answer may begin as a call does.
                pieces = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{style.arguments_key}"', ": "]
                heading = " ".join(map(json.dumps, pieces))
                rules.append(f'call_{index}: {heading} {arguments} "}}"')
            rules.append(f"{arguments}: {self._arguments(function)}")
        rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))

        one, between = "call", '"; "'
        if style.closing:
            one, between = (
                f'"\\n" call "\\n" {self._marker(style.closing)}',
                f'"\\n" {self._marker(style.opening)}',
            )
        elif not style.bare:
            between = '", "' if style.listed else self._marker(style.opening)
        calls = f"{one} ({between} {one})*" if parallel else one
        return [*rules, f'calls: / ?\\[/ {calls} "]"' if style.listed else f"calls: {calls}"]

    def _text_or_calls(self, style: Style) -> list[str]:
        if style.bare:
            opening = self._marker(style.opening)
            return [f"free: /[^{{\\s](?s:.*)/ | {opening}? calls"]
        return ["free: TEXT | before calls", self._text_until("before", style.opening)]

    def _text_until(self, rule: str, marker: str) -> str:
        spelled = self._marker(marker)
        return (
            f"{rule}: TEXT {spelled}"
            if spelled.startswith("<[")
            else f"{rule}[lazy]: TEXT {spelled}"
        )

    def _marker(self, spelling: str) -> str:
        token = self._vocabulary.id_of(spelling)
        special = token is not None and self.tokenizer().is_special_token(token)
        return f"<[{token}]>" if special else json.dumps(spelling)

    def _arguments(self, function: dict[str, Any]) -> str:
        schema = function.get("parameters")
        try:
            return self._json(
                {"type": "object"} | schema if schema else _NO_ARGUMENTS, "tools", function["name"]
            )
        except BadRequest:
            if function.get("strict"):
                raise
            return self._json({"type": "object"}, "tools")  # only `strict` promises the schema

    def _json(self, schema: dict[str, Any], field: str, tool: str | None = None) -> str:
        rule = "%json " + json.dumps(schema | {"x-guidance": _SPACING})
        failed, findings = LLMatcher.validate_grammar_with_warnings(
            LLMatcher.grammar_from_lark(f"start: {rule}"), self.tokenizer(), limits=_LIMITS
        )
        if failed:
            what = f"The parameters of the tool {tool}" if tool else f"The schema in {field}"
            message = (
                f"{what} cannot be enforced: {findings[0].splitlines()[0][:500]}. Simplify the "
                "schema."
            )
            raise BadRequest(message, field, "invalid_json_schema")
        return rule
