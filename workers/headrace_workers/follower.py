"""The life of a rank other than 0: load a share of the model, and repeat rank 0's steps."""

import threading
import time
from collections.abc import Callable
from functools import partial

from rich.console import Console

from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.errors import RankFailed
from headrace_workers.ranks.member import Member
from headrace_workers.ranks.watch import TICK_S
from headrace_workers.startup.phases import Phases
from headrace_workers.startup.services import WorkerSettings, import_torch, lasting_objects


class Follower:
    """As with a `Worker`, the calling thread only watches, and must leave with os._exit."""

    def __init__(self, settings: WorkerSettings, member: Member) -> None:
        self._settings, self._member, self._watch = settings, member, member.watch
        self._failure: BaseException | None = None

    def run(self) -> None:
        """Returns when rank 0 has stopped as it was asked to. Raises the cause of any other end."""
        self._spawn("engine", self._follow)
        while not self._watch.ending:
            time.sleep(TICK_S)
            if self._failure and not self._watch.has_started:  # so rank 0 cannot be told
                raise self._failure
            self._watch.tick()
        if self._watch.ending.cause:
            raise RankFailed(self._watch.ending.cause)

    def _follow(self) -> None:
        settings = self._settings
        with lasting_objects():
            import_torch()
            from headrace_workers.ranks.group import join
            from headrace_workers.ranks.mirror import follow_adapters, follow_steps, watch_device
            from headrace_workers.startup.loading import load_rank

            ranks = join(self._member, settings.engine.device)
            checkpoint = open_checkpoint(settings.model, settings.revision)
            loaded = load_rank(checkpoint, settings.engine, Phases(Console(quiet=True)), ranks)
        if loaded.slots:
            self._spawn("adapters", partial(follow_adapters, loaded.slots, ranks.adapters))
        if ranks.hardware.is_gpu:
            self._spawn("device", partial(watch_device, ranks.hardware.device))
        self._watch.note_serving()
        follow_steps(loaded.runner, ranks.steps)

    def _spawn(self, name: str, loop: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                loop()
            except BaseException as error:
                self._failure = error
                self._watch.report(error)

        threading.Thread(target=guarded, name=name, daemon=True).start()
