"""From a job to the engine's request, refusing what this model cannot take."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from headrace_queue.jobs import (
    Chat,
    ChatWithImages,
    Detokenize,
    Job,
    Settings,
    Text,
    TokenIds,
    Tokenize,
)
from headrace_queue.messages import Tokens
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.engine.interface import Limits, Request, Sampling
from headrace_workers.errors import BadRequest
from headrace_workers.images.interface import NoImages
from headrace_workers.images.reader import ImageReader
from headrace_workers.text import echo
from headrace_workers.text.chat import ChatRenderer
from headrace_workers.text.constraint import TokenConstraint
from headrace_workers.text.defaults import Defaults
from headrace_workers.text.grammar import Grammars
from headrace_workers.text.images import ImageTexts, place
from headrace_workers.text.isolation import Isolated
from headrace_workers.text.profile import profile_of
from headrace_workers.text.prompts import PromptReader, ReadPrompt, guide_field, overflow_error
from headrace_workers.text.restrictions import restrictions_of
from headrace_workers.text.template import find_templates
from headrace_workers.text.transcript import Transcript
from headrace_workers.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from headrace_workers.images.processors import Processor

log = logging.getLogger(__name__)

_MOST_OMISSIONS_LOGGED = 100  # clients choose their words


@dataclass(frozen=True)
class Prepared:
    request: Request
    transcript: Transcript
    constraint: TokenConstraint | None
    reading: "_Reading | None"  # held, so that the later choices of its request share it


_Read = tuple[ReadPrompt, LLMatcher | None]
_IsWanted = Callable[[], bool]  # asked before each image; False raises `Dropped`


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
        defaults: Defaults | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.templates = find_templates(checkpoint, self.vocabulary, template)
        self.profiles = {name: profile_of(found) for name, found in self.templates.items()}
        self.grammars = Grammars(self.vocabulary)
        self._max_input_tokens, self._defaults = max_input_tokens, defaults or Defaults()
        render = ChatRenderer(self.vocabulary, self.profiles, self._defaults.template_values)
        self._reader = PromptReader(self.vocabulary, render, self.grammars)
        self._isolated: Isolated[ReadPrompt] | None = None
        self._images: ImageReader | NoImages = NoImages()
        self._compiling: dict[str, threading.Lock] = {}
        self._readings = lru_cache(8)(lambda digest: _Reading())
        # These hold pixels that the image cache does not count, so they last only while in use.
        self._image_readings = WeakValueDictionary[bytes, _Reading]()
        self._omissions: set[str] = set()

    @property
    def fingerprint(self) -> str:
        """Of all that decides a job's text, besides the weights."""
        vocabulary = self.vocabulary
        deciding: tuple[object, ...] = (
            vocabulary.stored.description,
            vocabulary.named,
            sorted(vocabulary.end_tokens),
            {name: template.source for name, template in self.templates.items()},
            self._defaults,
        )
        if isinstance(self._images, ImageReader):
            deciding += (self._images.processor.settings,)
        return sha256(msgspec.json.encode(deciding, order="sorted")).hexdigest()[:16]

    def isolate(self) -> None:
        """From now on, prompts are read in a sandbox."""
        self._isolated = self._isolated or Isolated(self._reader)

    def see(self, images: "Processor | NoImages") -> None:
        """Whether the model takes images is known only once it has been planned."""
        self._images = images if isinstance(images, NoImages) else ImageReader(images)

    def convert(
        self, job: Job, limits: Limits, is_wanted: _IsWanted = lambda: True
    ) -> Iterator[Tokens] | None:
        """The whole answer to a job that needs only the tokenizer."""
        prompt = job.prompt
        if isinstance(prompt, Detokenize):
            check_ids(prompt.ids, limits.vocab_size, "tokens")
            return echo.detokenized(prompt.ids, self.vocabulary)
        if not isinstance(prompt, Tokenize):
            return None
        wanted = prompt.prompt
        if isinstance(wanted, Chat):  # no grammar is needed
            choice = "none" if wanted.tool_choice == "none" else "auto"
            wanted = replace(wanted, schema_json=None, allowed_tools=[], forced_tool=None)
            wanted = replace(wanted, tool_choice=choice)
        any_length = Settings(truncate_prompt=-1)
        read = self._read(replace(job, prompt=wanted, settings=any_length), limits, is_wanted)
        return echo.tokenized(read.ids, prompt.count_only, limits.max_total_tokens)

    def prepare(
        self, job: Job, request_id: str, limits: Limits, is_wanted: _IsWanted = lambda: True
    ) -> Prepared:
        settings, field = self._defaults.fill(job.settings), job.field_names.get("prompt", "prompt")
        reading, (read, matcher) = self._read_once(job, limits, is_wanted)
        prompt = self._truncated(read.ids, settings, limits)
        if not prompt:
            raise BadRequest("The prompt is empty. Give at least one token.", field)
        if read.images and prompt is not read.ids:
            raise BadRequest(
                f"The prompt has {len(read.ids)} tokens, and one with images cannot be truncated. "
                "Shorten it.",
                "truncate_prompt_tokens",
            )
        max_tokens = self._max_tokens(job, len(prompt), field, limits)
        check_ids(prompt, limits.vocab_size, field)
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            check_ids(getattr(settings, name), limits.vocab_size, name)
        if matcher and settings.ignore_eos:
            raise BadRequest(
                "A grammar ends its answer, so ignore_eos cannot hold. Leave it out.", "ignore_eos"
            )

        end_tokens, size = self._end_tokens(settings), self.grammars.vocab_size
        restrictions = list(restrictions_of(settings, read, end_tokens, self.vocabulary, size))
        constraint = None
        if matcher or restrictions:
            constraint = TokenConstraint(size, read.grammar, matcher, restrictions, job.delivered)
        counts = [n for n in (settings.logprobs, settings.prompt_logprobs) if n is not None]
        echoes_scores = settings.echo and settings.logprobs is not None
        scores_prompt = echoes_scores or settings.prompt_logprobs is not None
        request = Request(
            request_id,
            prompt,
            max_tokens,
            _sampling(settings, job.choice),
            generated=job.delivered,
            end_tokens=end_tokens,
            logprobs=max(counts, default=None),
            score_prompt=scores_prompt and not job.delivered,
            constraint=constraint,
            idle=job.idle,
            cache_salt=job.cache_salt,
            header_tokens=read.header_tokens if prompt is read.ids else 0,
            prediction=read.prediction,
            images=read.images,
        )
        return Prepared(
            request, Transcript(job, request, self.vocabulary, read), constraint, reading
        )

    def _end_tokens(self, settings: Settings) -> frozenset[int]:
        vocabulary = self.vocabulary
        own = frozenset() if settings.ignore_eos else vocabulary.end_tokens
        spelled = [t for t in map(vocabulary.id_of, settings.stop) if t in vocabulary.special]
        return own.union(settings.stop_token_ids, spelled)

    def _read_once(
        self, job: Job, limits: Limits, is_wanted: _IsWanted
    ) -> tuple[_Reading | None, _Read]:
        if not isinstance(job.prompt, Chat | Text | TokenIds):
            raise BadRequest(
                "This model generates text, and makes no embeddings or rankings. Use an "
                "embedding model or a cross-encoder.",
                "model",
            )
        guide, truncate = job.settings.guide, job.settings.truncate_prompt
        if isinstance(job.prompt, TokenIds) and not guide:
            return None, (ReadPrompt(job.prompt.ids), None)
        # What the choices of a request have in common, and a reading depends on.
        common = Job(
            "",
            job.prompt,
            Settings(guide=guide, truncate_prompt=truncate),
            job.created,
            field_names=job.field_names,
            tenant=job.tenant,
            cache_salt=job.cache_salt,
        )
        digest = sha256(msgspec.msgpack.encode((common, limits))).digest()
        if isinstance(job.prompt, ChatWithImages):
            reading = self._image_readings.setdefault(digest, _Reading())
        else:
            reading = self._readings(digest)
        with reading.lock:
            if reading.outcome is None:
                reading.outcome = self._outcome(common, limits, is_wanted)
        if isinstance(reading.outcome, BadRequest):
            raise reading.outcome
        return reading, reading.outcome

    def _outcome(self, job: Job, limits: Limits, is_wanted: _IsWanted) -> _Read | BadRequest:
        try:
            read = self._read(job, limits, is_wanted)
        except BadRequest as error:
            return error.with_traceback(None)  # whose frames hold the images read so far
        if read.grammar is None:
            return read, None
        for omission in read.grammar.omissions:
            if omission not in self._omissions and len(self._omissions) < _MOST_OMISSIONS_LOGGED:
                self._omissions.add(omission)
                log.info("A schema that is not strict is enforced only in part: %.300r", omission)
        # Each compile can take as much memory as its trial did, so a tenant has one at a time.
        with self._compiling.setdefault(job.tenant, threading.Lock()):
            return read, self.grammars.compile(read.grammar.lark)

    def _read(self, job: Job, limits: Limits, is_wanted: _IsWanted) -> ReadPrompt:
        if not isinstance(job.prompt, ChatWithImages):
            return self._read_text(job, limits)
        if isinstance(self._images, NoImages):
            raise BadRequest(
                f"This model takes no images, because {self._images.reason}. Leave them out, or "
                "use another model.",
                job.field_names.get("prompt", "prompt"),
                "images_not_supported",
            )
        processor, images = self._images.processor, self._images.read(job, limits, is_wanted)
        expansions = [processor.expansion(image) for image in images]
        texts = ImageTexts(processor.placeholder, processor.written, expansions)
        read = self._read_text(replace(job, prompt=replace(job.prompt, images=[])), limits, texts)
        return dataclasses.replace(read, images=place(images, read.ids, processor.token))

    def _read_text(self, job: Job, limits: Limits, images: ImageTexts | None = None) -> ReadPrompt:
        if self._isolated is None:
            return self._reader(job, limits, images)
        prompt, fields = job.prompt, [job.field_names.get("prompt", "prompt")]
        if isinstance(prompt, Chat) and prompt.tools_json != b"[]":
            fields.append("tools")
        if job.settings.guide or (isinstance(prompt, Chat) and prompt.schema_json):
            fields.append(guide_field(job))
        return self._isolated.call(job.tenant, fields, job, limits, images)

    def _truncated(self, ids: list[int], settings: Settings, limits: Limits) -> list[int]:
        kept, total = settings.truncate_prompt, limits.max_total_tokens
        if kept == -1:
            kept = min(self._max_input_tokens or total, total - (settings.max_tokens or 1))
        if not kept or not 0 < kept < len(ids):
            return ids
        return ids[-kept:] if settings.truncation_side == "left" else ids[:kept]

    def _max_tokens(self, job: Job, length: int, field: str, limits: Limits) -> int:
        wanted, total = job.settings.max_tokens, limits.max_total_tokens
        longest = min(self._max_input_tokens or total, total - (wanted != 0))
        if length > longest:
            finding = (
                f"The prompt has {length} tokens, and this model takes at most {longest}. "
                "Shorten it."
            )
            raise overflow_error(total, finding, field)
        room = max(total - length, len(job.delivered))  # its last worker may have had more
        if wanted is None or (job.settings.shrink_to_fit and wanted > room):
            wanted = room
        if length + wanted > total:
            name = job.field_names.get("max_tokens", "max_tokens")
            finding = (
                f"The prompt's {length} tokens and {name} of {wanted} make {length + wanted}. "
                f"Lower {name} to {total - length} or less."
            )
            raise overflow_error(total, finding, name)
        return wanted


def _sampling(settings: Settings, choice: int) -> Sampling:
    return Sampling(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        repetition_penalty=settings.repetition_penalty,
        logit_bias=settings.logit_bias,
        seed=settings.seed,
        choice=choice,
    )


def check_ids(ids: Iterable[int], size: int, field: str) -> None:
    if (highest := max(ids, default=0)) >= size:
        raise BadRequest(
            f"{field} holds the token id {highest}, and this model's end at {size - 1}. Send "
            "text, or ids from this model's tokenizer.",
            field,
        )
