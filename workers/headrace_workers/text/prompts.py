"""The part of preparing a job whose cost its request controls: template, tokens and grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from headrace_queue.jobs import Chat, Guide, Job, Text, TokenIds
from headrace_workers.engine.interface import Limits
from headrace_workers.errors import BadRequest
from headrace_workers.images.interface import PlacedImage
from headrace_workers.text.answer import Expectation
from headrace_workers.text.chat import ChatRenderer, RenderedChat
from headrace_workers.text.formats.base import Format
from headrace_workers.text.grammar import Grammar, Grammars
from headrace_workers.text.images import ImageTexts
from headrace_workers.text.vocabulary import Vocabulary

MOST_TOKENS = 1 << 20  # of a text that is to be counted or truncated, and so may pass the context


@dataclass(frozen=True)
class ReadPrompt:
    ids: list[int]
    format: Format | None = None
    expected: Expectation = field(default_factory=Expectation)
    grammar: Grammar | None = None
    header_tokens: int = 0
    prediction: Sequence[int] = ()
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True)
class PromptReader:
    """A worker pickles it into its sandbox, and calls it there."""

    vocabulary: Vocabulary
    render: ChatRenderer
    grammars: Grammars

    def __call__(self, job: Job, limits: Limits, images: ImageTexts | None = None) -> ReadPrompt:
        prompt, vocabulary = job.prompt, self.vocabulary
        if isinstance(prompt, TokenIds):
            return ReadPrompt(prompt.ids, grammar=self._guided(job))
        if isinstance(prompt, Text):
            self._check_size(prompt.text, job, limits)
            ids = vocabulary.encode(prompt.text, prompt.add_special_tokens)
            return ReadPrompt(ids, grammar=self._guided(job))

        assert isinstance(prompt, Chat)
        chat = self.render(prompt, job, limits.recurrent, images)
        self._check_size(chat.text, job, limits)
        ids = vocabulary.encode_rendered(chat.text)
        if prompt.add_special_tokens:
            ids = vocabulary.with_special_tokens(ids)
        header = vocabulary.encode_rendered(chat.assistant_header) if chat.assistant_header else []
        prediction = self._prediction(prompt.prediction, limits) if prompt.prediction else ()
        answer = self._answer(job, prompt, chat)
        return ReadPrompt(ids, chat.format, *answer, len(header), prediction)

    def _prediction(self, text: str, limits: Limits) -> list[int]:
        """Without what could not be drafted: text beyond the context, or tokens the model lacks."""
        too_long = self.vocabulary.overflow(text, limits.max_total_tokens)
        tokens = self.vocabulary.encode_marker(text[: too_long or None])
        return [token for token in tokens if token < limits.vocab_size]

    def _check_size(self, text: str, job: Job, limits: Limits) -> None:
        name = job.field_names.get("prompt", "prompt")
        if not job.settings.truncate_prompt:
            check_size(text, self.vocabulary, limits.max_total_tokens, name)
        elif self.vocabulary.overflow(text, MOST_TOKENS):
            message = f"{name} has over {MOST_TOKENS:,} tokens, too many to count. Shorten it."
            raise BadRequest(message, name, "too_large")

    def _guided(self, job: Job) -> Grammar | None:
        if job.settings.guide is None:
            return None
        draft, name = self.grammars.draft(), guide_field(job)
        return draft.finish(draft.content(job.settings.guide, name), name)

    def _answer(
        self, job: Job, prompt: Chat, chat: RenderedChat
    ) -> tuple[Expectation, Grammar | None]:
        format, guide = chat.format, job.settings.guide
        if prompt.schema_json:
            guide = Guide("json", prompt.schema_json.decode(), prompt.strict_schema)
        required = prompt.tool_choice == "required"
        narrowed = prompt.allowed_tools is not None and chat.functions
        strict = any(function.get("strict") for function in chat.functions)
        expected = Expectation(
            chat.thinking,
            parallel_calls=prompt.parallel_calls,
            constrained=bool(guide or required or narrowed or strict),
            guided=guide is not None,
            continues=prompt.continue_final_message,
        )
        if not expected.constrained:
            types = {
                function["name"]: format.parameter_types(function.get("parameters") or {}, False)
                for function in chat.functions
            }
            return replace(expected, tools=types), None

        draft, name = self.grammars.draft(), guide_field(job) if guide else "tools"
        tools = [draft.tool(function) for function in chat.functions]
        content = draft.content(guide, name) if guide else None
        start = format.grammar(draft.rules, expected, tools, content, required)
        types = {tool.name: format.parameter_types(tool.schema, True) for tool in tools}
        return replace(expected, tools=types), draft.finish(start, name)


def guide_field(job: Job) -> str:
    return job.field_names.get("schema", "response_format")


def overflow_error(context: int, finding: str, name: str) -> BadRequest:
    """LiteLLM and many agents look for the first sentence, and then shorten their history."""
    message = f"This model's maximum context length is {context} tokens. {finding}"
    return BadRequest(message, name, "context_length_exceeded")


def check_size(text: str, vocabulary: Vocabulary, context: int, name: str) -> None:
    """Refuses a text that is far too long, without the cost of tokenizing it all."""
    start = vocabulary.overflow(text, context)
    if start:
        finding = (
            f"{name} has {len(text):,} characters, and the first {start:,} already pass that. "
            "Shorten it."
        )
        raise overflow_error(context, finding, name)
