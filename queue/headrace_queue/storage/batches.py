"""A batch's progress. Each change is one script, so gateways may race without doubling a line."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis

from headrace_queue.storage.store import Record, Store

ACTIVE = "hrs:active-batches"
LEASE_S = 5

# KEYS: state, done, output, errors. ARGV: expiry, then line number, kind and result for each.
_RECORD = """
local status = redis.call('HGET', KEYS[1], 'status')
if status ~= 'in_progress' and status ~= 'cancelling' then return end
for i = 2, #ARGV, 3 do
  if redis.call('SETBIT', KEYS[2], ARGV[i], 1) == 0 then
    redis.call('RPUSH', ARGV[i + 1] == 'completed' and KEYS[3] or KEYS[4], ARGV[i + 2])
    redis.call('HINCRBY', KEYS[1], ARGV[i + 1], 1)
    redis.call('HINCRBY', KEYS[1], ARGV[i + 1] .. '_bytes', #ARGV[i + 2])
  end
end
for i = 2, 4 do redis.call('EXPIREAT', KEYS[i], ARGV[1]) end
"""

# KEYS: state. ARGV: the statuses that it may have, then fields and values.
_MOVE = """
local status = redis.call('HGET', KEYS[1], 'status')
if not status or not string.find(ARGV[1], status, 1, true) then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return 1
"""

# KEYS: lease. ARGV: holder, seconds.
_HOLD = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""


async def active_batches(redis: Redis) -> list[tuple[str, str]]:
    """The owner and id of each batch that has not ended, oldest first."""
    members: Any = await redis.zrange(ACTIVE, 0, -1)
    return [msgspec.json.decode(member, type=tuple[str, str]) for member in members]


class StoredBatch:
    """Its record never changes. Its state is a hash: a status, times and counts."""

    def __init__(self, store: Store, record: Record) -> None:
        self.store, self.record, self.id = store, record, str(record.body["id"])
        self._redis = store.redis
        self._state, self._done, self._lease = (
            store.key("batch", self.id, p) for p in ("state", "done", "lease")
        )

    @classmethod
    async def find(cls, store: Store, id: str) -> "StoredBatch | None":
        record = await store.get("batch", id)
        return cls(store, record) if record else None

    @staticmethod
    async def cancelling(store: Store, ids: Sequence[str]) -> list[str]:
        """Those of the batches that are being cancelled, in one round trip."""
        pipe = store.redis.pipeline(transaction=False)
        for id in ids:
            pipe.hget(store.key("batch", id, "state"), "status")
        statuses = await pipe.execute()
        return [id for id, status in zip(ids, statuses, strict=True) if status == b"cancelling"]

    @staticmethod
    async def retire(store: Store, id: str) -> None:
        await store.redis.zrem(ACTIVE, msgspec.json.encode((store.owner, id)))

    @property
    def kept_until(self) -> int:
        return int(self.record.extra["kept_until"])

    def file_id(self, kind: str) -> str:
        """Of the file that holds the completed lines, or the failed."""
        return f"file-{self.id.removeprefix('batch_')}-{kind}"

    async def create(self, input_file: Record) -> None:
        store, body = self.store, self.record.body
        store.write(pipe := self._redis.pipeline(), "batch", self.record, self.kept_until)
        pipe.hset(self._state, "status", "validating").expireat(self._state, self.kept_until)
        # The input must outlast the batch, even if it was to expire sooner.
        needed_until = max(input_file.body["expires_at"], body["expires_at"] + 86_400)
        pipe.expireat(store.key("file", body["input_file_id"], "content"), needed_until)
        pipe.zadd(ACTIVE, {msgspec.json.encode((store.owner, self.id)): time.time()})
        size = len(msgspec.json.encode(self.record))
        async with store.storing("batch", self.id, size, self.kept_until):
            await pipe.execute()

    async def state(self) -> dict[str, str]:
        return {k.decode(): v.decode() for k, v in (await self._redis.hgetall(self._state)).items()}

    async def is_running(self) -> bool:
        status = await self._redis.hget(self._state, "status")
        return status in (b"validating", b"in_progress", b"cancelling", b"finalizing")

    async def move(self, allowed: Sequence[str], fields: Mapping[str, object]) -> bool:
        """Sets fields of the state, if its status is among those allowed."""
        words = [word for pair in fields.items() for word in pair]
        return bool(await self._redis.eval(_MOVE, 1, self._state, " ".join(allowed), *words))

    async def hold(self, holder: str) -> bool:
        """Takes the lease or renews it."""
        return bool(await self._redis.eval(_HOLD, 1, self._lease, holder, LEASE_S))

    async def done_lines(self) -> bytes:
        """A bitmap, high bit first."""
        return bytes(await self._redis.get(self._done) or b"")

    async def record_results(self, results: Sequence[tuple[int, str, bytes]]) -> None:
        """Each is a line's index, completed or failed, and its JSON. Only a line's first counts."""
        files = [
            self.store.key("file", self.file_id(kind), "content")
            for kind in ("completed", "failed")
        ]
        words = [word for result in results for word in result]
        await self._redis.eval(_RECORD, 4, self._state, self._done, *files, self.kept_until, *words)

    async def publish_file(self, body: dict[str, Any], lines: int) -> None:
        """Results are kept even if they pass the cap; nothing new is accepted until some go."""
        await self.store.account(body["id"], body["bytes"], body["expires_at"], capped=False)
        self.store.write_file(pipe := self._redis.pipeline(), body, lines)
        await pipe.execute()
