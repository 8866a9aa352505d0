"""The whole stack, on a real model."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster import Cluster
from tests.support.clients import sdk, user
from tests.support.models import SHARED, SMOL

GROUPS = "models,chat,stream,sampling,completions,errors"


@pytest.fixture(scope="module", params=["redis", "broker"])
def gateway(request):
    path = {"PATH": str(Path(sys.executable).parent)} if request.param == "broker" else {}
    with Cluster(None) as cluster:
        gateway = cluster.serve(SMOL, "--device", "cpu", **path)
        assert ("built-in broker" in gateway.process.log) == bool(path)
        yield gateway


def test_it_answers_a_question(gateway):
    stream = sdk(gateway).chat.completions.create(
        model=SMOL,
        messages=[user("What is the capital of France?")],
        temperature=0,
        max_tokens=12,
        stream=True,
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@pytest.mark.skipif(not SHARED, reason="HEADRACE_TEST_SHARED is not set")
def test_conformance(gateway):
    options = (
        f"--model {SMOL} --api-key key --context-length 8192 --prompt-tokens 43 --group {GROUPS}"
    )
    command = [sys.executable, SHARED / "conformance.py", "--base-url", f"{gateway.url}/v1"]
    result = subprocess.run(command + options.split(), capture_output=True, text=True)
    assert result.stdout == "45 passed, 0 failed\n"
