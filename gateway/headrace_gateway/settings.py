from dataclasses import dataclass
from pathlib import Path


class GatewayCannotStart(Exception):
    """The message says what failed, what was found and what to do."""


@dataclass(frozen=True)
class GatewaySettings:
    redis_url: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = ()
    keys_file: Path | None = None
    admin_key: str | None = None
    models: tuple[str, ...] = ()  # served even before a worker has been seen
    cors_origins: tuple[str, ...] = ()
    media_domains: tuple[str, ...] = ()  # the hosts from which images may be fetched
    queue_timeout_s: float = 120
    max_queued: int = 4096  # for each key
    drain_timeout_s: float = 600
    keep_alive_timeout_s: int = 75
    affinity: bool = True
    share_prefix_cache: bool = False
    storage_cap_bytes: int = 2 << 30  # for each key
    retention_s: int = 30 * 86_400
