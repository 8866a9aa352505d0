"""Failures whose cause is known."""


class StartupError(Exception):
    """A worker cannot start. The message says what failed, what was found and what to do."""
