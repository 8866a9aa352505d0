"""The LoRA adapters that a worker serves: those of its flags, and then as operators order."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from headrace_queue.adapters import AdapterOrder
from headrace_queue.cards import Card, CardAdapter
from headrace_queue.connection import REDIS_ERRORS
from headrace_queue.worker_link import WorkerLink
from headrace_workers.engine.interface import Adapter, AdapterSlots
from headrace_workers.errors import StartupError, describe_failure

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.1


class Adapters:
    """One thread changes them. It replaces each dict whole, so that others may read at any time."""

    def __init__(
        self, slots: AdapterSlots, sources: Mapping[str, str], fingerprint: str, link: WorkerLink
    ) -> None:
        """Loads `sources`, by name, and then follows the pool's orders on a thread of its own."""
        self._slots, self._base_fingerprint, self._link = slots, fingerprint, link
        self._cards: dict[str, CardAdapter] = {}
        self._loaded: dict[str, Adapter] = {}
        self._last_jobs: dict[int, set[str]] = {}  # by slot, of the adapter that was removed there
        for name, source in sources.items():
            self._show(name, CardAdapter(source, fingerprint=self._load(name, source)))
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
        self._remove(name)
        if order.path:
            self._show(name, CardAdapter(order.path, order.id))
            try:
                self._show(name, CardAdapter(order.path, order.id, self._load(name, order.path)))
            except Exception as error:  # the model and the other adapters go on
                cause = describe_failure(error)
                log.error("The adapter %s cannot be loaded. %s", name, cause)
                self._show(name, CardAdapter(order.path, order.id, error=cause))
        with suppress(*REDIS_ERRORS):
            self._link.wake_claimer()

    def _load(self, name: str, source: str) -> str:
        """Returns its fingerprint."""
        adapter = self._slots.load(self._free_slot(), source)
        self._loaded = self._loaded | {name: adapter}
        log.info("Loaded the adapter %s from %s.", name, source)
        return self._fingerprint(adapter)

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
