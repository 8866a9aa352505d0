"""What a worker process runs once its model is loaded."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from headrace_queue.cards import Card
from headrace_queue.claimer import CLAIM_BYTES, Taker
from headrace_queue.messages import Refused
from headrace_queue.worker_link import Attempt, WorkerLink
from headrace_workers.errors import BadRequest

log = logging.getLogger(__name__)

_THREADS = 64
_MOST_CLAIMED_AT_ONCE = 16
_ENOUGH_OF_A_LANE = 8  # jobs in preparation


class Service(Taker, Protocol):
    step_started_s: float | None
    """While a step runs, when it began."""

    def run(self) -> None:
        """Step for ever, on the thread that loaded the model."""

    def release(self, attempt: Attempt) -> None:
        """Forget an attempt. Called from any thread."""

    def describe(self, card: Card) -> None:
        """Fill in the card's limits and load."""


class Preparer:
    """Prepares each claimed job on a thread of its own, which mostly waits for the sandbox."""

    def __init__(self, link: WorkerLink, prepare: Callable[[Attempt], None]) -> None:
        self._link, self._prepare = link, prepare
        self._threads = ThreadPoolExecutor(_THREADS, "prepare")
        self._pending: set[Attempt] = set()

    @property
    def room(self) -> int:
        return min(_MOST_CLAIMED_AT_ONCE, _THREADS - len(self._pending))

    def _lanes_with(self, jobs: int) -> set[str]:
        """Those that have at least so many jobs in preparation."""
        counts = Counter(attempt.lane for attempt in list(self._pending))
        return {lane for lane, count in counts.items() if count >= jobs}

    def sated_lanes(self) -> set[str]:
        """No more is taken from these for now, so that slow jobs delay only their own tenant."""
        return self._lanes_with(_ENOUGH_OF_A_LANE)

    def overfed_lanes(self) -> set[str]:
        """Reservations have taken these well past their share of the threads."""
        return self._lanes_with(_ENOUGH_OF_A_LANE + _MOST_CLAIMED_AT_ONCE)

    def bulky_lanes(self) -> set[str]:
        sizes = Counter[str]()
        for attempt in list(self._pending):
            sizes[attempt.lane] += attempt.size
        return {lane for lane, size in sizes.items() if size >= CLAIM_BYTES}

    def submit(self, attempt: Attempt) -> None:
        self._pending.add(attempt)
        self._threads.submit(self._run, attempt)

    def _run(self, attempt: Attempt) -> None:
        try:
            if attempt.member in self._link.attempts:
                self._prepare(attempt)
        except BadRequest as error:
            self._link.send(
                attempt, Refused(message=str(error), code=error.code, param=error.param)
            )
        except Exception as error:
            log.exception("Job %s could not be prepared.", attempt.job.id)
            message = (
                f"The worker could not prepare this request ({type(error).__name__}). See its log."
            )
            self._link.send(attempt, Refused(status=500, message=message))
        finally:
            self._pending.discard(attempt)
