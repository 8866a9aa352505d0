"""Taking jobs from the queues, as fast as a worker has room for them."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from headrace_queue import keys
from headrace_queue.cards import Card, load_bound
from headrace_queue.connection import REDIS_ERRORS, connect
from headrace_queue.jobs import Job
from headrace_queue.worker_link import Attempt, WorkerLink

log = logging.getLogger(__name__)

_WAKE = "wake"  # a member without a payload
_DEFERENCE_S = 0.02


class Appetite(NamedTuple):
    live: int
    idle: int


class Taker(Protocol):
    def appetite(self) -> Appetite:
        """How many jobs of each sort could be taken now."""

    def take(self, attempt: Attempt) -> None:
        """Must not block."""


class Claimer:
    def __init__(self, link: WorkerLink, card: Card, taker: Taker) -> None:
        self._link, self._taker, self._model = link, taker, card.model
        self._redis = connect(link.url)
        self._own = keys.reserved(card.model, card.id)
        self._live = [keys.shared(card.model, False, card.fingerprint), keys.shared(card.model)]
        self._idle = [
            keys.shared(card.model, True, card.fingerprint),
            keys.shared(card.model, True),
        ]
        self._decode = msgspec.msgpack.Decoder(Job).decode
        self._stopping, self._stopped = threading.Event(), threading.Event()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                attempts = self._claim()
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
                for attempt in attempts:
                    self._taker.take(attempt)
        self._stopped.set()

    def stop(self) -> None:
        """Returns once no pop is waiting, lest it take a job that this worker hands back."""
        self._stopping.set()
        with suppress(*REDIS_ERRORS):
            pipe: Any = self._redis.pipeline()
            pipe.zadd(self._own, {_WAKE: 0}).pexpire(self._own, 1000).execute()
            self._stopped.wait(timeout=3)

    def _claim(self) -> list[Attempt]:
        appetite = self._taker.appetite()
        if appetite.live <= 0:
            time.sleep(0.002)
            return []
        load = len(self._link.attempts)
        if load > load_bound([load, *self._link.peer_loads]):
            # The others get the first pick. Should they be full or dead, this one still serves.
            if attempts := self._pop([self._own], appetite, _DEFERENCE_S):
                return attempts
            return self._pop(self._live, appetite, _DEFERENCE_S)
        queues = [self._live[0], self._own, self._live[1]]
        if appetite.idle > 0:
            return self._pop(queues + self._idle, appetite, 1)
        return self._pop(queues, appetite, _DEFERENCE_S)

    def _pop(self, queues: list[str], appetite: Appetite, wait_s: float) -> list[Attempt]:
        first: Any = self._redis.bzpopmin(queues, wait_s)
        if not first:
            return []
        queue, members = first[0].decode(), [first[1].decode()]
        if (more := (appetite.idle if queue in self._idle else appetite.live) - 1) > 0:
            rest: Any = self._redis.zpopmin(queue, more)
            members += [member.decode() for member, _ in rest]
        pipe = self._redis.pipeline(transaction=False)
        for member in members:
            pipe.getdel(keys.payload(self._model, member))

        attempts = []
        for member, payload in zip(members, pipe.execute(), strict=True):
            try:
                if payload:  # else it was cancelled, or outlived its gateway
                    attempts.append(Attempt(member, self._decode(payload)))
            except msgspec.DecodeError as error:
                log.warning("Job %s cannot be read (%s). Is its gateway newer?", member, error)
        return attempts

    def _run_alone(self, suspect: Attempt) -> None:
        """Until it makes a token. Should the worker die meanwhile, nobody else is harmed."""
        attempts = self._link.attempts
        self._link.hand_back(a for a in list(attempts.values()) if a is not suspect)
        self._taker.take(suspect)
        while suspect.member in attempts and suspect.next_number < 2:
            if self._stopping.wait(0.005):
                return
