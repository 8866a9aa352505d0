"""How a worker follows orders while an adapter is slow to load."""

from queue import SimpleQueue

import msgspec

from harness.cluster import Cluster, wait_for
from headrace_queue import keys
from headrace_queue.adapters import AdapterOrder
from headrace_queue.cards import Card
from headrace_queue.worker_link import WorkerLink
from headrace_workers.adapters import Adapters
from headrace_workers.engine.interface import Adapter


class SlowSlots:
    count = 2

    def __init__(self):
        self.begun, self.may_end = [], SimpleQueue()

    def load(self, slot, source):
        self.begun.append(source)
        if source == "slow":
            self.may_end.get(timeout=30)
        return Adapter(slot, source, b"")


def test_a_removal_does_not_wait_for_a_load_and_overrules_one():
    def order(name, path):
        seconds, microseconds = redis.time()
        new = AdapterOrder(f"{name}-{path}", path, seconds + microseconds / 1e6)
        redis.hset(keys.adapter_orders("base"), name, msgspec.msgpack.encode(new))
        link.refresh_card()

    def described():
        adapters.describe(card)
        return card

    with Cluster() as cluster:
        redis, slots, card = cluster.client(), SlowSlots(), Card("worker", "base")
        link = WorkerLink(cluster.redis_url, lambda: card, None, None)
        adapters = Adapters(slots, {"old": "old"}, "mark", link)
        order("slow", "slow")
        order("behind", "behind")
        wait_for(lambda: "slow" in slots.begun and "behind" in described().adapters, 10)
        for name in ("old", "slow", "behind"):
            order(name, None)
        wait_for(lambda: not described().adapters, 10)
        assert adapters.find("mark-old") is None

        order("last", "last")
        slots.may_end.put(True)
        assert wait_for(lambda: described().served_adapters) == {"last": "mark-last"}
        assert (slots.begun, adapters.find("mark-slow")) == (["old", "slow", "last"], None)
