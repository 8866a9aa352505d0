"""The supervisor that offers models, and runs a worker process for each one that is in demand."""

import asyncio
import logging
import math
import os
import socket
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec

from headrace.on_demand.catalog import Entry
from headrace.on_demand.placement import LULL_S, Resident, Waiter, place
from headrace.on_demand.sizing import measure
from headrace.options import DemandFlags, LogFlags, as_environment
from headrace.process import CommandFailed, on_stop, report_started
from headrace.roles import WORKER_ID_VARIABLE
from headrace.supervisor import HEADRACE, Child
from headrace_queue import keys, orders
from headrace_queue.cards import Card, new_worker_id
from headrace_queue.connection import REDIS_ERRORS, connect_async
from headrace_queue.messages import Cordon, Drain
from headrace_queue.offers import Offer
from headrace_queue.outages import Outage
from headrace_queue.pool import Pool, ServedModel
from headrace_queue.preflight import GATEWAY_COMMANDS, WORKER_COMMANDS, check
from headrace_workers.startup.sizes import Device, Size, roomier

log = logging.getLogger(__name__)

_TICK_S = 0.1
# After a failed start, requests get its cause at once. The time doubles, since each try may stop
# a model that works.
_RETRY_S, _LONGEST_RETRY_S = 30.0, 600.0
_LONGEST_START_S = 1800.0  # its weights are on disk by then

# These would make a worker a supervisor too, or name a second model.
_NOT_INHERITED = ("HEADRACE_MODELS_FILE", "HEADRACE_IDLE_UNLOAD", "HEADRACE_MODEL_ID")


@dataclass
class _Worker:
    id: str
    child: Child
    resident: Resident
    started_s: float
    card: Card | None = None  # once it is ready


@dataclass
class _Model:
    """Times are by Redis's clock, as those on cards are."""

    entry: Entry
    offer_id: str
    size: Size | None = None
    sizing: asyncio.Task[None] | None = None
    worker: _Worker | None = None
    ordered: bool = False  # to load, by an operator
    waiting_s: float | None = None  # since when
    waits_live: bool = False
    error: str | None = None  # of its last start, until it serves
    retry_s: float = 0.0
    backoff_s: float = _RETRY_S  # after its next failure

    @property
    def name(self) -> str:
        return self.entry.names[0]

    def refusal(self, now_s: float) -> str | None:
        """Its error, until it may be tried again."""
        return self.error if now_s <= self.retry_s else None

    @property
    def note(self) -> str:
        if self.sizing and not self.sizing.done():
            is_download = self.size and self.size.needs_download
            return "Its weights are being downloaded." if is_download else "It is being sized."
        return f"Its last start failed. {self.error}" if self.error else ""


def offer_models(entries: list[Entry], url: str, rules: DemandFlags, logs: LogFlags) -> None:
    check(url, GATEWAY_COMMANDS + WORKER_COMMANDS)
    stops: SimpleQueue[None] = SimpleQueue()
    on_stop(lambda: stops.put(None))
    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        asyncio.run(Host(entries, url, rules, logs, Path(scratch)).run(stops))


