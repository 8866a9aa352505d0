"""One request's jobs, from the queue to their last token."""

import asyncio
import io
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Self

import msgspec

from headrace_gateway import limits
from headrace_gateway.access import DEFAULT
from headrace_gateway.errors import ApiError
from headrace_gateway.keyfile import Caller
from headrace_gateway.state import Gateway
from headrace_queue.dispatcher import MOST_WAITING_BYTES
from headrace_queue.flight import Flight, Resumption
from headrace_queue.jobs import Image, Job, Prompt, Settings, images_of
from headrace_queue.messages import Accepted, CallDelta, Extras, Logprob, Refused, Tokens
from headrace_queue.storage.usage import Use

if TYPE_CHECKING:
    from headrace_queue.otlp import Attributes, Span


@dataclass(frozen=True)
class Order:
    """What a request asks for: `n` jobs for each prompt."""

    model: str
    prompts: Sequence[Prompt]
    settings: Settings
    field_names: Mapping[str, str]
    n: int = 1
    head_start_s: float = 0.0
    affinities: Sequence[bytes] = ()  # one for each prompt
    cache_salt: str = ""
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.check_size()

    def check_size(self) -> None:
        if self.n > 1 and self.n * len(msgspec.msgpack.encode(self.prompts)) > limits.QUEUED_BYTES:
            message = (
                f"The prompt times n of {self.n} is over {limits.QUEUED_BYTES:,} bytes. Lower n."
            )
            raise ApiError(400, message, "n", "too_large")

    @property
    def jobs(self) -> int:
        return len(self.prompts) * self.n

    @property
    def images(self) -> list[Image]:
        return [image for prompt in self.prompts for image in images_of(prompt)]


def affinity_of(start: object) -> bytes:
    """What the prompts of one conversation have in common, in short."""
    return blake2b(msgspec.json.encode(start), digest_size=16).digest()


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    fingerprint: str = ""  # of the worker that serves the first job

    def add_output(self, entry: Tokens) -> None:
        self.completion_tokens += len(entry.ids)
        if entry.extras and entry.extras.reasoning_tokens is not None:
            self.reasoning_tokens += entry.extras.reasoning_tokens
        elif entry.reasoning:
            self.reasoning_tokens += len(entry.ids)
        if entry.extras and entry.extras.prediction:
            accepted, rejected = entry.extras.prediction
            self.accepted_prediction_tokens += accepted
            self.rejected_prediction_tokens += rejected

    def as_use(self, key: str, model: str) -> Use:
        return Use(key, model, self.prompt_tokens, self.cached_tokens, self.completion_tokens)

    def body(self) -> dict[str, object]:
        details = {"reasoning_tokens": self.reasoning_tokens}
        if self.accepted_prediction_tokens or self.rejected_prediction_tokens:
            details["accepted_prediction_tokens"] = self.accepted_prediction_tokens
            details["rejected_prediction_tokens"] = self.rejected_prediction_tokens
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": details,
        }


