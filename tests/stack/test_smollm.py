"""The whole stack, on a real model."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import Cluster
from tests.support.clients import sdk, user
from tests.support.models import MINILM, SHARED, SMOL

GROUPS = "models,chat,stream,sampling,completions,errors"


@pytest.fixture(scope="module", params=["redis", "broker"])
def gateway(request):
    on_broker = request.param == "broker"
    with Cluster(None if on_broker else "durable") as cluster:
        if not on_broker:
            cluster.worker(MINILM, "--device", "cpu")
        path = {"PATH": str(Path(sys.executable).parent)} if on_broker else {}
        gateway = cluster.serve(SMOL, "--device", "cpu", **path)
        gateway.await_workers(1 if on_broker else 2)
        gateway.on_broker = on_broker
        assert ("built-in broker cannot keep" in gateway.process.log) == on_broker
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
    options = f"--model {SMOL} --api-key key --context-length 8192 --prompt-tokens 43"
    options += f" --group {GROUPS}" if gateway.on_broker else f" --embedding-model {MINILM}"
    command = [sys.executable, SHARED / "conformance.py", "--base-url", f"{gateway.url}/v1"]
    result = subprocess.run(command + options.split(), capture_output=True, text=True)
    assert result.stdout == f"{45 if gateway.on_broker else 69} passed, 0 failed\n"
