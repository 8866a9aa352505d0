"""Who is calling, and whether they may."""

import hmac
from dataclasses import dataclass
from hashlib import sha256

from headrace_gateway.errors import ApiError
from headrace_gateway.keyfile import read_keys
from headrace_gateway.settings import GatewayCannotStart, GatewaySettings
from headrace_queue.quotas import Quota

_OPEN_PATHS = frozenset(("/health", "/ready", "/admin"))  # the page itself holds no data


@dataclass(frozen=True)
class Caller:
    name: str  # stands for the key in logs, quotas and stored data
    quota: Quota | None = None


DEFAULT = Caller("default")  # the holder of --api-key, or anyone where there are no keys
_ADMIN = Caller("admin")


class Access:
    def __init__(self, settings: GatewaySettings) -> None:
        named = read_keys(settings.keys_file) if settings.keys_file else {}
        if settings.api_key:
            if DEFAULT.name in named:
                raise GatewayCannotStart(
                    f"The keys file has a [{DEFAULT.name}], which is the name of --api-key. "
                    "Rename it."
                )
            named[DEFAULT.name] = settings.api_key, Quota()
        self._callers = [
            (_digest(key), Caller(name, None if quota == Quota() else quota))
            for name, (key, quota) in named.items()
        ]
        admin_key = settings.admin_key or settings.api_key
        self._admins = [(_digest(admin_key), _ADMIN)] if admin_key else []

    @property
    def is_open(self) -> bool:
        return not self._callers

    def identify(self, path: str, authorization: bytes) -> Caller:
        if path in _OPEN_PATHS:
            return DEFAULT
        for_admins = path == "/metrics" or path.startswith("/admin/")
        known = self._admins if for_admins else self._callers
        if not known and self.is_open:
            return DEFAULT
        if not known:
            raise ApiError(
                403, "This route is closed. Start the gateway with --admin-key.", code="admin_only"
            )

        scheme, _, key = authorization.partition(b" ")
        given = sha256(key.strip()).digest()
        matches = [caller for digest, caller in known if hmac.compare_digest(digest, given)]
        if matches and scheme.lower() == b"bearer":
            return matches[0]
        finding = "The key is not right" if key else "No key was given"
        which = "the admin key" if for_admins else "an API key"
        raise ApiError(
            401,
            f"{finding}. Send {which} in the header 'Authorization: Bearer KEY'.",
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them shows nothing of a key's."""
    return sha256(key.strip().encode()).digest()
