"""Taking jobs from the queues, in fair turns and as fast as a worker has room for them."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec

from headrace_queue import keys, payloads
from headrace_queue.cards import Card, load_bound
from headrace_queue.connection import REDIS_ERRORS, connect
from headrace_queue.jobs import images_of
from headrace_queue.shares import Shares
from headrace_queue.worker_link import Attempt, WorkerLink

log = logging.getLogger(__name__)

_CLAIM_BYTES = 8 << 10  # of prompts in one claim, which the next tenant must wait behind
_BYTES_A_TOKEN = 4  # a prompt is charged for before it has been tokenized
_IMAGE_BYTES = 1024 * _BYTES_A_TOKEN  # what an image counts as, whatever its file's size
_DEFERENCE_S = 0.02
_POLL_S = 0.002
_LOOK_EVERY_S = 0.05
_ACTIVE_S = 60

# At a soft limit a lane is passed over. At a hard one its reserved jobs are handed back too.
_SOFT_PREPARING_JOBS, _HARD_PREPARING_JOBS = 8, 24
_SOFT_BACKLOG_STEPS, _HARD_BACKLOG_STEPS = 2, 8
_HARD_MASK_S = 0.05


@dataclass(slots=True)
class LaneLoad:
    """What one lane's jobs ask of a worker now."""

    preparing_jobs: int = 0
    preparing_bytes: int = 0
    backlog_steps: float = 0.0  # prompt tokens still to be prefilled, over a step's budget
    mask_s: float = 0.0  # that its running grammars add to each step

    @property
    def is_backlogged(self) -> bool:
        return self.backlog_steps >= _SOFT_BACKLOG_STEPS

    def at_soft_limit(self, in_bulk: bool) -> bool:
        return (
            self.is_backlogged
            or self.preparing_jobs >= _SOFT_PREPARING_JOBS
            or (self.preparing_bytes >= _CLAIM_BYTES and not in_bulk)
            or self.at_hard_limit()
        )

    def at_hard_limit(self) -> bool:
        return (
            self.backlog_steps >= _HARD_BACKLOG_STEPS
            or self.preparing_jobs >= _HARD_PREPARING_JOBS
            or self.mask_s > _HARD_MASK_S
        )


class Appetite(NamedTuple):
    live: int
    idle: int
    loads: Mapping[str, LaneLoad]  # by lane; one that is left out has none


class Taker(Protocol):
    def appetite(self) -> Appetite:
        """How many jobs of each sort could be taken now."""

    def take(self, attempt: Attempt) -> None:
        """Must not block."""


class _Queue(NamedTuple):
    key: str
    scope: str  # the model's name, or an adapter's `keys.scope`
    adapter: str  # that adapter's fingerprint
    lane: str = ""  # the tenant's lane that it counts as, unless it is resumed or reserved


def _scopes(card: Card) -> dict[str, str]:
    """The model's, and each adapter's with its fingerprint."""
    adapters = card.served_adapters.items()
    return {card.model: ""} | {keys.scope(card.model, name): mark for name, mark in adapters}


class _Queues:
    """Those that one worker takes from: its model's, and each of its adapters'."""

    def __init__(self, card: Card, tenants: Mapping[str, list[str]]) -> None:
        """`tenants` has the named keys of each scope."""
        self.reserved: list[_Queue] = []
        self.resumed: dict[bool, list[_Queue]] = {False: [], True: []}  # by whether they are idle
        self.lanes: dict[bool, list[_Queue]] = {False: [], True: []}
        for scope, adapter in _scopes(card).items():
            self.reserved.append(_Queue(keys.reserved(scope, card.id), scope, adapter))
            # A job that was begun by a worker of the first release is known by its weights alone.
            marks = [adapter] if adapter else [card.fingerprint, card.weights_fingerprint]
            for idle in (False, True):
                for mark in filter(None, marks):
                    key = keys.resumed(scope, mark, idle)
                    self.resumed[idle].append(_Queue(key, scope, adapter))
                for tenant in ("", *tenants.get(scope, ())):
                    key, lane = keys.lane(scope, tenant, idle), keys.lane(card.model, tenant, idle)
                    self.lanes[idle].append(_Queue(key, scope, adapter, lane))


