"""Child processes that are restarted when they die, and that never outlive their parent."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.process import REPORT_VARIABLE, CommandFailed, signal_at_parents_death, started_marker

log = logging.getLogger(__name__)

HEADRACE = [sys.executable, "-P", "-m", "headrace"]  # -P: a folder here must not shadow a package

_MOST_FAILED_STARTS = 5
_SETTLED_S = 30.0  # a child that lived this long had started well


class Child:
    """One of our own commands, unless `foreign`: then it is stopped by a signal."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        report: Path,
        foreign: bool = False,
    ) -> None:
        self.name = name
        self._command, self._report, self._foreign = command, report, foreign
        self._environment = {**os.environ, **environment, REPORT_VARIABLE: str(report)}
        self._failed_starts = 0
        self._restart_s: float | None = None
        self._start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def has_started(self) -> bool:
        """Whether it has said that it serves."""
        return started_marker(self._report).exists()

    @property
    def failed(self) -> bool:
        return self._process.poll() not in (None, 0)

    def cause_of_death(self) -> str:
        """Its own last words, if it failed and left any."""
        status = self._process.returncode
        words = self._report.read_text("utf-8", "replace").strip() if self._report.exists() else ""
        if words and not self._foreign:
            return words
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        log_tail = "".join(f"\n  {line}" for line in words.splitlines()[-5:])
        return f"The {self.name} {how}.{log_tail}"

    def keep_alive(self) -> None:
        if self.running:
            return
        now_s = time.monotonic()
        if self._restart_s is None:
            self._failed_starts = self._failed_starts + 1 if self._failed_to_start(now_s) else 0
            if self._failed_starts >= _MOST_FAILED_STARTS:
                raise CommandFailed(self.cause_of_death())
            log.warning("%s Starting it again.", self.cause_of_death())
            self._restart_s = now_s + 0.25 * 2**self._failed_starts
        elif now_s >= self._restart_s:
            self._start()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            if self._foreign or self._process.stdin is None:
                self._process.terminate()
            else:
                self._process.stdin.write(b"\n")

    def stop(self, wait_s: float = 5.0) -> None:
        self.ask_to_stop()
        if not self._foreign:
            self.ask_to_stop()  # the second time, it finishes nothing first
        try:
            self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _failed_to_start(self, now_s: float) -> bool:
        """A signal that kills a child once it serves is no fault of the child's."""
        brief = now_s - self._started_s < _SETTLED_S
        if self._foreign:
            return brief and self._process.returncode != 0
        if not self.has_started:
            return self._process.returncode != 0
        return brief and self._process.returncode > 0

    def _start(self) -> None:
        started_marker(self._report).unlink(missing_ok=True)
        self._report.unlink(missing_ok=True)
        # In a group of its own, Ctrl-C reaches it only through us, and so in the right order.
        options: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        if self._foreign:
            output = self._report.open("wb")
            options |= {
                "stdout": output,
                "stderr": subprocess.STDOUT,
                "preexec_fn": signal_at_parents_death(signal.SIGTERM),
            }
        self._process = subprocess.Popen(
            self._command, env=self._environment, stdin=subprocess.PIPE, bufsize=0, **options
        )
        self._started_s, self._restart_s = time.monotonic(), None
