"""Logs on standard error, as lines of text or of JSON."""

import json
import logging
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    """A record may carry a dict of `fields`."""

    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {k: v for k, v in getattr(record, "fields", {}).items() if v is not None}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            heading = {"time": moment, "level": record.levelname.lower(), "role": self._role}
            fields |= {"traceback": trace} if trace else {}
            return json.dumps(heading | {"message": record.getMessage()} | fields)
        level = "" if record.levelno <= logging.INFO else f"{record.levelname}: "
        details = "".join(f" {key}={value}" for key, value in fields.items())
        line = (
            f"{self.formatTime(record, '%H:%M:%S')} {self._role:7} "
            f"{level}{record.getMessage()}{details}"
        )
        return f"{line}\n{trace}" if trace else line


def configure(role: str, as_json: bool, debug: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("", "_gateway", "_queue", "_workers", "_kernels"):
        logging.getLogger(f"headrace{package}").setLevel(logging.DEBUG if debug else logging.INFO)
