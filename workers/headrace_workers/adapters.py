"""The LoRA adapters that a worker serves: those of its flags, and then as operators order."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from headrace_queue.adapters import AdapterOrder
from headrace_queue.cards import Card, CardAdapter
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.worker_link import WorkerLink
from headrace_workers.engine.interface import Adapter, AdapterSlots
from headrace_workers.errors import StartupError, describe_failure

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.1


class Adapters:
    """One thread follows orders and another loads, so that no removal waits for a download.

    Both hold the lock to replace a dict whole, so that others may read at any time without it.
    """

    def __init__(
        self, slots: AdapterSlots, sources: Mapping[str, str], fingerprint: str, link: WorkerLink
    ) -> None:
        """Loads `sources`, by name, and then follows the pool's orders on a thread of its own."""
        self._slots, self._base_fingerprint, self._link = slots, fingerprint, link
        self._cards: dict[str, CardAdapter] = {}
        self._loaded: dict[str, Adapter] = {}
        self._last_jobs: dict[int, set[str]] = {}  # by slot, of the adapter that was removed there
        self._lock, self._loader = threading.Lock(), ThreadPoolExecutor(1, "adapter-loader")
        for name, source in sources.items():
            self._show(name, CardAdapter(source))
            self._load(name, self._cards[name])
        threading.Thread(target=self._follow_orders, name="adapters", daemon=True).start()

    def describe(self, card: Card) -> None:
        card.adapters, card.adapter_slots = self._cards, self._slots.count

    def find(self, fingerprint: str) -> Adapter | None:
        loaded = self._loaded.values()
        return next((own for own in loaded if self._fingerprint(own) == fingerprint), None)

    def _follow_orders(self) -> None:
        obeyed: dict[str, AdapterOrder] = {}
        while True:
            orders = self._link.adapter_orders
            new = [(name, order) for name, order in orders.items() if order != obeyed.get(name)]
            for name, order in sorted(new, key=lambda pair: pair[1].written_s):
                self._obey(name, order)
            obeyed = orders
            time.sleep(_LOOK_EVERY_S)

    def _obey(self, name: str, order: AdapterOrder) -> None:
        with self._lock:
            self._remove(name)
            if order.path:
                loading = CardAdapter(order.path, order.id)
                self._show(name, loading)
                self._loader.submit(self._load_or_report, name, loading)
        self._wake_claimer()

    def _load_or_report(self, name: str, loading: CardAdapter) -> None:
        try:
            self._load(name, loading)
        except Exception as error:  # the model and the other adapters go on
            cause = describe_failure(error)
            log.error("The adapter %s cannot be loaded. %s", name, cause)
            with self._lock:
                if self._cards.get(name) is loading:
                    self._show(name, replace(loading, error=cause))
        self._wake_claimer()

    def _load(self, name: str, loading: CardAdapter) -> None:
        """A later order for the name, before or during the load, replaces `loading` and wins."""
        with self._lock:
            if self._cards.get(name) is not loading:
                return
            slot = self._free_slot()
        adapter = self._slots.load(slot, loading.path)
        with self._lock:
            if self._cards.get(name) is loading:
                self._loaded = self._loaded | {name: adapter}
                self._show(name, replace(loading, fingerprint=self._fingerprint(adapter)))
                log.info("Loaded the adapter %s from %s.", name, loading.path)

    def _wake_claimer(self) -> None:
        with suppress(*REDIS_ERRORS):
            self._link.wake_claimer()

    def _remove(self, name: str) -> None:
        self._cards = {other: card for other, card in self._cards.items() if other != name}
        adapter = self._loaded.get(name)
        if adapter is None:
            return
        self._loaded = {other: own for other, own in self._loaded.items() if other != name}
        attempts = list(self._link.attempts.values())  # a job that comes later cannot find it
        jobs = {each.member for each in attempts if each.adapter == self._fingerprint(adapter)}
        self._last_jobs[adapter.slot] = jobs
        log.info("Removed the adapter %s. Its %d jobs will finish.", name, len(jobs))

    def _free_slot(self) -> int:
        used, running = {own.slot for own in self._loaded.values()}, set(self._link.attempts)
        finishing = {slot for slot, jobs in self._last_jobs.items() if jobs & running}
        for slot in range(self._slots.count):
            if slot not in used | finishing:
                return slot
        advice = "Wait for the jobs of those that were removed" if finishing else "Remove one"
        raise StartupError(
            f"All {self._slots.count} slots for adapters are in use. {advice}, or start the worker "
            "with a larger --max-loras."
        )

    def _fingerprint(self, adapter: Adapter) -> str:
        return f"{self._base_fingerprint}-{adapter.digest}"

    def _show(self, name: str, card: CardAdapter) -> None:
        self._cards = self._cards | {name: card}
