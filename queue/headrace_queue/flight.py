"""A job in the care of its gateway, and the rules for which entries count. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from headrace_queue import keys
from headrace_queue.cards import Card
from headrace_queue.jobs import Job
from headrace_queue.messages import Accepted, Alive, Entry, HandedBack, Refused, Tokens
from headrace_queue.outages import Trouble
from headrace_queue.payloads import Part
from headrace_queue.suspicion import Suspicion

Listener = Callable[[Accepted | Tokens | Refused], None]


class Verdict(Enum):
    FORWARD = auto()
    HOLD = auto()  # keep it in `held`, until an entry is forwarded
    IGNORE = auto()
    DROP = auto()  # the sender should not be running this
    RETRY = auto()


class Resumption(NamedTuple):
    """What a job came to under another gateway."""

    delivered: list[int]
    fingerprint: str


@dataclass(eq=False, slots=True)
class Group:
    """What the jobs of one request have in common."""

    unfinished: int = 1
    parts: set[Part] = field(default_factory=set)
    served_s: float = 0.0  # when a worker last spoke of any of them


@dataclass(eq=False, slots=True)
class Flight:
    model: str
    job: Job  # holds the attempt's number and the ids delivered
    listener: Listener
    score: float  # its place in any queue
    group: Group = field(default_factory=Group)
    parts: dict[str, Part] = field(default_factory=dict)
    scope: str = ""  # of its queues and its payload, as `ServedModel.scope`
    queue: str = ""
    reserved: bool = False
    counted_on: Card | None = None  # added to its jobs, until its next card says so itself
    fingerprint: str = ""
    accepted: bool = False  # by some attempt
    suspicion: Suspicion = field(default_factory=Suspicion)
    trouble: Trouble | None = None  # why Redis refused its latest write
    stored_bytes: int = 0  # its payload, and its share of the group's parts

    # Of the current attempt:
    worker: str | None = None  # the first to speak
    next_number: int = 0
    steps: int = 0
    progressed: bool = False
    held: list[Tokens] = field(default_factory=list)
    queued_s: float = 0.0
    stored_s: float = 0.0  # when its payload's life was last renewed
    heard_s: float = 0.0  # from its worker, or by being seen in its queue

    @property
    def member(self) -> str:
        return keys.member(self.job.gateway, self.job.id, self.job.attempt)

    @property
    def lane(self) -> str:
        return keys.lane(self.scope, self.job.tenant, self.job.idle)

    @property
    def waiting_since_s(self) -> float:
        """A job that waits behind others of its request is not kept waiting by the pool."""
        return max(self.queued_s, self.group.served_s)

    def is_claimed_by(self, entry: Entry) -> bool:
        """Whether this is the first word of the current attempt. Ask before it is judged."""
        return self.worker is None and entry.attempt == self.job.attempt

    def judge(self, worker: str, entry: Entry, now_s: float) -> Verdict:
        if self.suspicion.deaths and type(entry) is not HandedBack:
            self.suspicion.worker_lives(worker)
        if entry.attempt != self.job.attempt or (self.worker or worker) != worker:
            return Verdict.DROP
        self.worker = worker
        self.heard_s = self.group.served_s = now_s
        if entry.number < self.next_number:
            return Verdict.IGNORE
        if entry.number > self.next_number:
            return Verdict.RETRY
        if type(entry) is Alive:
            self.steps = max(self.steps, entry.steps)
            return Verdict.IGNORE
        self.next_number += 1
        if type(entry) is Tokens:
            if entry.partial:
                return Verdict.HOLD
            self.job.delivered += entry.ids
            if not self.progressed:
                self.progressed = True
                self.suspicion.job_progressed()
        elif type(entry) is Accepted:
            self.fingerprint = entry.fingerprint
            repeated, self.accepted = self.accepted, True
            return Verdict.IGNORE if repeated else Verdict.FORWARD
        elif type(entry) is HandedBack:
            if entry.crashed:
                self.worker_died()
            return Verdict.RETRY
        return Verdict.FORWARD

    def resume(self, resumption: Resumption) -> None:
        self.job.delivered = list(resumption.delivered)
        self.fingerprint, self.accepted = resumption.fingerprint, True

    def worker_died(self) -> None:
        if self.worker and not self.progressed:
            self.suspicion.worker_died(self.worker, self.steps)

    def begin_attempt(self, now_s: float, reserved_for: str | None = None) -> None:
        job = self.job
        job.attempt += 1
        job.alone = self.suspicion.must_run_alone
        self.worker, self.next_number, self.steps, self.progressed = None, 0, 0, False
        self.held.clear()
        self.queued_s = self.stored_s = self.heard_s = now_s
        self.reserved = reserved_for is not None
        if reserved_for:
            self.queue = keys.reserved(self.scope, reserved_for)
        elif job.delivered:
            self.queue = keys.resumed(self.scope, self.fingerprint, job.idle)
        else:
            self.queue = self.lane
