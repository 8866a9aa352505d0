"""How ranks notice that one of them has failed, and find out which. This does not import torch.

A collective cannot tell them: NCCL waits for a dead peer for ever, and gloo names only a socket.
So each rank posts a heartbeat and any failure of its own to the rendezvous store, and reads the
others'. Time is counted in ticks, so that ranks which were all frozen do not blame each other.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, json

from headrace_workers.errors import (
    RankFailed,
    RankSilent,
    StartupError,
    StuckStep,
    describe_failure,
    is_known,
)

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

log = logging.getLogger(__name__)

TICK_S = 0.1

_BEAT_S = 0.2
_ROLL_CALL_S = 5.0  # after a failure, a rank that is silent for so long is taken to be its cause
_LEAST_START_TIMEOUT_S = 60.0  # importing torch alone can outlast a short step timeout
_WAITING_MODULES = "torch.distributed", "torch.cuda"  # under NCCL, a host waits for its device


class _Heartbeat(Struct):
    number: int = 0
    busy_in: str | None = None  # where its engine's thread is, unless that waits for other ranks
    task: tuple[str, int] | None = None  # any that has a deadline, with its serial number


class _Failure(Struct):
    rank: int
    words: str
    trace: str | None  # unless the cause is a known one


class _Ending(Struct):
    cause: str | None  # None: the worker was asked to stop


class Watch:
    """The main thread calls `tick` every TICK_S, and `blame` and `end` on the way out.

    `find_death` says how a rank's process has ended, if it is this one's child and has.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        step_timeout_s: float,
        find_death: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.ending: _Ending | None = None  # rank 0's last word
        self._rank, self._find_death, self._step_timeout_s = rank, find_death, step_timeout_s
        self._timeout_s = max(step_timeout_s, _LEAST_START_TIMEOUT_S)
        self._store: Store | None = None
        self._store_error: RuntimeError | None = None
        self._heartbeats = [_Heartbeat()] * size
        self._counted = [0] * size  # the number of each rank's heartbeat at the last tick
        self._silent_s = dict.fromkeys([0] if rank else range(1, size), 0.0)
        self._own_failure: _Failure | None = None
        self._first_failure: _Failure | None = None
        self._own_task: tuple[str, int] | None = None
        self._serials = count()
        self._has_ended = False
        self._task_s: dict[tuple[int, tuple[str, int]], float] = {}  # by rank and task

    @property
    def has_started(self) -> bool:
        return self._store is not None

    def start(self, store: "Store") -> None:
        """To be called on the engine's thread, with a connection that nothing else uses."""
        self._store, engine = store, threading.get_ident()
        threading.Thread(target=self._beat, args=(store, engine), name="beat", daemon=True).start()

    def note_serving(self) -> None:
        self._timeout_s = self._step_timeout_s

    @contextmanager
    def deadline(self, task: str) -> Iterator[Callable[[], None]]:
        """Rank 0 gives this part of start-up a step's time, from each call of what is yielded."""

        def renew() -> None:
            self._own_task = task, next(self._serials)

        renew()
        try:
            yield renew
        finally:
            self._own_task = None

    def report(self, error: BaseException) -> None:
        """Posts a follower's failure. It must then stay, or its exit would look like the cause."""
        trace = None if is_known(error) else "".join(traceback.format_exception(error))
        self._own_failure = _Failure(self._rank, describe_failure(error), trace)

    def tick(self) -> None:
        """Raises if the worker cannot go on."""
        self._require_alive(self._timeout_s)
        if self._rank:
            return
        if self._first_failure:
            raise RankFailed(self._first_failure.words)
        tasks = [(rank, each.task) for rank, each in enumerate(self._heartbeats) if each.task]
        self._task_s = {task: self._task_s.get(task, 0.0) + TICK_S for task in tasks}
        for (rank, (task, _)), spent_s in self._task_s.items():
            if spent_s > self._timeout_s:
                raise StuckStep(
                    f"Rank {rank} has spent over {self._timeout_s:g} s on {task}. If that is only "
                    "slow, raise --step-timeout."
                )

    def blame(self, error: BaseException) -> BaseException:
        """The cause behind an error of rank 0, which may be no more than another rank's echo."""
        if isinstance(error, RankSilent | StartupError):
            return error
        try:
            self._call_roll()
        except RankFailed as death:
            return death
        failure = self._first_failure
        if failure:
            if failure.trace:
                log.error("Rank %d: %s", failure.rank, failure.trace.rstrip())
            return RankFailed(f"Rank {failure.rank} failed. {failure.words}")
        if isinstance(error, StuckStep):
            places = enumerate(heartbeat.busy_in for heartbeat in self._heartbeats)
            stuck = [f"Rank {rank} is in {place}." for rank, place in places if place]
            return StuckStep(" ".join([str(error), *stuck]))
        return error

    def end(self, cause: BaseException | None) -> None:
        """Stops the heartbeat, and tells the other ranks to exit."""
        self._has_ended = True
        if self._store is not None:
            ending = _Ending(describe_failure(cause) if cause else None)
            with suppress(RuntimeError):  # torchrun's store may be gone, as they will find too
                self._store.set("ending", _encode(ending))

    def _call_roll(self) -> None:
        """Returns when each rank that has joined has shown that it outlived the failure."""
        # The next two heartbeats may have been posted before it, and not yet counted.
        awaited = {rank: self._counted[rank] + 3 for rank in self._silent_s if self._counted[rank]}
        self._require_alive(self._timeout_s)
        while any(self._counted[rank] < number for rank, number in awaited.items()):
            time.sleep(TICK_S)
            self._require_alive(_ROLL_CALL_S)

    def _require_alive(self, timeout_s: float) -> None:
        death = self._find_death()
        if death:
            raise RankSilent(death)
        if self._store_error:
            raise RankFailed(
                f"The rendezvous store, on rank 0's machine, is lost: {self._store_error}"
            )
        if self._store is None:
            return
        for rank, silent_s in self._silent_s.items():
            number = self._heartbeats[rank].number
            self._silent_s[rank] = silent_s + TICK_S if number == self._counted[rank] else 0.0
            self._counted[rank] = number
            if self._silent_s[rank] > (timeout_s if number else self._timeout_s):
                state = "has been silent" if number else "has not joined"
                raise RankSilent(f"Rank {rank} {state} for {silent_s:.0f} s. See its log.")

    def _beat(self, store: "Store", engine_thread: int) -> None:
        keys = [f"heartbeat/{rank}" for rank in range(len(self._heartbeats))]
        try:
            for key in keys:  # reading an absent key would block
                store.compare_set(key, "", _encode(_Heartbeat()))
            for key in ("failure", "ending"):
                store.compare_set(key, "", "null")
            numbers = count(1)
            while not self._has_ended:
                if self._own_failure:  # only the first is kept
                    store.compare_set("failure", "null", _encode(self._own_failure))
                heartbeat = _Heartbeat(next(numbers), _busy_in(engine_thread), self._own_task)
                store.set(keys[self._rank], _encode(heartbeat))
                failure, ending, *heartbeats = store.multi_get(["failure", "ending", *keys])
                self._first_failure = json.decode(failure, type=_Failure | None)
                self.ending = json.decode(ending, type=_Ending | None)
                self._heartbeats = [json.decode(each, type=_Heartbeat) for each in heartbeats]
                time.sleep(_BEAT_S)
        except RuntimeError as error:
            self._store_error = error


def _busy_in(thread: int) -> str | None:
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES):
        return None
    code = frame.f_code
    return f"{code.co_qualname} ({Path(code.co_filename).name}, line {frame.f_lineno})"


def _encode(message: Struct) -> str:
    return json.encode(message).decode()
