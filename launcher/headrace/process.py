"""How each of our processes is told to stop, and how it says why it failed."""

import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from headrace import logs
from headrace_gateway.settings import GatewayCannotStart
from headrace_queue.connection import RedisUnusable
from headrace_workers.errors import RankFailed, StartupError, describe_failure

log = logging.getLogger(__name__)

REPORT_VARIABLE = "HEADRACE_SUPERVISOR_REPORT"
"""Set in a child of `serve`: the file in which it leaves its last words, for `serve` to print."""


class CommandFailed(Exception):
    """The message says what failed, what was found and what to do."""


_KNOWN_FAILURES = CommandFailed, GatewayCannotStart, RedisUnusable, StartupError, RankFailed
_PR_SET_PDEATHSIG = 1


def on_stop(stop: Callable[[], None]) -> None:
    """Calls `stop` at each SIGTERM and Ctrl-C, and when a supervisor asks or has died.

    A supervisor asks through our standard input, which works on Windows too. systemd signals
    the supervisor and us at once, so the first signal and the first asking are one order.
    """
    signals, askings = count(), count()
    first_heard_from: dict[int, Iterator[int]] = {}  # for each order

    def hear(source: Iterator[int]) -> None:
        if first_heard_from.setdefault(next(source), source) is source:
            stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: hear(signals))
    if REPORT_VARIABLE not in os.environ:
        return
    # A private copy: on Windows, a read pending on standard input itself blocks loading DLLs.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def obey() -> None:
        while os.read(pipe, 1):
            hear(askings)
        stop()
        stop()

    threading.Thread(target=obey, daemon=True).start()


def exit_with_supervisor() -> None:
    """For a child with nothing to finish. On Linux that works even if it is frozen or stuck."""
    ask_for_signal = signal_at_parents_death(signal.SIGKILL)
    if ask_for_signal:
        ask_for_signal()

    def await_order() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=await_order, daemon=True).start()


def signal_at_parents_death(number: int) -> Callable[[], object] | None:
    """A function by which a process asks for that signal. It is safe between fork and exec."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)


def on_hangup(reload: Callable[[], None]) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: reload())


def started_marker(report: Path) -> Path:
    return report.with_suffix(".started")


def report_started() -> None:
    """Tells any supervisor that a death from now on is no failure to start."""
    report = os.environ.get(REPORT_VARIABLE)
    if report:
        started_marker(Path(report)).touch()


@contextmanager
def command(role: str, log_json: bool = False, debug: bool = False) -> Iterator[None]:
    """Runs a command to the end of its process. The last thing printed is any failure's cause."""
    logs.configure(role, log_json, debug)
    try:
        yield
    except KeyboardInterrupt:
        _leave(130)
    except Exception as error:
        known = isinstance(error, _KNOWN_FAILURES)
        if log_json and (debug or not known):
            log.exception("Failed.")
        elif debug or not known:
            traceback.print_exc()
        words = str(error) if known else describe_failure(error)
        if role != "serve" and (report := os.environ.get(REPORT_VARIABLE)):
            Path(report).write_text(words, encoding="utf-8")
        elif log_json:
            log.error("%s", words)
        else:
            print(f"Error: {words}", file=sys.stderr)
        _leave(1)
    _leave(0)


def raise_open_file_limit() -> None:
    """Each stream is a socket, and many systems allow only 1,024 unless asked."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _leave(status: int) -> NoReturn:
    """At once, since a worker's engine thread may be inside a step that never ends."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
