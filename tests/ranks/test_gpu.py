"""What one GPU can show. NCCL refuses two ranks on one card, so each test shows a half."""

import json
import subprocess
import sys

import pytest

from harness.cluster import ROOT, Cluster
from tests.ranks.support import DEVICE, DTYPE, NAMED, ON_GPU, TOLERANCE, greedy_answer, reference
from tests.support.models import CHECKPOINTS, HYBRID

pytestmark = [
    pytest.mark.skipif(not ON_GPU, reason="needs a GPU"),
    pytest.mark.parametrize(
        "folder", [CHECKPOINTS / "gptq-4bit-g32-asym-actorder", HYBRID], ids=lambda path: path.name
    ),
]


def test_two_ranks_that_share_the_card_match_the_reference(folder):
    prompt, greedy, logprobs = reference(folder)
    sizes = "--max-sequences", 2, "--max-batch-prefill-tokens", 32, "--cache-tokens", 512
    with Cluster(None) as cluster:
        devices = "--device", f"{DEVICE},{DEVICE}", "--dtype", DTYPE
        gateway = cluster.serve(folder, *NAMED, *devices, *sizes)
        assert "Joined 2 ranks over gloo" in gateway.process.log
        found = greedy_answer(gateway, prompt, len(greedy))
        assert found == (greedy, pytest.approx(logprobs, abs=TOLERANCE))


def test_one_rank_replays_its_nccl_collectives_from_graphs(folder):
    _, greedy, logprobs = reference(folder)
    command = [sys.executable, "-m", "tests.ranks.one_rank", folder]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300).splitlines()[-1])
    assert (seen["tokens"], seen["logprobs"]) == (greedy, pytest.approx(logprobs, abs=TOLERANCE))
    assert (seen["backend"], seen["eager"]) == ("nccl", 0)
    assert seen["captured"] > 0
