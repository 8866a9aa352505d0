"""What a worker process runs once its model is loaded."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from headrace_queue.cards import Card
from headrace_queue.claimer import Taker
from headrace_queue.messages import Refused
from headrace_queue.worker_link import Attempt, WorkerLink
from headrace_workers.errors import BadRequest

log = logging.getLogger(__name__)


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
    """Templates, tokenizing and grammars, on threads of their own so that none stalls another."""

    def __init__(self, link: WorkerLink, prepare: Callable[[Attempt], None]) -> None:
        self._link, self._prepare = link, prepare
        self._threads = ThreadPoolExecutor(16, "prepare")
        self.pending: set[Attempt] = set()

    def submit(self, attempt: Attempt) -> None:
        self.pending.add(attempt)
        self._threads.submit(self._run, attempt)

    def _run(self, attempt: Attempt) -> None:
        try:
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
            self.pending.discard(attempt)
