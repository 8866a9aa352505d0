"""Limits on an API key that all gateways share.

Nothing is reserved ahead of use, and an open request is a lease that its gateway must renew. So
neither a cancel nor a killed gateway can leak any of a key's allowance.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from redis.asyncio import Redis

from headrace_queue.connection import REDIS_ERRORS

_WINDOW_MS = 60_000  # it opens at a key's first use
_LEASE_S = 5.0
_RENEW_EVERY_S = 1.0


@dataclass(frozen=True)
class Quota:
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_requests: int | None = None


@dataclass(frozen=True)
class Window:
    limit: int
    remaining: int
    reset_s: float


@dataclass(frozen=True)
class Admission:
    exceeded: Literal["requests", "tokens", "concurrency"] | None
    windows: dict[str, Window]


class Quotas:
    def __init__(self, redis: Redis, now_s: Callable[[], float]) -> None:
        self._redis, self._now_s = redis, now_s
        self._open: dict[str, set[str]] = defaultdict(set)
        self._closed: dict[str, set[str]] = defaultdict(set)
        self._spent: Counter[str] = Counter()
        self._changed = asyncio.Event()

    async def admit(self, name: str, quota: Quota, request: str) -> Admission:
        """Call `release` afterwards, whatever the outcome."""
        pipe, now_s = self._redis.pipeline(), self._now_s()
        self._write_changes(pipe)  # so that this gateway's last request is never counted as open
        done = len(pipe)
        limits = {"requests": quota.requests_per_minute, "tokens": quota.tokens_per_minute}
        for unit, limit in limits.items():
            if limit:
                _count(pipe, _key(name, unit), int(unit == "requests")).pttl(_key(name, unit))
        if quota.concurrent_requests:
            self._open[name].add(request)
            pipe.zremrangebyscore(_key(name, "open"), 0, now_s)
            self._lease(pipe, name, {request}).zcard(_key(name, "open"))
        replies = (await pipe.execute())[done:]

        used, reset_s = {}, {}
        for unit in (unit for unit, limit in limits.items() if limit):
            (_, used[unit], reset_ms), replies = replies[:3], replies[3:]
            reset_s[unit] = max(reset_ms, 0) / 1000
        exceeded: Literal["requests", "tokens", "concurrency"] | None = None
        if quota.requests_per_minute and used["requests"] > quota.requests_per_minute:
            exceeded = "requests"
        elif quota.tokens_per_minute and used["tokens"] >= quota.tokens_per_minute:
            exceeded = "tokens"
        elif quota.concurrent_requests and replies[-1] > quota.concurrent_requests:
            exceeded = "concurrency"
        windows = {
            unit: Window(limit, max(0, limit - used[unit]), reset_s[unit])
            for unit, limit in limits.items()
            if limit
        }
        return Admission(exceeded, windows)

    def spend(self, name: str, tokens: int) -> None:
        self._spent[name] += tokens

    def release(self, name: str, request: str) -> None:
        if request in self._open.get(name, ()):
            self._open[name].remove(request)
            self._closed[name].add(request)
        self._changed.set()

    async def run(self) -> None:
        renewed_s = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_EVERY_S):
                    await self._changed.wait()
            self._changed.clear()
            pipe = self._redis.pipeline()
            self._write_changes(pipe)
            if self._now_s() - renewed_s > _RENEW_EVERY_S / 2:
                renewed_s = self._now_s()
                for name, requests in self._open.items():
                    if requests:
                        self._lease(pipe, name, requests, only_held=True)
            with suppress(*REDIS_ERRORS):  # leases run out by themselves
                await pipe.execute()

    def _write_changes(self, pipe: Any) -> None:
        for name, requests in self._closed.items():
            pipe.zrem(_key(name, "open"), *requests)
        for name, tokens in self._spent.items():
            _count(pipe, _key(name, "tokens"), tokens)
        self._closed.clear()
        self._spent.clear()

    def _lease(self, pipe: Any, name: str, requests: set[str], only_held: bool = False) -> Any:
        key = _key(name, "open")
        pipe.zadd(key, dict.fromkeys(requests, self._now_s() + _LEASE_S), xx=only_held)
        return pipe.pexpire(key, int(1000 * _LEASE_S))


def _key(name: str, unit: str) -> str:
    return f"hr1:quota:{name}:{unit}"


def _count(pipe: Any, key: str, amount: int) -> Any:
    return pipe.set(key, 0, px=_WINDOW_MS, nx=True).incrby(key, amount)
