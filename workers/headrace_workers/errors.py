"""Failures whose cause is known."""


class StartupError(Exception):
    """A worker cannot start. The message says what failed, what was found and what to do."""


class BadRequest(Exception):
    """A client's mistake that only a worker can see. It becomes a 400 that names `param`."""

    def __init__(self, message: str, param: str | None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code

    def __reduce__(self) -> tuple[object, ...]:
        return BadRequest, (str(self), self.param, self.code)


class BadImage(Exception):
    """The message ends a sentence whose subject is the image."""


class Dropped(Exception):
    """A job was cancelled, or given to another worker, while it was being prepared."""


class StuckStep(Exception):
    """An engine's step has overrun its deadline."""


class RankFailed(Exception):
    """Another of the worker's ranks has failed. The message names it, and gives its own cause."""


class RankSilent(RankFailed):
    """Its process has ended, or has stopped posting heartbeats."""


def is_known(error: BaseException) -> bool:
    return isinstance(error, StartupError | StuckStep | RankFailed)


def describe_failure(error: BaseException) -> str:
    """A known cause in our words; any other in its own, with its root if it was wrapped."""
    if is_known(error):
        return str(error)
    root = error
    while root.__cause__:
        root = root.__cause__
    words = f"{type(error).__name__}: {error}"
    return words if root is error else f"{words}\nCaused by {type(root).__name__}: {root}"
