"""Flow control for bulky entries, such as an echoed prompt's log-probabilities. No I/O.

Redis cuts off a subscriber that falls 32 MB behind, and every stream of that gateway with it. So
a worker sends a gateway one window of bulk, and then waits for its receipt.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from headrace_queue.messages import Entry

WINDOW_BYTES = 256 << 10

_RECEIPT_PATIENCE_S = 0.25  # it may be lost

Owner = TypeVar("Owner", bound=Hashable)


class BulkQueue(Generic[Owner]):
    """Each owner's entries leave in order, and are made only as they leave."""

    def __init__(self) -> None:
        self.waiting: dict[Owner, tuple[str, deque[Iterator[Entry]]]] = {}
        self._sent_bytes: Counter[str] = Counter()  # by gateway, since its last receipt
        self._closed_s: dict[str, float] = {}  # when each full window filled

    def add(self, owner: Owner, gateway: str, entries: Iterable[Entry]) -> None:
        self.waiting.setdefault(owner, (gateway, deque()))[1].append(iter(entries))

    def receipt(self, gateway: str) -> None:
        self._closed_s.pop(gateway, None)

    def take(self, now_s: float) -> tuple[list[tuple[Owner, Entry]], set[str]]:
        """The entries that may leave now, and the gateways to ask for a receipt."""
        self._closed_s = {
            gateway: closed_s
            for gateway, closed_s in self._closed_s.items()
            if now_s - closed_s < _RECEIPT_PATIENCE_S
        }
        leaving, filled = [], set()
        for owner, (gateway, sources) in list(self.waiting.items()):
            if gateway in self._closed_s:
                continue
            while sources and self._sent_bytes[gateway] < WINDOW_BYTES:
                entry = next(sources[0], None)
                if entry is None:
                    sources.popleft()
                    continue
                leaving.append((owner, entry))
                self._sent_bytes[gateway] += len(msgspec.msgpack.encode(entry))
            del self.waiting[owner]
            if sources:  # to the back, so that owners take turns
                self.waiting[owner] = gateway, sources
                self._closed_s[gateway] = now_s
                del self._sent_bytes[gateway]
                filled.add(gateway)
        return leaving, filled
