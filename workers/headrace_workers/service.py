"""What a worker process runs once its model is loaded."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from headrace_queue.cards import Card
from headrace_queue.claimer import LaneLoad, Taker
from headrace_queue.messages import Refused
from headrace_queue.worker_link import Attempt, WorkerLink
from headrace_workers.errors import BadRequest, Dropped

log = logging.getLogger(__name__)

_THREADS = 64
_MOST_CLAIMED_AT_ONCE = 16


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

    def loads(self) -> defaultdict[str, LaneLoad]:
        """What each lane has in preparation, so that slow jobs delay only their own tenant."""
        loads = defaultdict[str, LaneLoad](LaneLoad)
        for attempt in list(self._pending):
            loads[attempt.lane].preparing_jobs += 1
            loads[attempt.lane].preparing_bytes += attempt.size
        return loads

    def submit(self, attempt: Attempt) -> None:
        self._pending.add(attempt)
        self._threads.submit(self._run, attempt)

    def _run(self, attempt: Attempt) -> None:
        try:
            if attempt.member in self._link.attempts:
                self._prepare(attempt)
        except Dropped:
            pass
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
