"""The order in which a worker claims from the queues of its model and its adapters."""

import asyncio
import threading
from collections import Counter
from queue import SimpleQueue

from harness.cluster import Cluster
from headrace_queue import keys, payloads
from headrace_queue.cards import Card, CardAdapter
from headrace_queue.claimer import Appetite, Claimer
from headrace_queue.dispatcher import Dispatcher
from headrace_queue.jobs import Job, Settings, Text
from headrace_queue.worker_link import WorkerLink

HELD = {name: CardAdapter(name, fingerprint=f"mark-{name}") for name in "ab"}


class OneAtATime:
    def __init__(self):
        self.taken = SimpleQueue()

    def appetite(self):
        return Appetite(live=1, idle=0, loads={})

    def take(self, attempt):
        self.taken.put((attempt.job.tenant, attempt.adapter))


def card():
    return Card("worker", "base", state="ready", fingerprint="mark", adapters=HELD)


def test_a_key_has_one_share_however_many_adapters_it_uses():
    with Cluster() as cluster:
        redis, taker = cluster.client(), OneAtATime()
        for tenant, models in {"many": ["base", "a", "b", "not-held"], "mono": ["base"]}.items():
            for name in models:
                model = name if name == "base" else keys.scope("base", name)
                redis.zadd(keys.tenants(model), {tenant: 0})
                for number in range(30):
                    member = f"{tenant}-{number:02}"
                    job = Job(member, Text("Hi"), Settings(), 0, tenant=tenant)
                    redis.set(keys.payload(model, member), payloads.pack(job, {}))
                    redis.zadd(keys.lane(model, tenant), {member: number})

        link = WorkerLink(cluster.redis_url, card, None, None)
        link.flush = lambda: None  # no gateway listens, so no sender runs
        claimer = Claimer(link, card, taker)
        threading.Thread(target=claimer.run, daemon=True).start()
        taken = Counter(taker.taken.get(timeout=30) for _ in range(24))
        claimer.stop()
        assert taken == {("mono", ""): 12} | {("many", own): 4 for own in ("", "mark-a", "mark-b")}
        assert redis.zcard(keys.lane(keys.scope("base", "not-held"), "many")) == 30


def test_a_batch_line_that_was_queued_before_its_adapter_was_known_reaches_it():
    async def submit_and_start_a_worker(url):
        dispatcher, taker = Dispatcher(url, 60, 10), OneAtATime()
        taker.appetite = lambda: Appetite(live=1, idle=1, loads={})
        async with dispatcher.running():
            dispatcher.submit("a", [Job("line", Text("Hi"), Settings(), 0, idle=True)], print)
            link = WorkerLink(url, card, None, None)
            link.flush = lambda: None
            claimer = Claimer(link, card, taker)
            link.refresh_card()
            threading.Thread(target=claimer.run, daemon=True).start()
            taken = await asyncio.to_thread(taker.taken.get, timeout=30)
            claimer.stop()
            return taken

    with Cluster() as cluster:
        assert asyncio.run(submit_and_start_a_worker(cluster.redis_url)) == ("", "mark-a")