class Host:
    def __init__(
        self, entries: list[Entry], url: str, rules: DemandFlags, logs: LogFlags, scratch: Path
    ) -> None:
        self._models = [_Model(entry, new_worker_id()) for entry in entries]
        self._url, self._rules, self._logs, self._scratch = url, rules, logs, scratch
        self._redis, self._outage = connect_async(url), Outage()
        self._pool = Pool(self._redis, [model.name for model in self._models])
        self._devices: dict[str, Device] = {}

    async def run(self, stops: SimpleQueue[None]) -> None:
        first_look = asyncio.create_task(self._look_at_all())
        for model in self._models:
            model.sizing = first_look
        while stops.empty():
            has_looked = first_look.done()
            try:
                await self._tick()
                self._outage.ended()
            except REDIS_ERRORS as error:
                self._outage.began(error)
            if has_looked:  # after the tick, so that waiting clients hear the causes too
                first_look.result()
            await asyncio.sleep(_TICK_S)
        await self._leave(stops)

    async def _look_at_all(self) -> None:
        """Finds a misspelt or oversized model now, and not at its first request."""
        await self._measure(self._models, download=False)
        if all(model.error for model in self._models):
            causes = "".join(f"\n{model.name}: {model.error}" for model in self._models)
            raise CommandFailed(f"None of the models can start.{causes}")
        names = ", ".join(model.name for model in self._models if not model.error)
        log.info("Offering %s. Each starts when a request waits for it.", names)
        report_started()

    async def _measure(self, models: list[_Model], download: bool) -> None:
        entries, scratch = [model.entry for model in models], self._scratch / models[0].offer_id
        # A model may have failed for want of memory that another program has since given up.
        used = {model.worker.resident.device for model in self._models if model.worker}
        again = sorted(self._devices.keys() - used) if models[0].error else []
        answer = await measure(entries, self._devices, again, download, scratch)
        for name, device in answer.devices.items():
            self._devices[name] = roomier(self._devices.get(name), device)
        for model, size in zip(models, answer.sizes, strict=True):
            if size.error:
                self._fail(model, size.error)
            else:
                model.size = size

    async def _tick(self) -> None:
        os.utime(self._scratch)  # or a cleaner of old temporary files would remove it
        await self._pool.refresh()
        now_s, waiters = self._pool.now_s(), []
        for model in self._models:
            served = self._pool.models.get(model.name) or ServedModel(model.name)
            if model.worker:
                self._watch(model, model.worker, served, now_s)
            waiter = self._waiter(model, served, now_s)
            if waiter:
                waiters.append(waiter)

        residents = [model.worker.resident for model in self._models if model.worker]
        capacities = {name: device.free_bytes for name, device in self._devices.items()}
        moves = place(waiters, residents, capacities, self._rules, now_s)
        for model in self._models:
            if model.name in moves.start:
                if await orders.claim_start(self._redis, model.name):
                    self._start(model, moves.start[model.name], now_s)
            elif model.name in moves.stop and model.worker:
                await self._unload(model.worker, moves.stop[model.name])
                if model.name in moves.awaited:
                    await self._preempt_batch(model.worker)
        await self._write_offers(now_s)

    def _watch(self, model: _Model, worker: _Worker, served: ServedModel, now_s: float) -> None:
        child, resident = worker.child, worker.resident
        if not child.running:
            model.worker = None
            if child.failed and not child.has_started:
                self._fail(model, child.cause_of_death())
            elif child.failed:
                log.warning("%s", child.cause_of_death())
            return
        card = worker.card = next((card for card in served.ready if card.id == worker.id), None)
        if card is None:
            if resident.ready_s == math.inf and now_s - worker.started_s > _LONGEST_START_S:
                child.stop(wait_s=0)
                model.worker = None
                self._fail(model, f"Its worker was not ready after {_LONGEST_START_S:g} s.")
            return
        model.error, model.backoff_s = None, _RETRY_S
        ready_s, leaving = min(resident.ready_s, now_s), resident.leaving or card.cordoned
        live_s = now_s if served.queued and not leaving else max(ready_s, card.live_s)
        earlier_use_s = resident.used_s if resident.used_s < math.inf else ready_s
        used_s = now_s if card.jobs or served.queued_idle else max(earlier_use_s, live_s)
        worker.resident = replace(
            resident, ready_s=ready_s, live_s=live_s, used_s=used_s, leaving=leaving
        )

    def _waiter(self, model: _Model, served: ServedModel, now_s: float) -> Waiter | None:
        is_served_here = model.worker and not model.worker.resident.leaving
        is_wanted = model.ordered or served.queued or served.queued_idle
        if is_served_here or model.refusal(now_s) or not is_wanted:
            model.ordered, model.waiting_s = False, None
            return None
        # If another machine has a worker, ours starts only for a backlog, at a batch's priority.
        cards = {card.id: card for card in served.cards}
        others = {offer.worker for offer in served.offers if offer.id != model.offer_id} - {None}
        is_starting = others - cards.keys() or any(c.state == "starting" for c in cards.values())
        is_served = is_starting or any(card.takes_jobs for card in cards.values())
        live = model.ordered or (served.queued > 0 and not is_served)
        if model.waiting_s is None or is_starting or (live and not model.waits_live):
            model.waiting_s = now_s
        model.waits_live = live
        if model.worker:
            return None
        if is_served and not model.ordered and now_s - model.waiting_s < self._rules.swap_after:
            return None
        if model.size is None or model.size.needs_download:
            if model.sizing is None or model.sizing.done():
                log.info("Sizing %s, and downloading any weights that it lacks.", model.name)
                model.sizing = asyncio.create_task(self._measure([model], download=True))
            return None
        return Waiter(model.name, model.size.needs, model.waiting_s, live)

    def _start(self, model: _Model, device: str, now_s: float) -> None:
        assert model.size is not None
        flags, size = model.entry.flags, model.size.needs[device]
        if device != "cpu":  # left to itself, a worker says why it cannot use a GPU
            flags = replace(flags, device=device)
        share = model.size.shares.get(device)
        if share and self._could_share(model, device, size):
            flags = replace(flags, gpu_memory_utilization=share)
        elif share:
            size = self._devices[device].free_bytes
        id = new_worker_id()
        environment = dict.fromkeys(_NOT_INHERITED, "") | as_environment(self._logs, flags)
        environment |= {"HEADRACE_REDIS_URL": self._url, WORKER_ID_VARIABLE: id}
        log.info("Starting %s on %s, in %.1f GB.", model.name, device, size / 1e9)
        child = Child(
            f"worker for {model.name}",
            [*HEADRACE, "worker", "--", model.entry.model],
            environment,
            self._scratch / f"{model.offer_id}-report",
        )
        model.worker = _Worker(id, child, Resident(model.name, device, size), now_s)

    def _could_share(self, model: _Model, device: str, size: int) -> bool:
        """Whether any other model would fit beside it. If none would, it may fill the card."""
        left = self._devices[device].free_bytes - size
        others = [other.size for other in self._models if other is not model and other.size]
        fits = any(other.needs.get(device, math.inf) <= left for other in others)
        return fits and self._rules.max_loaded != 1

    async def _unload(self, worker: _Worker, reason: str) -> None:
        if not worker.resident.leaving and await self._tell(worker, Cordon()):
            log.info("Stopping %s once its jobs end: %s.", worker.resident.name, reason)
            worker.resident = replace(worker.resident, leaving=True)

    async def _preempt_batch(self, worker: _Worker) -> None:
        """If it holds only batch lines, it hands them back. They resume at its next turn."""
        card = worker.card
        if card and card.cordoned and card.jobs and card.written_s - card.live_s > LULL_S:
            await self._tell(worker, Drain())

    async def _tell(self, worker: _Worker, order: Cordon | Drain) -> bool:
        return await orders.tell_worker(self._redis, worker.id, order)

    def _fail(self, model: _Model, cause: str) -> None:
        """Its size is read again at the next try, since its files may have been mended."""
        log.error("%s cannot start. %s", model.name, cause)
        model.size, model.error, model.retry_s = None, cause, self._pool.now_s() + model.backoff_s
        model.backoff_s = min(2 * model.backoff_s, _LONGEST_RETRY_S)

    async def _write_offers(self, now_s: float) -> None:
        """Takes operators' orders in the same round trip."""
        pipe: Any = self._redis.pipeline(transaction=False)
        host = socket.gethostname()
        for model in self._models:
            worker, aliases = model.worker.id if model.worker else None, model.entry.names[1:]
            error = model.refusal(now_s)
            offer = Offer(
                model.offer_id, model.name, host, aliases, worker, error, now_s, model.note
            )
            offer.adapters = model.entry.adapter_names
            pipe.hset(keys.OFFERS, offer.id, msgspec.msgpack.encode(offer))
            pipe.delete(keys.wanted(model.name))
        for model, order in zip(self._models, (await pipe.execute())[1::2], strict=True):
            model.ordered |= bool(order)

    async def _leave(self, stops: SimpleQueue[None]) -> None:
        """Passes each order to stop on to the workers, which know what to do with their jobs."""
        children = [model.worker.child for model in self._models if model.worker]
        withdrawal = asyncio.create_task(self._withdraw_offers())
        while any(child.running for child in children):
            while not stops.empty():
                stops.get()
                for child in children:
                    child.ask_to_stop()
            await asyncio.sleep(_TICK_S)
        await withdrawal

    async def _withdraw_offers(self) -> None:
        try:
            await self._redis.hdel(keys.OFFERS, *(model.offer_id for model in self._models))
        except REDIS_ERRORS as error:  # they lapse by themselves
            self._outage.began(error)
