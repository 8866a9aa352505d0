"""One request's jobs, from the queue to their last token."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import msgspec

from headrace_gateway import limits
from headrace_gateway.admin.metrics import Metrics
from headrace_gateway.errors import ApiError
from headrace_queue.dispatcher import Dispatcher
from headrace_queue.flight import Flight
from headrace_queue.jobs import Job, Prompt, Settings
from headrace_queue.messages import Accepted, Refused, Tokens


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
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        if self.n > 1 and self.n * len(msgspec.msgpack.encode(self.prompts)) > limits.QUEUED_BYTES:
            message = (
                f"The prompt times n of {self.n} is over {limits.QUEUED_BYTES:,} bytes. Lower n."
            )
            raise ApiError(400, message, "n", "too_large")


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def body(self) -> dict[str, object]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


class Generation:
    """Entering queues the jobs; leaving cancels whichever are unfinished.

    Entries are heard without ever waiting for the client. They gather here until it is ready.
    """

    def __init__(
        self,
        order: Order,
        dispatcher: Dispatcher,
        metrics: Metrics,
        *,
        idle: bool = False,
        spend: Callable[[int], None] | None = None,
        on_overflow: Callable[[], None] | None = None,
    ) -> None:
        self.usage = Usage()
        self._order, self._dispatcher, self._meters = order, dispatcher, metrics.of(order.model)
        self._idle, self._spend, self._on_overflow = idle, spend, on_overflow
        self._unaccepted = self._unfinished = len(order.prompts) * order.n
        self._flights: list[Flight] = []
        self._unread: list[tuple[int, Tokens]] = []
        self._most_unread: int | None = None  # set while the client is being written to
        self._started_s, self._first_token_s = time.monotonic(), [0.0] * self._unfinished
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        order, stem = self._order, secrets.token_hex(8)
        for index in range(self._unfinished):
            prompt, choice = divmod(index, order.n)
            names = dict(order.field_names)
            job = Job(
                f"{stem}-{index}",
                order.prompts[prompt],
                order.settings,
                order.created,
                choice,
                self._idle,
                names,
            )
            affinity = order.affinities[prompt] if order.affinities else None
            listener = partial(self._hear, index)
            self._flights.append(
                self._dispatcher.submit(order.model, job, listener, order.head_start_s, affinity)
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        self._flights.clear()  # they refer back to this, and the cycle would wait for the collector

    async def accepted(self) -> None:
        """Until this returns, any failure can still be an HTTP status."""
        while self._unaccepted and not self._error:
            await self._news()
        if self._unaccepted and self._error:
            raise self._error

    async def batches(self) -> AsyncIterator[list[tuple[int, Tokens]]]:
        """All the entries that have come since the last batch, each with its job's index."""
        while self._unread or self._unfinished:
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
        parts: list[list[Tokens]] = [[] for _ in self._flights]
        async for batch in self.batches():
            for index, entry in batch:
                parts[index].append(entry)
        return [joined(entries) for entries in parts]

    def _news(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _cancel(self) -> None:
        for flight in self._flights:
            self._dispatcher.cancel(flight)

    def _hear(self, index: int, entry: Accepted | Tokens | Refused) -> None:
        if isinstance(entry, Tokens):
            self._count(index, entry)
            self._unread.append((index, entry))
            if self._most_unread and len(self._unread) > self._most_unread and self._on_overflow:
                self._cancel()
                self._on_overflow()
        elif isinstance(entry, Accepted):
            self._unaccepted -= 1
            if not self._idle:
                self._meters.queue_wait.observe(time.monotonic() - self._started_s)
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

    def _count(self, index: int, entry: Tokens) -> None:
        usage, meters, count = self.usage, self._meters, len(entry.ids)
        usage.completion_tokens += count
        if entry.reasoning:
            usage.reasoning_tokens += count
        meters.output_tokens.inc(count)
        if self._spend:
            self._spend(count)
        if not self._first_token_s[index]:
            self._first_token_s[index] = time.monotonic()
            if not self._idle:
                meters.first_token.observe(self._first_token_s[index] - self._started_s)
            if index % self._order.n == 0:
                usage.cached_tokens += entry.cached_tokens
                meters.cached_tokens.inc(entry.cached_tokens)
        if entry.finish:
            self._unfinished -= 1
            if not self._idle and (later := len(self._flights[index].job.delivered) - 1) > 0:
                meters.per_token.observe((time.monotonic() - self._first_token_s[index]) / later)


def joined(entries: Sequence[Tokens]) -> Tokens:
    last = entries[-1]
    return Tokens(
        ids=[token for entry in entries for token in entry.ids],
        text="".join(entry.text for entry in entries),
        finish=last.finish,
        logprobs=None if last.logprobs is None else [x for e in entries for x in e.logprobs or ()],
        reasoning="".join(entry.reasoning for entry in entries),
        calls=[call for entry in entries for call in entry.calls or ()],
        vectors=last.vectors,
    )
