"""The loss of a rank ends its whole worker, which names the cause. Clients cannot tell."""

import os
import re
from pathlib import Path

import psutil
import pytest

from harness.cluster import Cluster, all_gone, free_port, wait_for
from tests.pool.support import complete, streamed_through, text_of
from tests.ranks.support import NAMED, ranks_under
from tests.support.clients import last_words
from tests.support.models import DENSE

TOKENS = 200
GREEDY = {"temperature": 0, "ignore_eos": True}
FLAGS = (*NAMED, "--device", "cpu", "--speculate", "off", "--step-timeout", 5)

# The rank, what befalls it, and how the worker's log ends.
FAULTS = {
    "rank 1 is killed": (1, "kill", r"Error: Rank 1 failed\. The process was killed by SIGKILL\."),
    "rank 1 is frozen": (1, "suspend", r"Error: Rank 1 has been silent for \d+ s\..*"),
    "rank 1 hangs": (1, "hang", r"Error: .* over 5 s\..* Rank 1 is in faulty_launch \(.*\)\."),
    "rank 1 raises": (1, "raise", r"Error: Rank 1 failed\. RuntimeError: an illegal memory .*"),
    "rank 0 is frozen": (0, "suspend", r".* rank 1 +ERROR: Rank 0 has been silent for \d+ s\..*"),
    "rank 0 is killed": (0, "kill", None),
}


class Pool:
    """It has one worker at a time, so the one that resumes a stream is the next to be lost."""

    def __init__(self, cluster):
        self.cluster, self.gateway = cluster, cluster.gateway("--model", "cheap")
        self.start_worker(2)
        self.expected = complete(self.gateway, TOKENS, **GREEDY).json()["choices"][0]["text"]

    def start_worker(self, size):
        self.fault = self.cluster.folder / f"fault-{len(self.cluster.processes)}"
        path = os.pathsep.join([str(Path(__file__).parent / "faulty"), os.getenv("PYTHONPATH", "")])
        self.worker = self.cluster.worker(
            DENSE, *FLAGS, "-tp", size, PYTHONPATH=path, FAULT=str(self.fault)
        )


@pytest.fixture(scope="module")
def pool():
    with Cluster() as cluster:
        yield Pool(cluster)


@pytest.mark.parametrize("case", FAULTS)
def test_a_stream_outlives_a_rank(pool, case):
    rank, fault, ending = FAULTS[case]
    worker, ranks = pool.worker, ranks_under(pool.worker)
    processes = [*ranks, *ranks[0].children()]
    resumed = pool.gateway.metric("headrace_resumed_jobs_total")

    def strike():
        if fault in ("hang", "raise"):
            pool.fault.write_text(fault)
        else:
            getattr(psutil.Process, fault)(ranks[rank])
        pool.start_worker(1 if case == [*FAULTS][-1] else 2)

    assert text_of(streamed_through(pool.gateway, strike, TOKENS, **GREEDY)) == pool.expected
    assert pool.gateway.metric("headrace_resumed_jobs_total") == resumed + 1
    assert worker.wait(60) != 0
    wait_for(lambda: all_gone(processes))
    if ending:
        assert re.fullmatch(ending, worker.log.splitlines()[-1]), worker.log


def test_a_rank_that_cannot_start_has_the_last_word():
    words = last_words("serve", DENSE, "-p", free_port(), "--device", "cpu,cuda:99")
    assert re.match(r"Rank 1 failed\. --device (is )?cuda:99", words)
