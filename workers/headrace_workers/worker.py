"""A worker process's life: start, serve, and leave no job behind on the way out."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from headrace_queue.cards import Card, CardAdapter, new_worker_id
from headrace_queue.claimer import Claimer
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.messages import Cordon, Drain
from headrace_queue.worker_link import Attempt, WorkerLink
from headrace_workers.errors import StuckStep, describe_failure
from headrace_workers.ranks.member import Member
from headrace_workers.ranks.watch import TICK_S
from headrace_workers.service import Service
from headrace_workers.startup.phases import Phases
from headrace_workers.startup.services import WorkerSettings, lasting_objects, start_service

log = logging.getLogger(__name__)

_LAST_CLAIM_S = 0.5  # after its last job, in which one that is still queued would be claimed

Starter = Callable[[WorkerSettings, Phases, WorkerLink], Service]


def _never() -> bool:
    return False


class Worker:
    """The calling thread only watches, so it can act even while the engine's thread is stuck.

    When `run` ends, that thread may still be inside a step: leave the process with os._exit.
    With a `member`, this is rank 0 of several.
    """

    def __init__(
        self, settings: WorkerSettings, start: Starter | None = None, member: Member | None = None
    ) -> None:
        self.id = settings.worker_id or new_worker_id()
        self._settings, self._start = settings, start or partial(start_service, member=member)
        self._watch = member.watch if member else None
        self.on_ready: Callable[[], None] = lambda: None
        self._phases = Phases()
        self._orders: SimpleQueue[Drain | Cordon | BaseException] = SimpleQueue()
        self._link = WorkerLink(settings.redis_url, self._card, self._release, self._orders.put)
        self._service: Service | None = None
        self._claimer: Claimer | None = None
        self._cordoned = False

    def drain(self) -> None:
        """Safe to call from any thread, and from a signal handler."""
        self._orders.put(Drain())

    def run(self) -> None:
        """Returns after a drain or a cordon. Raises what stopped the worker otherwise."""
        for loop in (self._link.run_sender, self._link.run_listener, self._serve):
            self._spawn(loop)
        error = None
        try:
            self._live()
        except BaseException as failure:
            error = failure

        if self._claimer:
            self._claimer.stop()
        attempts = list(self._link.attempts.values())
        self._link.hand_back(attempts, crashed=error is not None)
        if self._service:
            log.info("Handed back %d jobs.", len(attempts))
        if self._watch:
            error = self._watch.blame(error) if error else None
            self._watch.end(error)
        last_card = None
        if error and not self._service:
            last_card = self._card()
            last_card.state, last_card.error = "failed", describe_failure(error)
        self._link.close(last_card)
        if error:
            raise error

    def _live(self) -> None:
        """Returns when the jobs that are left should be handed back."""
        order = self._await_order()
        if not self._claimer:
            return
        if isinstance(order, Cordon):
            self._cordon(self._claimer)
            if not self._finish_jobs(math.inf):
                return

        settings = self._settings
        deadline_s = time.monotonic() + max(settings.finish_timeout_s, settings.cordon_timeout_s)
        if settings.finish_timeout_s and not self._cordoned and self._serve_while_pool_stops():
            return
        self._cordon(self._claimer)
        card = self._card()
        self._finish_jobs(deadline_s, unless=lambda: self._link.has_twin(card))

    def _cordon(self, claimer: Claimer) -> None:
        """The card is written before the peers' are read. So of two workers that stop at once, at
        least one sees that it cannot count on the other."""
        self._cordoned = True
        claimer.cordon()
        with suppress(*REDIS_ERRORS):
            self._link.refresh_card()

    def _serve_while_pool_stops(self) -> bool:
        """Takes even queued jobs, since no other worker will. True if told again to stop.

        A request that came after the order to stop shows that the pool is not stopping.
        """
        asked_at = time.time()

        def pool_goes_on() -> bool:
            jobs = [attempt.job for attempt in list(self._link.attempts.values())]
            return any(job.created > asked_at and not job.idle for job in jobs)

        deadline_s = time.monotonic() + self._settings.finish_timeout_s
        return self._finish_jobs(deadline_s, unless=pool_goes_on, batch_lines=False)

    def _finish_jobs(
        self, deadline_s: float, unless: Callable[[], bool] = _never, batch_lines: bool = True
    ) -> bool:
        """True if an order to stop has cut the wait short."""
        busy_s = time.monotonic()

        def is_over() -> bool:
            nonlocal busy_s
            now_s = time.monotonic()
            if any(batch_lines or not a.job.idle for a in list(self._link.attempts.values())):
                busy_s = now_s
            return unless() or now_s > min(deadline_s, busy_s + _LAST_CLAIM_S)

        if self._link.attempts and not is_over():
            log.info("Finishing %d jobs before the exit.", len(self._link.attempts))
        while order := self._await_order(is_over):
            if isinstance(order, Drain):
                return True
        return False

    def _await_order(self, is_over: Callable[[], bool] = _never) -> Drain | Cordon | None:
        """Raises the failure of any thread, or of any rank."""
        limit_s, watched, waits = self._settings.step_timeout_s, None, 0
        while not is_over():
            with suppress(Empty):
                order = self._orders.get(timeout=TICK_S)
                if isinstance(order, BaseException):
                    raise order
                return order
            if self._watch:
                self._watch.tick()
            # Waits are counted, not timed, so a process that was frozen whole is not blamed.
            step = self._service.step_started_s if self._service else None
            watched, waits = step, waits + 1 if step and step == watched else 0
            if TICK_S * waits > limit_s:
                raise StuckStep(
                    f"An engine step has run for over {limit_s:g} s. If steps on this device are "
                    "that slow, raise --step-timeout."
                )
        return None

    def _serve(self) -> None:
        started_s = time.monotonic()
        with lasting_objects():
            self._service = self._start(self._settings, self._phases, self._link)
        if self._watch:
            self._watch.note_serving()
        self._claimer = Claimer(self._link, self._card, self._service)
        self._spawn(self._claimer.run)
        log.info(
            "Worker %s serves %s, after %.1f s.",
            self.id,
            self._settings.served_name,
            time.monotonic() - started_s,
        )
        self.on_ready()
        self._service.run()

    def _spawn(self, loop: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                loop()
            except BaseException as error:
                self._orders.put(error)

        threading.Thread(target=guarded, name=loop.__name__, daemon=True).start()

    def _release(self, attempt: Attempt) -> None:
        if self._service:
            self._service.release(attempt)

    def _card(self) -> Card:
        card = Card(self.id, self._settings.served_name, socket.gethostname())
        card.aliases, card.cordoned = list(self._settings.aliases), self._cordoned
        card.phase, card.phase_seconds = self._phases.current, self._phases.seconds
        for name, path in self._settings.engine.adapters.items():  # until the service knows better
            card.adapters[name] = CardAdapter(path)
        if self._service:
            card.state, card.phase = "ready", "serving"
            self._service.describe(card)
        return card