class Generation:
    """Entering queues the jobs; leaving cancels whichever are unfinished.

    Entries are heard without ever waiting for the client. They gather here until it is ready.

    Leaving also adds what was used to the ledger, unless `counted` is false. That is for work that
    another gateway may run again, which is counted by the write that stores its result.
    """

    def __init__(
        self,
        order: Order,
        gateway: Gateway,
        caller: Caller,
        *,
        idle: bool = False,
        streamed: bool = False,
        resumption: Resumption | None = None,  # of an order of one job
        on_overflow: Callable[[], None] | None = None,
        counted: bool = True,
    ) -> None:
        self.usage = Usage()
        self._order, self._caller, self._settings = order, caller, gateway.settings
        served = gateway.dispatcher.pool.find(order.model)
        self._model = served.name if served else order.model  # which may be an alias
        self._dispatcher, self._meters = gateway.dispatcher, gateway.metrics.of(self._model)
        self._idle, self._streamed = idle, streamed
        metered = not idle and caller.quota and caller.quota.tokens_per_minute
        self._spend = partial(gateway.quotas.spend, caller.name) if metered else None
        self._on_overflow = on_overflow
        self._ledger = gateway.ledger if counted else None
        self._tracer = gateway.tracer
        self._span: Span | None = None
        self._unaccepted = self._unfinished = order.jobs
        self._logprobs = 0  # that are held here at once, or will be
        self._flights: list[Flight] = []
        self._unread: list[tuple[int, Tokens]] = []
        self._most_unread: int | None = None  # set while the client is being written to
        self._started_s, self._first_token_s = time.monotonic(), [0.0] * self._unfinished
        self._resumption = resumption
        if resumption:  # another gateway has counted its prompt and its first token
            self._unaccepted, self._first_token_s = 0, [self._started_s]
        self._error: ApiError | None = None
        self._loop = asyncio.get_running_loop()  # asking for it at each token costs a system call
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        order, stem, salt = self._order, secrets.token_hex(8), self._cache_salt()
        tenant = "" if self._caller.name == DEFAULT.name else self._caller.name
        if not (self._idle or self._dispatcher.has_room(tenant)):
            message = (
                f"This key has over {MOST_WAITING_BYTES:,} bytes of requests waiting for a "
                "worker. Try again shortly."
            )
            raise ApiError(429, message, code="queue_full")
        self._span = self._tracer.begin(f"generate {self._model}") if self._tracer else None
        traceparent = self._span.traceparent if self._span else ""
        jobs = [
            Job(
                f"{stem}-{index}",
                order.prompts[index // order.n],
                order.settings,
                order.created,
                choice=index % order.n,
                idle=self._idle,
                field_names=dict(order.field_names),
                tenant=tenant,
                weight=self._caller.weight,
                cache_salt=salt,
                traceparent=traceparent,
            )
            for index in range(order.jobs)
        ]
        affinities = order.affinities if self._settings.affinity else ()
        self._flights = self._dispatcher.submit(
            self._model,
            jobs,
            self._hear,
            order.head_start_s,
            [salt + affinity for affinity in affinities for _ in range(order.n)],
            self._resumption,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        if self._ledger and self._is_chargeable():
            self._ledger.add(self.use)
        if self._unfinished:
            self._meters.finished["error" if self._error else "cancelled"].inc(self._unfinished)
        if self._span:
            error = self._error
            kind = (error.code or str(error.status_code)) if error else None
            self._span.end(self._attributes(), kind)
        self._flights.clear()  # they refer back to this, and the cycle would wait for the collector

    @property
    def use(self) -> Use:
        return self.usage.as_use(self._caller.name, self._model)

    @property
    def fingerprint(self) -> str:
        """Of the worker that took its first job."""
        return self._flights[0].fingerprint

    async def accepted(self) -> None:
        """Until this returns, any failure can still be an HTTP status."""
        while self._unaccepted and not self._error:
            await self._news()
        if self._error and (self._unaccepted or not self._unread):
            raise self._error

    async def batches(self) -> AsyncIterator[list[tuple[int, Tokens]]]:
        """All the entries that have come since the last batch, each with its job's index."""
        while self._unread or self._unfinished or self._error:
            if self._unread:
                batch, self._unread = self._unread, []
                self._most_unread = limits.UNREAD_ENTRIES + 64 * len(self._flights)
                yield batch
                self._most_unread = None
            elif self._error:
                raise self._error
            else:
                await self._news()

    async def choices(self) -> list[Tokens]:
        """Each job's entries, joined."""
        answers = [_Answer() for _ in self._flights]
        async for batch in self.batches():
            for index, entry in batch:
                answers[index].add(entry)
        return [answer.joined() for answer in answers]

    def _is_chargeable(self) -> bool:
        if not (self.usage.prompt_tokens or self.usage.completion_tokens):
            return False  # no worker took it, or it only asked for token ids
        if self._error:  # a client that got nothing will send it again
            return self._streamed and not self._unaccepted and self.usage.completion_tokens > 0
        return True

    def _attributes(self) -> "Attributes":
        return {
            "gen_ai.request.model": self._order.model,
            "gen_ai.response.model": self._model,
            "gen_ai.usage.input_tokens": self.usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": self.usage.cached_tokens,
            "gen_ai.usage.output_tokens": self.usage.completion_tokens,
            "headrace.key": self._caller.name,
            "headrace.lane": "batch" if self._idle else "live",
        }

    def _cache_salt(self) -> bytes:
        owner = DEFAULT.name if self._settings.share_prefix_cache else self._caller.name
        if owner == DEFAULT.name and not self._order.cache_salt:
            return b""
        scope = msgspec.json.encode([owner, self._order.cache_salt])
        return blake2b(scope, digest_size=16).digest()

    def _news(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _cancel(self) -> None:
        for flight in self._flights:
            self._dispatcher.cancel(flight)

    def _hear(self, index: int, entry: Accepted | Tokens | Refused) -> None:
        if isinstance(entry, Tokens):
            self._count(index, entry)
            self._unread.append((index, entry))
            if entry.logprobs and (self._unaccepted or not self._streamed):
                self._hold_logprobs(len(entry.ids), self._order.settings.logprobs)
                for logprob in entry.logprobs:  # a view would keep its whole message alive
                    logprob.packed_top = logprob.packed_top.copy()
            if self._most_unread and len(self._unread) > self._most_unread and self._on_overflow:
                self._cancel()
                self._on_overflow()
        elif isinstance(entry, Accepted):
            self._unaccepted -= 1
            settings = self._order.settings
            if settings.echo:  # it comes all at once, even in a stream
                self._hold_logprobs(entry.prompt_tokens, settings.logprobs)
            self._hold_logprobs(entry.prompt_tokens, settings.prompt_logprobs, "prompt_logprobs")
            if not self._idle:
                self._meters.queue_wait.observe(time.monotonic() - self._started_s)
            if index == 0:
                self.usage.fingerprint = entry.fingerprint
            if index % self._order.n == 0:
                self.usage.prompt_tokens += entry.prompt_tokens
                self._meters.prompt_tokens.inc(entry.prompt_tokens)
                if self._spend:
                    self._spend(entry.prompt_tokens)
        else:
            self._error = ApiError.of(entry)
            self._cancel()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _hold_logprobs(
        self, positions: int, alternatives: int | None, param: str = "logprobs"
    ) -> None:
        if alternatives is None:
            return
        self._logprobs += positions * (1 + alternatives)
        if self._logprobs > limits.LOGPROBS:
            settings, advice = self._order.settings, "Stream the reply"
            if settings.echo or settings.prompt_logprobs is not None or self._streamed:
                advice = "Send fewer prompts at once"
            message = (
                f"With these logprobs the reply would hold over {limits.LOGPROBS:,} "
                f"log-probabilities. {advice}, or ask for fewer alternatives."
            )
            self._error = ApiError(400, message, param, "too_large")
            self._unread.clear()
            self._cancel()

    def _count(self, index: int, entry: Tokens) -> None:
        usage, meters, count = self.usage, self._meters, len(entry.ids)
        usage.add_output(entry)
        meters.output_tokens.inc(count)
        if self._spend:
            self._spend(count)
        if not self._first_token_s[index]:
            self._first_token_s[index] = time.monotonic()
            if not self._idle:
                meters.first_token.observe(self._first_token_s[index] - self._started_s)
            if index == 0:  # until it has a token, a job may move to a worker with other weights
                usage.fingerprint = self._flights[0].fingerprint
            if index % self._order.n == 0:
                usage.cached_tokens += entry.cached_tokens
                meters.cached_tokens.inc(entry.cached_tokens)
        if entry.finish:
            self._unfinished -= 1
            meters.finished[entry.finish].inc()
            if not (self._idle or self._resumption or self._unfinished):
                meters.request.observe(time.monotonic() - self._started_s)
            later = len(self._flights[index].job.delivered) - 1
            if later > 0 and not (self._idle or self._resumption):
                meters.per_token.observe((time.monotonic() - self._first_token_s[index]) / later)


class _Answer:
    """One job's entries, gathered as they come, since each takes far more room than its text."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._text, self._reasoning = io.StringIO(), io.StringIO()
        self._logprobs: list[Logprob] = []
        self._calls: list[CallDelta] = []
        self._extras = Extras()
        self._last = Tokens()

    def add(self, entry: Tokens) -> None:
        for call in entry.calls or ():
            call.text_before += self._text.tell()
        if entry.extras:
            before, self._extras = self._extras, entry.extras
            before.prompt_logprobs += entry.extras.prompt_logprobs
            before.prompt_ids += entry.extras.prompt_ids
            self._extras.prompt_logprobs = before.prompt_logprobs
            self._extras.prompt_ids = before.prompt_ids
        self._ids += entry.ids
        self._text.write(entry.text)
        self._reasoning.write(entry.reasoning)
        self._logprobs += entry.logprobs or ()
        self._calls += entry.calls or ()
        self._last = entry

    def joined(self) -> Tokens:
        return Tokens(
            ids=self._ids,
            text=self._text.getvalue(),
            finish=self._last.finish,
            logprobs=None if self._last.logprobs is None else self._logprobs,
            reasoning=self._reasoning.getvalue(),
            calls=self._calls,
            vectors=self._last.vectors,
            extras=self._extras,
        )
