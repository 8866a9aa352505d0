"""Logging an outage once as it begins and once as it ends."""

import logging

log = logging.getLogger(__name__)


class Outage:
    def __init__(self) -> None:
        self.error: str | None = None

    def began(self, error: BaseException) -> None:
        words = str(error) or type(error).__name__
        if self.error is None:
            log.warning("Redis is not answering (%s); trying again.", words)
        self.error = words

    def ended(self) -> None:
        if self.error is not None:
            log.info("Redis is answering again.")
        self.error = None
