"""Grammars that hold an answer to a JSON schema, or to calls of the offered tools."""

import json
import os
import random
import threading
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from headrace_workers.errors import BadRequest
from headrace_workers.text.answer_parser import END_THINK, THINK, Expectation
from headrace_workers.text.schema_limits import check_schema
from headrace_workers.text.tool_styles import Style
from headrace_workers.text.vocabulary import Vocabulary

# With free whitespace, a weak model pads its answer until the token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(max_items_in_row=4096, verbose_errors=False)
_TRIAL_TOKENS = 16
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

MASK_THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Grammar:
    """One that has passed its trial."""

    lark: str
    field: str  # the request's field that it came from
    mask_s: float  # the mean CPU time of a mask, in that trial


class GrammarConstraint:
    """The engine's `Constraint`."""

    _threads = LLExecutor(MASK_THREADS)

    def __init__(self, matcher: LLMatcher, vocab: int, grammar: Grammar) -> None:
        self.grammar, self.failed = grammar, False
        self._matcher, self._vocab, self._words = matcher, vocab, -(-vocab // 32)

    def after(self, tokens: list[int]) -> "GrammarConstraint":
        """A copy that has gone on by these tokens."""
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(tokens)
        matcher.compute_bitmask()  # the first is the slow one, so the engine's thread is spared it
        return GrammarConstraint(matcher, self._vocab, self.grammar)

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
        self.failed = True
        return f"The answer could not be held to its schema: {self._matcher.get_error()[:300]}"


class Grammars:
    """`write` may stall or crash, and belongs in a sandbox. What it returns is safe to `compile`,
    which llguidance does without the GIL."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._trial = lru_cache(32)(self._trial)  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[object, ...]:
        return Grammars, (self._vocabulary,)

    def tokenizer(self) -> LLTokenizer:
        """Takes about a second for a large vocabulary, the first time."""
        with self._lock:
            if self._tokenizer is None:
                ends = sorted(self._vocabulary.end_tokens)
                self._tokenizer = LLTokenizer(self._vocabulary.as_json(), eos_token=ends or None)
            return self._tokenizer

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        return GrammarConstraint(self._matcher(grammar.lark), self.tokenizer().vocab_size, grammar)

    def write(
        self,
        expected: Expectation,
        schema: dict[str, Any] | None,
        functions: Sequence[dict[str, Any]],
        required: bool,
        schema_field: str,
    ) -> Grammar:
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
        return self._trial(lark, schema_field if schema is not None else "tools")

    def _matcher(self, lark: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(lark)
        return LLMatcher(self.tokenizer(), grammar, log_level=0, limits=_LIMITS)

    def _trial(self, lark: str, field: str) -> Grammar:
        """Writes the start of an answer at random, since some grammars fail only once in use."""
        matcher, chance = self._matcher(lark), random.Random(0)
        mask = matcher.compute_bitmask()
        started_s = time.thread_time()
        for _ in range(_TRIAL_TOKENS):
            if matcher.is_stopped():
                break
            matcher.consume_token(_any_token(mask, chance))
            mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise BadRequest(
                f"{field} cannot be enforced: {matcher.get_error()[:500]}. Simplify the schema.",
                field,
                "invalid_json_schema",
            )
        return Grammar(lark, field, (time.thread_time() - started_s) / _TRIAL_TOKENS)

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
        what = f"The parameters of the tool {tool}" if tool else f"The schema in {field}"
        check_schema(schema, what, field)
        rule = "%json " + json.dumps(schema | {"x-guidance": _SPACING})
        failed, findings = LLMatcher.validate_grammar_with_warnings(
            LLMatcher.grammar_from_lark(f"start: {rule}"), self.tokenizer(), limits=_LIMITS
        )
        if failed:
            message = (
                f"{what} cannot be enforced: {findings[0].splitlines()[0][:500]}. Simplify the "
                "schema."
            )
            raise BadRequest(message, field, "invalid_json_schema")
        return rule


def _any_token(mask: bytes, chance: random.Random) -> int:
    """The first allowed token at or after a random one."""
    allowed = int.from_bytes(mask, "little")
    start = chance.randrange(allowed.bit_length() or 1)
    later = allowed >> start or 1
    return start + (later & -later).bit_length() - 1
