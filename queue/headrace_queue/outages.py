"""What is wrong with Redis, in words for clients and operators."""

import logging
import time
from dataclasses import dataclass

import redis

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trouble:
    code: str
    message: str
    may_pass: bool = False  # a restart or a failover looks like this, so a request may wait for it


UNREACHABLE = Trouble("queue_unreachable", "Redis is not answering.", may_pass=True)
FULL = Trouble(
    "redis_full",
    "Redis is out of memory, and refuses writes. Delete stored files, or raise its maxmemory.",
)
CANNOT_SAVE = Trouble(
    "redis_cannot_save",
    "Redis cannot save to its disk, and refuses writes until it can. Its log has the reason.",
)
READ_ONLY = Trouble(
    "redis_read_only",
    "Redis is a read-only replica. Give --redis-url the primary, or a redis+sentinel:// URL.",
    may_pass=True,
)
TOO_FEW_REPLICAS = Trouble(
    "redis_lacks_replicas",
    "Redis refuses writes, as it has fewer replicas than its min-replicas-to-write.",
    may_pass=True,
)
FORBIDDEN = Trouble(
    "redis_forbids",
    "Redis refuses our login, or one of our commands. Check the password and the user's ACL.",
)


def diagnose(error: BaseException) -> Trouble:
    if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
        return FORBIDDEN
    if not isinstance(error, redis.ResponseError):
        return UNREACHABLE
    # redis-py puts the failed command before Redis's words, and it may hold a user's data.
    words = str(error).rpartition("of pipeline caused error: ")[2]
    # A script's failure has no class of its own, so these go by Redis's words.
    for sign, trouble in (
        ("used memory > 'maxmemory'", FULL),
        ("MISCONF", CANNOT_SAVE),
        ("read only replica", READ_ONLY),
        ("NOREPLICAS", TOO_FEW_REPLICAS),
    ):
        if sign in words:
            return trouble
    return Trouble("redis_error", f"Redis answered with an error: {words[:200]}", may_pass=True)


class Outage:
    """A time in which Redis cannot carry the queue. Each cause is logged once, as is the end."""

    def __init__(self) -> None:
        self.trouble: Trouble | None = None
        self.error: str | None = None  # for operators: it may hold an address
        self.unreachable_s = 0.0  # when Redis last failed to answer

    def began(self, error: BaseException) -> None:
        trouble = diagnose(error)
        self.error = trouble.message
        if trouble is UNREACHABLE:
            self.error += f" ({str(error) or type(error).__name__})"
            self.unreachable_s = time.monotonic()
        if trouble != self.trouble:
            log.warning("%s", self.error)
        self.trouble = trouble

    def ended(self) -> None:
        if self.trouble:
            log.info("Redis is working again.")
        self.trouble = self.error = None
