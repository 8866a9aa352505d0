"""Prometheus metrics. Counters are this gateway's own; gauges describe the whole pool."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace_gateway.storage import Storage
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.dispatcher import Dispatcher
from headrace_queue.storage.batches import RUNNING, BatchProgress, progress_of_active

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)
_REQUEST_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_FINISH_REASONS = ("stop", "length", "tool_calls", "cancelled", "error")
_REDIS_PATIENCE_S = 1.0  # a scrape matters most when Redis is in trouble


class Meters(NamedTuple):
    queue_wait: Histogram
    first_token: Histogram
    per_token: Histogram
    request: Histogram
    prompt_tokens: Counter
    cached_tokens: Counter
    output_tokens: Counter
    finished: Mapping[str, Counter]  # by reason


class Metrics:
    def __init__(self, dispatcher: Dispatcher, storage: Storage) -> None:
        self._dispatcher, self._storage = dispatcher, storage
        registry = self._registry = CollectorRegistry()
        registry.register(_PoolCollector(dispatcher))
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(
                f"headrace_{name}_seconds", meaning, ["model"], registry=registry, buckets=buckets
            )

        def counter(name: str, meaning: str, label: str = "model") -> Counter:
            return Counter(f"headrace_{name}", meaning, [label], registry=registry)

        self._requests = counter("requests", "API requests, by status.", "status")
        self._errors = counter("errors", "Failed API requests, by kind.", "kind")
        self._finished = Counter(
            "headrace_finished_jobs",
            "Jobs, by why they ended.",
            ["model", "reason"],
            registry=registry,
        )
        lines = counter("batch_lines", "Batch lines answered.", "result")
        self.batch_lines = {result: lines.labels(result) for result in ("completed", "failed")}
        ended = counter("ended_batches", "Batches that ended, by status.", "status")
        endings = "completed", "failed", "cancelled", "expired"
        self.ended_batches = {status: ended.labels(status) for status in endings}
        self._families = (
            histogram("queue_wait", "From arrival until a worker accepts the job."),
            histogram("first_token", "From arrival until the first token."),
            histogram("per_token", "A job's mean time between tokens."),
            histogram("request", "From arrival until a request's last token.", _REQUEST_SECONDS),
            counter("prompt_tokens", "Prompt tokens."),
            counter("cached_tokens", "Prompt tokens that the prefix cache supplied."),
            counter("output_tokens", "Tokens generated."),
        )
        self._by_model: dict[str, Meters] = {}

    def of(self, model: str) -> Meters:
        """Only for a model that is served, so that no client can invent labels."""
        if model not in self._by_model:
            finished = {reason: self._finished.labels(model, reason) for reason in _FINISH_REASONS}
            labelled = [family.labels(model) for family in self._families]
            self._by_model[model] = Meters._make([*labelled, finished])
        return self._by_model[model]

    def count_request(self, status: int, error_kind: str | None) -> None:
        self._requests.labels(status).inc()
        if error_kind:
            self._errors.labels(error_kind).inc()

    async def render(self) -> bytes:
        """The gauges of batches are left out while Redis cannot say what they are."""
        text = generate_latest(self._registry)
        if self._storage.available and self._dispatcher.connected:
            with suppress(*REDIS_ERRORS):
                async with asyncio.timeout(_REDIS_PATIENCE_S):
                    batches = await progress_of_active(self._storage.redis)
                text += generate_latest(_BatchCollector(batches))
        return text


class _BatchCollector(Collector):
    def __init__(self, batches: list[BatchProgress]) -> None:
        self._batches = batches

    def collect(self) -> Iterator[Metric]:
        count = GaugeMetricFamily(
            "headrace_batches", "Batches that have not ended.", labels=["status"]
        )
        for status in RUNNING:
            count.add_metric([status], sum(batch.status == status for batch in self._batches))
        yield count
        lines = sum(batch.total - batch.completed - batch.failed for batch in self._batches)
        yield GaugeMetricFamily("headrace_batch_backlog_lines", "Their unanswered lines.", lines)


class _PoolCollector(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"headrace_{name}", meaning, labels=["model", *labels])

        def counter(name: str, meaning: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"headrace_{name}", meaning, labels=["model", "worker"])

        depth = gauge("queue_depth", "Jobs that no worker has claimed.", "lane")
        workers = gauge("workers", "Workers, by state.", "state")
        jobs = gauge("worker_jobs", "Jobs that a worker holds.", "worker")
        cache = gauge("cache_used_ratio", "The share of a worker's KV cache in use.", "worker")
        preemptions = counter("preemptions", "Sequences that a worker set aside to make room.")
        drafted = counter("drafted_tokens", "Tokens that a worker guessed ahead.")
        accepted = counter("accepted_tokens", "Drafted tokens that were right.")
        for name, model in self._dispatcher.pool.models.items():
            depth.add_metric([name, "live"], model.queued)
            depth.add_metric([name, "batch"], model.queued_idle)
            states = ["cordoned" if card.cordoned else card.state for card in model.cards]
            for state in ("starting", "ready", "cordoned", "failed"):
                workers.add_metric([name, state], states.count(state))
            for card in model.ready:
                jobs.add_metric([name, card.id], card.jobs)
                cache.add_metric([name, card.id], card.cache_used)
                preemptions.add_metric([name, card.id], card.preemptions)
                drafted.add_metric([name, card.id], card.drafted_tokens)
                accepted.add_metric([name, card.id], card.accepted_tokens)

        resumed = CounterMetricFamily(
            "headrace_resumed_jobs", "Jobs queued again.", labels=["model", "reason"]
        )
        for labels, count in self._dispatcher.resumed.items():
            resumed.add_metric(labels, count)
        up = GaugeMetricFamily(
            "headrace_redis_up", "Whether Redis takes writes.", int(self._dispatcher.connected)
        )
        yield from (depth, workers, jobs, cache, preemptions, drafted, accepted, resumed, up)
