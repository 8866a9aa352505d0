"""From a job to the engine's request, refusing what this model cannot take."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

import msgspec

from headrace_queue.jobs import Chat, Embed, Job, Text, TokenIds
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.engine.interface import Limits, Request, Sampling
from headrace_workers.errors import BadRequest
from headrace_workers.text.grammar import GrammarConstraint, Grammars
from headrace_workers.text.isolation import Isolated
from headrace_workers.text.prompts import PromptReader, ReadPrompt
from headrace_workers.text.template import find_templates
from headrace_workers.text.transcript import Transcript
from headrace_workers.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prepared:
    request: Request
    transcript: Transcript
    constraint: GrammarConstraint | None


_Read = tuple[ReadPrompt, GrammarConstraint | None]


class _Reading:
    """A prompt's reading, which is done once for all its choices."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.outcome: _Read | BadRequest | None = None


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
        self._reader = PromptReader(self.vocabulary, self.templates, self.grammars)
        self._isolated: Isolated[ReadPrompt] | None = None
        self._compiling: dict[str, threading.Lock] = {}
        self._readings = lru_cache(8)(lambda digest: _Reading())

    @property
    def fingerprint(self) -> str:
        """Of all that decides a job's text, besides the weights."""
        vocabulary = self.vocabulary
        deciding = (
            vocabulary.stored.description,
            vocabulary.named,
            sorted(vocabulary.end_tokens),
            {name: template.source for name, template in self.templates.items()},
        )
        return sha256(msgspec.json.encode(deciding, order="sorted")).hexdigest()[:16]

    def isolate(self) -> None:
        """From now on, prompts are read in a sandbox."""
        self._isolated = self._isolated or Isolated(self._reader)

    def prepare(self, job: Job, request_id: str, limits: Limits) -> Prepared:
        settings, field = job.settings, job.field_names.get("prompt", "prompt")
        read, constraint = self._read_once(job, limits)
        prompt = read.ids
        if not prompt:
            raise BadRequest("The prompt is empty. Give at least one token.", field)
        max_tokens = self._max_tokens(job, len(prompt), field, limits)
        check_ids(prompt, limits.vocab_size, field)
        check_ids(settings.logit_bias, limits.vocab_size, "logit_bias")
        if constraint and settings.ignore_eos:
            raise BadRequest(
                "A grammar ends its answer, so ignore_eos cannot hold. Leave it out.", "ignore_eos"
            )
        constraint = constraint and constraint.after(job.delivered)
        request = Request(
            request_id,
            prompt,
            max_tokens,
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
            constraint=constraint,
            idle=job.idle,
            cache_salt=job.cache_salt,
            header_tokens=read.header_tokens,
        )
        transcript = Transcript(job, request, self.vocabulary, read.expected)
        return Prepared(request, transcript, constraint)

    def _read_once(self, job: Job, limits: Limits) -> _Read:
        if isinstance(job.prompt, Embed):
            raise BadRequest(
                "This model generates text and makes no embeddings. Use an embedding model.",
                "model",
            )
        if isinstance(job.prompt, TokenIds):
            return ReadPrompt(job.prompt.ids), None
        inputs = job.tenant, job.cache_salt, job.prompt, job.created, job.field_names, limits
        reading = self._readings(sha256(msgspec.msgpack.encode(inputs)).digest())
        with reading.lock:
            if reading.outcome is None:
                reading.outcome = self._outcome(job, job.prompt, limits)
        if isinstance(reading.outcome, BadRequest):
            raise reading.outcome
        return reading.outcome

    def _outcome(self, job: Job, prompt: Chat | Text, limits: Limits) -> _Read | BadRequest:
        try:
            read = self._read(job, prompt, limits)
        except BadRequest as error:
            return error
        if read.grammar is None:
            return read, None
        # Each compile can take as much memory as its trial did, so a tenant has one at a time.
        with self._compiling.setdefault(job.tenant, threading.Lock()):
            return read, self.grammars.compile(read.grammar)

    def _read(self, job: Job, prompt: Chat | Text, limits: Limits) -> ReadPrompt:
        arguments = prompt, job.created, job.field_names, limits
        if self._isolated is None:
            return self._reader(*arguments)
        fields = [job.field_names.get("prompt", "prompt")]
        if isinstance(prompt, Chat) and prompt.tools_json != b"[]":
            fields.append("tools")
        if isinstance(prompt, Chat) and prompt.schema_json:
            fields.append(job.field_names.get("schema", "response_format"))
        return self._isolated.call(job.tenant, fields, *arguments)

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
