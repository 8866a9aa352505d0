"""From a job to the engine's request, refusing what this model cannot take."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from headrace_queue.jobs import Chat, Job, Text, TokenIds
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.engine.interface import Constraint, Limits, Request, Sampling
from headrace_workers.errors import BadRequest
from headrace_workers.text.answer_parser import Expectation
from headrace_workers.text.chat import RenderedChat, render_chat
from headrace_workers.text.grammar import Grammars
from headrace_workers.text.template import find_templates
from headrace_workers.text.transcript import Transcript
from headrace_workers.text.vocabulary import Vocabulary

_MOST_CHARACTERS_A_TOKEN = 256  # a longer text is refused without the cost of tokenizing it


@dataclass(frozen=True)
class Prepared:
    request: Request
    transcript: Transcript


class Codec:
    """Any thread may use it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        template: Path | None = None,
        max_input_tokens: int | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.templates = find_templates(checkpoint, self.vocabulary, template)
        self.grammars = Grammars(self.vocabulary)
        self._max_input_tokens = max_input_tokens

    def prepare(self, job: Job, request_id: str, limits: Limits) -> Prepared:
        settings = job.settings
        field = job.field_names.get("prompt", "prompt")
        chat = None
        if isinstance(job.prompt, Chat):
            effort_field = job.field_names.get("effort", "reasoning_effort")
            chat = render_chat(
                job.prompt,
                job.created,
                self.templates,
                self.vocabulary,
                effort_field,
                find_header=limits.recurrent,
            )
        prompt = self._prompt_ids(job, chat, field, limits)
        if not prompt:
            raise BadRequest("The prompt is empty. Give at least one token.", field)
        check_ids(prompt, limits.vocab_size, field)
        check_ids(settings.logit_bias, limits.vocab_size, "logit_bias")
        request = Request(
            request_id,
            prompt,
            self._max_tokens(job, len(prompt), field, limits),
            Sampling(
                temperature=settings.temperature,
                top_k=settings.top_k,
                top_p=settings.top_p,
                min_p=settings.min_p,
                presence_penalty=settings.presence_penalty,
                frequency_penalty=settings.frequency_penalty,
                repetition_penalty=settings.repetition_penalty,
                logit_bias=settings.logit_bias,
                seed=settings.seed,
                choice=job.choice,
            ),
            generated=job.delivered,
            end_tokens=frozenset() if settings.ignore_eos else self.vocabulary.end_tokens,
            logprobs=settings.logprobs,
            score_prompt=settings.echo and settings.logprobs is not None and not job.delivered,
            constraint=self._constraint(job, chat),
            idle=job.idle,
            header_tokens=self._header_tokens(chat),
        )
        expected = chat.expected if chat else Expectation()
        return Prepared(request, Transcript(job, request, self.vocabulary, expected))

    def _prompt_ids(
        self, job: Job, chat: RenderedChat | None, field: str, limits: Limits
    ) -> list[int]:
        if chat:
            check_size(chat.text, limits.max_total_tokens, field)
            return self.vocabulary.encode_rendered(chat.text)
        match job.prompt:
            case TokenIds(ids):
                return ids
            case Text(text):
                check_size(text, limits.max_total_tokens, field)
                return self.vocabulary.encode(text, add_special_tokens=True)
        raise BadRequest(
            "This model generates text and makes no embeddings. Use an embedding model.", "model"
        )

    def _header_tokens(self, chat: RenderedChat | None) -> int:
        if not (chat and chat.assistant_header):
            return 0
        return len(self.vocabulary.encode_rendered(chat.assistant_header))

    def _constraint(self, job: Job, chat: RenderedChat | None) -> Constraint | None:
        if not (chat and isinstance(job.prompt, Chat)):
            return None
        required, schema = job.prompt.tool_choice == "required", job.prompt.schema_json
        if not (schema or required or any(function.get("strict") for function in chat.functions)):
            return None
        if job.settings.ignore_eos:
            raise BadRequest(
                "A grammar ends its answer, so ignore_eos cannot hold. Leave it out.", "ignore_eos"
            )
        field = job.field_names.get("schema", "response_format")
        return self.grammars.constraint(
            chat.expected,
            json.loads(schema) if schema else None,
            chat.functions,
            required,
            job.delivered,
            field,
        )

    def _max_tokens(self, job: Job, length: int, field: str, limits: Limits) -> int:
        wanted, total = job.settings.max_tokens, limits.max_total_tokens
        longest = min(self._max_input_tokens or total, total - (wanted != 0))
        if length > longest:
            raise BadRequest(
                f"The prompt has {length} tokens, and this model takes at most {longest}, in a "
                f"context of {total}. Shorten it.",
                field,
                "context_length_exceeded",
            )
        if wanted is None:  # a resumed job may come from a worker with a longer context
            wanted = max(total - length, len(job.delivered))
        if length + wanted > total:
            name = job.field_names.get("max_tokens", "max_tokens")
            raise BadRequest(
                f"The prompt's {length} tokens and {name} of {wanted} make {length + wanted}, and "
                f"this model's context is {total}. Lower {name} to {total - length} or less.",
                name,
                "context_length_exceeded",
            )
        return wanted


def check_ids(ids: Iterable[int], size: int, field: str) -> None:
    if (highest := max(ids, default=0)) >= size:
        raise BadRequest(
            f"{field} holds the token id {highest}, and this model's end at {size - 1}. Send "
            "text, or ids from this model's tokenizer.",
            field,
        )


def check_size(text: str, context: int, field: str) -> None:
    if len(text) > _MOST_CHARACTERS_A_TOKEN * context:
        raise BadRequest(
            f"{field} has {len(text):,} characters, far more than this model's context of "
            f"{context} tokens. Shorten it.",
            field,
            "context_length_exceeded",
        )
