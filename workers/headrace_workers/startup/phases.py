"""A worker's start-up as named, timed phases."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)


class Phases:
    """One thread runs the phases. Any may read `current` and `seconds`."""

    def __init__(self, console: Console | None = None) -> None:
        self.current = "starting"
        self.seconds: dict[str, float] = {}
        self._console = console or Console(stderr=True)

    @contextmanager
    def __call__(self, name: str, total: int = 0) -> Iterator[Callable[[int], None]]:
        """With a `total`, a terminal shows a bar, which the yielded function advances."""
        self.current, started = name, time.monotonic()
        columns = TextColumn(name), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        hidden = not (total and self._console.is_terminal)
        with Progress(*columns, console=self._console, transient=True, disable=hidden) as bar:
            task = bar.add_task(name, total=total)
            yield lambda amount: bar.advance(task, amount)
        self.seconds = self.seconds | {name: round(time.monotonic() - started, 2)}
        log.info("%s: %.1f s", name, self.seconds[name])
