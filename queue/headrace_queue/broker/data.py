"""The broker's keys. Each public method is the Redis command of that name, as far as we use it."""

import heapq
import time
from typing import Any

from headrace_queue.broker.resp import Reply


class Data:
    """Every collection is a dict: a sorted set maps to scores, and a set to nothing."""

    def __init__(self) -> None:
        self._values: dict[bytes, Any] = {}
        self._deadlines_s: dict[bytes, float] = {}

    def forget_expired(self) -> None:
        for key in list(self._deadlines_s):
            self._find(key)

    def do_keys(self, _pattern: bytes) -> Reply:
        self.forget_expired()
        return list(self._values)

    def do_exists(self, *keys: bytes) -> Reply:
        return sum(self._find(key) is not None for key in keys)

    def do_del(self, *keys: bytes) -> Reply:
        return sum(self.do_getdel(key) is not None for key in keys)

    def do_pexpire(self, key: bytes, ms: bytes) -> Reply:
        if exists := self._find(key) is not None:
            self._deadlines_s[key] = time.monotonic() + int(ms) / 1000
        return exists

    def do_pttl(self, key: bytes) -> Reply:
        if self._find(key) is None:
            return -2
        deadline_s = self._deadlines_s.get(key)
        return -1 if deadline_s is None else int(1000 * (deadline_s - time.monotonic()))

    def do_set(self, key: bytes, value: bytes, *options: bytes) -> Reply:
        if b"NX" in options and self._find(key) is not None:
            return None
        if b"XX" in options and self._find(key) is None:
            return None
        self.do_del(key)
        self._values[key] = value
        if b"PX" in options:
            self.do_pexpire(key, options[options.index(b"PX") + 1])
        return "OK"

    def do_get(self, key: bytes) -> Reply:
        value: Reply = self._find(key)
        return value

    def do_getdel(self, key: bytes) -> Reply:
        value: Reply = self._find(key)
        self._values.pop(key, None)
        self._deadlines_s.pop(key, None)
        return value

    def do_incrby(self, key: bytes, amount: bytes) -> Reply:
        total = int(self._find(key) or 0) + int(amount)
        if not -(2**63) <= total < 2**63:
            raise OverflowError
        self._values[key] = b"%d" % total
        return total

    def do_hset(self, key: bytes, field: bytes, value: bytes) -> Reply:
        return self._add(key, {field: value})

    def do_hgetall(self, key: bytes) -> Reply:
        return [part for item in self._items(key).items() for part in item]

    def do_sadd(self, key: bytes, *members: bytes) -> Reply:
        return self._add(key, dict.fromkeys(members))

    def do_smembers(self, key: bytes) -> Reply:
        return list(self._items(key))

    def do_zadd(self, key: bytes, *words: bytes) -> Reply:
        return self._add(key, dict(zip(words[1::2], map(float, words[::2]), strict=True)))

    def do_zcard(self, key: bytes) -> Reply:
        return len(self._items(key))

    def do_zmscore(self, key: bytes, *members: bytes) -> Reply:
        return list(map(self._items(key).get, members))

    def do_zrange(self, key: bytes, first: bytes, last: bytes) -> Reply:
        count = int(last) + 1 or len(self._items(key))
        return [member for _, member in self._lowest(key, count)[int(first) :]]

    def do_zpopmin(self, key: bytes, count: bytes = b"1") -> list[Reply]:
        lowest = self._lowest(key, int(count))
        self.do_zrem(key, *(member for _, member in lowest))
        return [part for score, member in lowest for part in (member, score)]

    def do_zremrangebyscore(self, key: bytes, low: bytes, high: bytes) -> Reply:
        return self.do_zrem(
            key, *(m for m, s in self._items(key).items() if float(low) <= s <= float(high))
        )

    def do_zrem(self, key: bytes, *members: bytes) -> Reply:
        items = self._items(key)
        before = len(items)
        for member in members:
            items.pop(member, None)
        if not items:
            self.do_del(key)
        return before - len(items)

    do_hdel = do_srem = do_zrem

    def _find(self, key: bytes) -> Any:
        if self._deadlines_s.get(key, float("inf")) <= time.monotonic():
            del self._values[key], self._deadlines_s[key]
        return self._values.get(key)

    def _items(self, key: bytes) -> dict[bytes, Any]:
        return self._find(key) or {}

    def _add(self, key: bytes, added: dict[bytes, Any]) -> int:
        items = self._items(key)
        before = len(items)
        items.update(added)
        if items:
            self._values[key] = items
        return len(items) - before

    def _lowest(self, key: bytes, count: int) -> list[tuple[float, bytes]]:
        return heapq.nsmallest(count, ((s, m) for m, s in self._items(key).items()))