class Claimer:
    def __init__(self, link: WorkerLink, describe: Callable[[], Card], taker: Taker) -> None:
        self._link, self._describe, self._taker = link, describe, taker
        self._card, self._cordoned = describe(), False
        self._redis = connect(link.url)
        self._queues, self._looked_s = _Queues(self._card, {}), 0.0
        self._shares = {idle: Shares() for idle in (False, True)}
        self._claimed_s: dict[str, float] = {}  # when each lane's queue last gave a job
        self._named_tenants = 0
        self._default_active_until_s = 0.0  # the default key is never listed in Redis
        self._stopping, self._stopped = threading.Event(), threading.Event()

    def run(self) -> None:
        while not self._stopping.is_set():
            appetite = self._taker.appetite()
            try:
                attempts = self._claim(appetite)
            except REDIS_ERRORS as error:
                self._link.outage.began(error)
                self._stopping.wait(0.1)
                continue
            if not attempts:
                continue
            self._link.adopt(attempts)
            if suspect := next((a for a in attempts if a.job.alone), None):
                self._run_alone(suspect)
            else:
                self._share_out(attempts, appetite.loads)
        self._stopped.set()

    def cordon(self) -> None:
        self._cordoned = True
        with suppress(*REDIS_ERRORS):
            self._link.wake_claimer()

    def stop(self) -> None:
        """Returns once no pop is waiting, lest it take a job that this worker hands back."""
        self._stopping.set()
        with suppress(*REDIS_ERRORS):
            self._link.wake_claimer()
            self._stopped.wait(timeout=3)

    def _share_out(self, attempts: list[Attempt], loads: Mapping[str, LaneLoad]) -> None:
        """A reservation passes the lanes. One that is handed back waits in its own instead."""
        overloaded = {lane for lane, load in loads.items() if load.at_hard_limit()}
        unwanted = [a for a in attempts if a.reserved and a.lane in overloaded]
        if unwanted:
            self._link.hand_back(unwanted)
        for attempt in attempts:
            if attempt not in unwanted:
                self._taker.take(attempt)

    def _claim(self, appetite: Appetite) -> list[Attempt]:
        if appetite.live <= 0 or (self._cordoned and self._link.has_twin(self._card)):
            time.sleep(_POLL_S)
            return []
        if time.monotonic() - self._looked_s > _LOOK_EVERY_S:
            self._look_around()
        resumed, reserved = self._queues.resumed, self._queues.reserved
        if self._cordoned:  # the last of its kind finishes what the others have handed back
            idle = resumed[True] if appetite.idle > 0 else []
            return self._poll(resumed[False] + idle, appetite)
        loads, in_bulk = appetite.loads, self._bulk_room(appetite.live) > 0
        throttled = {lane for lane, load in loads.items() if load.at_soft_limit(in_bulk)}
        lanes = self._lanes(False, throttled)
        if not self._is_contended and any(load.is_backlogged for load in loads.values()):
            # Resumed and reserved jobs can only be the same key's, so they wait as its lane does.
            return self._poll(lanes, appetite)
        load = len(self._link.attempts)
        if load > load_bound([load, *(peer.jobs for peer in self._link.peers)]):
            # The others get the first pick. Should they be full or dead, this one still serves.
            attempts = self._pop(reserved, appetite, _DEFERENCE_S)
            return attempts or self._pop(resumed[False] + lanes, appetite, _DEFERENCE_S)
        queues = resumed[False] + reserved + lanes
        if appetite.idle > 0:
            queues += resumed[True] + self._lanes(True, throttled)
        if throttled:  # that will soon change, and Redis times short waits coarsely
            return self._poll(queues, appetite)
        return self._pop(queues, appetite, 1 if appetite.idle > 0 else _DEFERENCE_S)

    @property
    def _is_contended(self) -> bool:
        """Whether several keys have had jobs lately."""
        default_is_active = time.monotonic() < self._default_active_until_s
        return self._named_tenants + default_is_active > 1

    def _bulk_room(self, room: int) -> int:
        """How many jobs may be claimed whatever their size.

        A lone key need not claim in small turns, but it leaves a slot for a key that may come.
        """
        return 0 if self._is_contended else room - 1

    def _look_around(self) -> None:
        """Learns of new tenants, and of adapters that have come or gone."""
        card = self._card = self._describe()
        scopes = _scopes(card)
        pipe: Any = self._redis.pipeline(transaction=False)
        for scope in scopes:
            pipe.zrange(keys.tenants(scope), 0, -1)
        tenants = {
            scope: [tenant.decode() for tenant in listed]
            for scope, listed in zip(scopes, pipe.execute(), strict=True)
        }
        self._named_tenants = len(set[str]().union(*tenants.values()))
        self._queues, self._looked_s = _Queues(card, tenants), time.monotonic()
        lanes = self._queues.lanes[False] + self._queues.lanes[True]
        self._claimed_s = {queue.key: self._claimed_s.get(queue.key, 0.0) for queue in lanes}

    def _lanes(self, idle: bool, throttled: Collection[str]) -> list[_Queue]:
        """A tenant has one share, in which its queues for the model and the adapters take turns."""
        shares = self._shares[idle]
        shares.settle({attempt.account for attempt in list(self._link.attempts.values())})
        queues = [queue for queue in self._queues.lanes[idle] if queue.lane not in throttled]
        turns = shares.in_turn(dict.fromkeys(queue.lane for queue in queues))
        places = {lane: place for place, lane in enumerate(turns)}
        return sorted(queues, key=lambda queue: (places[queue.lane], self._claimed_s[queue.key]))

    def _poll(self, queues: list[_Queue], appetite: Appetite) -> list[Attempt]:
        if queues and self._redis.exists(*(queue.key for queue in queues)):
            return self._pop(queues, appetite, _DEFERENCE_S)
        time.sleep(_POLL_S)
        return []

    def _pop(self, queues: list[_Queue], appetite: Appetite, wait_s: float) -> list[Attempt]:
        """Jobs from the first of the queues that has any."""
        by_key = {queue.key: queue for queue in queues}
        popped: Any = self._redis.bzpopmin(list(by_key), wait_s)
        if not popped:
            return []
        queue, first = by_key[popped[0].decode()], popped[1].decode()
        attempts, left = self._fetch(queue, [first])
        if attempts and left:
            room = appetite.idle if attempts[0].job.idle else appetite.live
            turn = min(room, _CLAIM_BYTES // attempts[0].size)
            more = max(turn, self._bulk_room(room)) - 1
            if more > 0:
                rest: Any = self._redis.zpopmin(queue.key, more)
                others, left = self._fetch(queue, [member.decode() for member, _ in rest])
                attempts += others
        self._charge(queue, attempts, drained=not left)
        return attempts

    def _fetch(self, queue: _Queue, members: list[str]) -> tuple[list[Attempt], int]:
        """The members' jobs, and how many are left in their queue."""
        if keys.WAKE in members:
            self._looked_s = 0.0
        pipe: Any = self._redis.pipeline(transaction=False)
        for member in members:
            pipe.getdel(keys.payload(queue.scope, member))
        *stored, left = pipe.zcard(queue.key).execute()

        attempts: list[Attempt] = []
        fetched: dict[str, Any] = {}  # parts, by key
        for member, payload in zip(members, stored, strict=True):
            if not payload:  # it was cancelled, or outlived its gateway
                continue
            try:
                references = payloads.references(payload)
                for key in set(references.values()) - fetched.keys():
                    fetched[key] = self._redis.get(key)
                parts = {field: fetched[key] for field, key in references.items()}
                if all(parts.values()):  # else its gateway will miss the job, and store it again
                    job = payloads.unpack(payload, parts)
                    size = len(payload) + len(parts.get("prompt", b""))
                    size += sum(_IMAGE_BYTES - len(image.data) for image in images_of(job.prompt))
                    lane = keys.lane(self._card.model, job.tenant, job.idle)
                    is_reserved = queue in self._queues.reserved
                    attempts.append(Attempt(member, job, lane, size, is_reserved, queue.adapter))
            except msgspec.DecodeError as error:
                log.warning("Job %s cannot be read (%s). Is its gateway newer?", member, error)
        return attempts, left

    def _charge(self, queue: _Queue, attempts: list[Attempt], drained: bool) -> None:
        if attempts and queue.lane:
            self._shares[attempts[0].job.idle].served(queue.lane, drained)
            self._claimed_s[queue.key] = time.monotonic()
        for attempt in attempts:
            if not attempt.job.tenant:
                self._default_active_until_s = time.monotonic() + _ACTIVE_S
            shares, tokens = self._shares[attempt.job.idle], attempt.size / _BYTES_A_TOKEN
            attempt.virtual_time = shares.virtual_time(attempt.lane)
            attempt.account = shares.charge(attempt.lane, attempt.job.weight, tokens)

    def _run_alone(self, suspect: Attempt) -> None:
        """Until it makes a token. Should the worker die meanwhile, nobody else is harmed."""
        attempts = self._link.attempts
        self._link.hand_back(a for a in list(attempts.values()) if a is not suspect)
        self._taker.take(suspect)
        while suspect.member in attempts and suspect.next_number < 2:
            if self._stopping.wait(0.005):
                return
