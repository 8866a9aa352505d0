"""The part of preparing a job whose cost its request controls: template, tokens and grammar."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace_queue.jobs import Chat, Text
from headrace_workers.engine.interface import Limits
from headrace_workers.errors import BadRequest
from headrace_workers.text.answer_parser import Expectation
from headrace_workers.text.chat import RenderedChat, render_chat
from headrace_workers.text.grammar import Grammar, Grammars
from headrace_workers.text.template import ChatTemplate
from headrace_workers.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ReadPrompt:
    ids: list[int]
    expected: Expectation = field(default_factory=Expectation)
    grammar: Grammar | None = None
    header_tokens: int = 0


@dataclass(frozen=True)
class PromptReader:
    """A worker pickles it into its sandbox, and calls it there."""

    vocabulary: Vocabulary
    templates: dict[str, ChatTemplate]
    grammars: Grammars

    def __call__(
        self, prompt: Chat | Text, created: int, field_names: Mapping[str, str], limits: Limits
    ) -> ReadPrompt:
        vocabulary, name = self.vocabulary, field_names.get("prompt", "prompt")
        if isinstance(prompt, Text):
            check_size(prompt.text, vocabulary, limits.max_total_tokens, name)
            return ReadPrompt(vocabulary.encode(prompt.text, add_special_tokens=True))

        effort_field = field_names.get("effort", "reasoning_effort")
        chat = render_chat(
            prompt, created, self.templates, vocabulary, effort_field, find_header=limits.recurrent
        )
        check_size(chat.text, vocabulary, limits.max_total_tokens, name)
        header = chat.assistant_header
        return ReadPrompt(
            vocabulary.encode_rendered(chat.text),
            chat.expected,
            self._grammar(prompt, chat, field_names.get("schema", "response_format")),
            len(vocabulary.encode_rendered(header)) if header else 0,
        )

    def _grammar(self, prompt: Chat, chat: RenderedChat, schema_field: str) -> Grammar | None:
        required = prompt.tool_choice == "required"
        schema = json.loads(prompt.schema_json) if prompt.schema_json else None
        strict = any(function.get("strict") for function in chat.functions)
        if schema is None and not (required or strict):
            return None
        return self.grammars.write(chat.expected, schema, chat.functions, required, schema_field)


def check_size(text: str, vocabulary: Vocabulary, context: int, name: str) -> None:
    """Refuses a text that is far too long, without the cost of tokenizing it all."""
    start = vocabulary.overflow(text, context)
    if start:
        raise BadRequest(
            f"{name} has {len(text):,} characters, and the first {start:,} already pass this "
            f"model's context of {context} tokens. Shorten it.",
            name,
            "context_length_exceeded",
        )
