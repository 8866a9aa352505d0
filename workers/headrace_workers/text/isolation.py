"""A worker's sandbox, in which requests' templates, texts and schemas are worked on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from headrace_queue.sandbox import Budget, Overrun, Sandbox
from headrace_workers.errors import BadRequest

T = TypeVar("T")

BUDGET = Budget(cpu_s=10, memory_bytes=2 << 30)
_CHILDREN = 3


class Isolated(Generic[T]):
    """A function whose overrun is the fault of the request that it was called for."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._sandbox = Sandbox(function, BadRequest, BUDGET, _CHILDREN)
        self._sandbox.keep_spare()

    def call(self, tenant: str, fields: list[str], *arguments: Any) -> T:
        """`fields` are the request's fields that are worked on."""
        try:
            return self._sandbox.submit(tenant, *arguments).result()
        except Overrun as error:
            raise BadRequest(
                f"Preparing {' and '.join(fields)} {error}. Send less, or something simpler.",
                fields[-1],
                "too_complex",
            ) from error
