"""Prometheus metrics. Counters are this gateway's own; gauges describe the whole pool."""

from collections.abc import Iterator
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

from headrace_queue.dispatcher import Dispatcher

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)


class Meters(NamedTuple):
    queue_wait: Histogram
    first_token: Histogram
    per_token: Histogram
    prompt_tokens: Counter
    cached_tokens: Counter
    output_tokens: Counter


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_PoolCollector(dispatcher))
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"headrace_{name}_seconds", meaning, ["model"], registry=registry, buckets=_SECONDS
            )

        def counter(name: str, meaning: str, label: str = "model") -> Counter:
            return Counter(f"headrace_{name}", meaning, [label], registry=registry)

        self._requests = counter("requests", "API requests, by status.", "status")
        self._errors = counter("errors", "Failed API requests, by kind.", "kind")
        self._families = Meters(
            histogram("queue_wait", "From arrival until a worker accepts the job."),
            histogram("first_token", "From arrival until the first token."),
            histogram("per_token", "A job's mean time between tokens."),
            counter("prompt_tokens", "Prompt tokens."),
            counter("cached_tokens", "Prompt tokens that the prefix cache supplied."),
            counter("output_tokens", "Tokens generated."),
        )
        self._by_model: dict[str, Meters] = {}

    def of(self, model: str) -> Meters:
        """Only for a model that is served, so that no client can invent labels."""
        if model not in self._by_model:
            self._by_model[model] = Meters._make(family.labels(model) for family in self._families)
        return self._by_model[model]

    def count_request(self, status: int, error_kind: str | None) -> None:
        self._requests.labels(status).inc()
        if error_kind:
            self._errors.labels(error_kind).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _PoolCollector(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"headrace_{name}", meaning, labels=["model", *labels])

        depth = gauge("queue_depth", "Jobs that no worker has claimed.", "lane")
        workers = gauge("workers", "Workers, by state.", "state")
        jobs = gauge("worker_jobs", "Jobs that a worker holds.", "worker")
        cache = gauge("cache_used_ratio", "The share of a worker's KV cache in use.", "worker")
        for name, model in self._dispatcher.pool.models.items():
            depth.add_metric([name, "live"], model.queued)
            depth.add_metric([name, "batch"], model.queued_idle)
            for state in ("starting", "ready", "failed"):
                workers.add_metric([name, state], sum(card.state == state for card in model.cards))
            for card in model.ready:
                jobs.add_metric([name, card.id], card.jobs)
                cache.add_metric([name, card.id], card.cache_used)

        resumed = CounterMetricFamily(
            "headrace_resumed_jobs", "Jobs queued again.", labels=["model", "reason"]
        )
        for labels, count in self._dispatcher.resumed.items():
            resumed.add_metric(labels, count)
        up = GaugeMetricFamily(
            "headrace_redis_up", "Whether Redis takes writes.", int(self._dispatcher.connected)
        )
        yield from (depth, workers, jobs, cache, resumed, up)
