"""A job in the care of its gateway, and the rules for which entries count. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from headrace_queue import keys
from headrace_queue.cards import Card
from headrace_queue.jobs import Job
from headrace_queue.messages import Accepted, Alive, Entry, HandedBack, Refused, Tokens

Listener = Callable[[Accepted | Tokens | Refused], None]

STRIKES_TO_RUN_ALONE = 2
STRIKES_TO_FAIL = 3


class Verdict(Enum):
    FORWARD = auto()
    IGNORE = auto()
    DROP = auto()  # the sender should not be running this
    RETRY = auto()


@dataclass(eq=False, slots=True)
class Flight:
    model: str
    job: Job  # holds the attempt's number and the ids delivered
    listener: Listener
    score: float  # its place in any queue
    queue: str = ""
    reserved: bool = False
    counted_on: Card | None = None  # added to its jobs, until its next card says so itself
    fingerprint: str | None = None
    accepted: bool = False  # by some attempt
    strikes: int = 0

    # Of the current attempt:
    worker: str | None = None  # the first to speak
    next_number: int = 0
    progressed: bool = False
    queued_s: float = 0.0
    heard_s: float = 0.0  # from its worker, or by being seen in its queue

    @property
    def member(self) -> str:
        return keys.member(self.job.gateway, self.job.id, self.job.attempt)

    def judge(self, worker: str, entry: Entry, now_s: float) -> Verdict:
        if entry.attempt != self.job.attempt or (self.worker or worker) != worker:
            return Verdict.DROP
        self.worker, self.heard_s = worker, now_s
        if entry.number < self.next_number:
            return Verdict.IGNORE
        if entry.number > self.next_number:
            return Verdict.RETRY
        if type(entry) is Alive:
            return Verdict.IGNORE
        self.next_number += 1
        if type(entry) is Tokens:
            self.job.delivered += entry.ids
            self.progressed, self.strikes = True, 0
        elif type(entry) is Accepted:
            self.fingerprint = entry.fingerprint
            repeated, self.accepted = self.accepted, True
            return Verdict.IGNORE if repeated else Verdict.FORWARD
        elif type(entry) is HandedBack:
            if entry.crashed:
                self.worker_died()
            return Verdict.RETRY
        return Verdict.FORWARD

    def worker_died(self) -> None:
        if self.worker and not self.progressed:
            self.strikes += 1

    def begin_attempt(self, now_s: float, reserved_for: str | None = None) -> None:
        job = self.job
        job.attempt += 1
        job.alone = self.strikes >= STRIKES_TO_RUN_ALONE
        self.worker, self.next_number, self.progressed = None, 0, False
        self.queued_s = self.heard_s = now_s
        self.reserved = reserved_for is not None
        if reserved_for:
            self.queue = keys.reserved(self.model, reserved_for)
        else:
            self.queue = keys.shared(
                self.model, job.idle, self.fingerprint if job.delivered else None
            )
