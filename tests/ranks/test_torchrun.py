"""Two torchrun agents on loopback stand in for two machines."""

import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from harness.cluster import Cluster, free_port, wait_for
from tests.ranks.support import NAMED, greedy_answer, ranks_under, reference
from tests.support.models import DENSE, edited_copy


@contextmanager
def machines(cluster, *models):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes", len(models)
    meeting = "--master-addr", "127.0.0.1", "--master-port", free_port()
    agents = [
        cluster.spawn(
            *(*torchrun, *meeting, "--node-rank", node, "-m", "headrace", "worker", model),
            *(*NAMED, "--device", "cpu"),
            GLOO_SOCKET_IFNAME="lo",
        )
        for node, model in enumerate(models)
    ]
    try:
        yield agents
    finally:  # an agent that is killed leaves its ranks running
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                for process in ranks_under(agent) if agent.poll() is None else ():
                    process.kill()


def test_a_worker_spans_machines_and_stops_as_one():
    prompt, greedy, logprobs = reference(DENSE)
    with Cluster() as cluster, machines(cluster, DENSE, DENSE) as agents:
        gateway = cluster.gateway("--model", "cheap")
        found = greedy_answer(gateway, prompt, len(greedy))
        assert found == (greedy, pytest.approx(logprobs, abs=1e-3))
        _, rank_0 = ranks_under(agents[0])
        rank_0.terminate()
        assert [agent.wait(60) for agent in agents] == [0, 0]


def test_machines_with_different_checkpoints_are_refused(tmp_path):
    other = edited_copy(DENSE, tmp_path, lambda weights: weights["model.norm.weight"].add_(1))
    with Cluster() as cluster, machines(cluster, DENSE, other) as agents:
        wait_for(lambda: all(agent.poll() for agent in agents), 120)
        assert "Ranks 0 and 1 differ in their fingerprint" in agents[0].log
