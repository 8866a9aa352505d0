"""From an embedding job's inputs to token ids. This runs in the sandbox, so imports no torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from headrace_queue.jobs import Embed
from headrace_workers.errors import BadRequest
from headrace_workers.text.codec import check_ids
from headrace_workers.text.prompts import check_size
from headrace_workers.text.vocabulary import Vocabulary


@dataclass
class InputReader:
    vocabulary: Vocabulary
    vocab_size: int
    max_tokens: int
    prefix: str
    lowers: bool

    def __call__(self, prompt: Embed) -> list[list[int]]:
        return [self._read(given, prompt.truncate) for given in prompt.inputs]

    def _read(self, given: str | list[int], truncate: bool) -> list[int]:
        ids = self._tokenize(given, truncate) if isinstance(given, str) else given
        check_ids(ids, self.vocab_size, "input")
        if len(ids) > self.max_tokens and not truncate:
            raise BadRequest(
                f"An input has {len(ids)} tokens, and this model takes {self.max_tokens}. Split "
                'it, or send "truncate": true to embed only its start.',
                "input",
                "context_length_exceeded",
            )
        if not ids:
            raise BadRequest("An input has no tokens. Leave it out.", "input")
        return list(ids[: self.max_tokens])

    def _tokenize(self, given: str, truncate: bool) -> list[int]:
        text = self.prefix + (given.lower() if self.lowers else given)
        if not truncate:
            check_size(text, self.vocabulary, self.max_tokens, "input")
            return self.vocabulary.encode(text, add_special_tokens=True)
        start = text[: self.vocabulary.overflow(text, self.max_tokens)]
        ids: list[int] = self._truncating.encode_batch_fast([start])[0].ids
        return ids

    @cached_property
    def _truncating(self) -> Any:
        tokenizer = Tokenizer.from_str(self.vocabulary.as_json())
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer
