"""Start-up's deadlines, with a real store and with this thread as each rank's engine."""

import time

import pytest
from torch.distributed import HashStore

from headrace_workers.errors import RankSilent, StuckStep
from headrace_workers.ranks.watch import TICK_S, Watch


def test_a_rank_that_hangs_at_start_is_named():
    store, watches = HashStore(), [Watch(rank, 2, step_timeout_s=3) for rank in range(2)]
    for watch in watches:
        watch.start(store)
        watch.note_serving()  # or the deadline would be a minute

    def tick_for(ticks, between=lambda: None):
        for _ in range(ticks):
            between()
            time.sleep(TICK_S)
            watches[0].tick()

    with watches[1].deadline("loading one layer") as renew:
        tick_for(35, renew)
        with pytest.raises(StuckStep, match="Rank 1 has spent over 3 s on loading one layer"):
            tick_for(600)
    for watch in watches:
        watch.end(None)


def test_a_rank_that_never_joins_is_given_a_minute():
    watch = Watch(0, 2, step_timeout_s=1)
    watch.start(HashStore())

    def tick_for(ticks):
        for _ in range(ticks):
            watch.tick()

    tick_for(590)
    with pytest.raises(RankSilent, match="Rank 1 has not joined for 60 s"):
        tick_for(20)
    watch.end(None)
