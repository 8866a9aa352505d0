"""GGUF files through the HTTP API, from this machine and from a stand-in for the hub."""

import json
import os
import re
import threading
from http.server import ThreadingHTTPServer

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from harness.cluster import Cluster
from tests.gguf.support import MODELS, PROMPT, SMALL, edited, quantizing
from tests.stack.test_download import Hub
from tests.support.clients import headrace, sdk
from tests.support.models import GGUF_REFERENCES

TOLERANCE = 0.2 if torch.cuda.is_available() else 1e-3
DTYPE = "float16" if torch.cuda.is_available() else "float32"


@pytest.fixture(scope="module")
def gateway():
    with Cluster(None) as cluster:
        flags = "--max-loaded", 1, "--queue-timeout", 600, "--cache-tokens", 1024, "--dtype", DTYPE
        yield cluster.serve(*GGUF_REFERENCES, *flags)


@pytest.mark.parametrize("folder", GGUF_REFERENCES, ids=lambda path: path.name)
def test_a_reference_matches_on_demand(gateway, folder):
    model, expected = str(folder), safe_open(folder / "expected.safetensors", "pt")
    notes = {key: json.loads(expected.metadata()[key]) for key in ("messages", "tokenizer_cases")}

    def post(route, **body):
        reply = gateway.http.post(route, json={"model": model, **body}, timeout=600)
        return reply.raise_for_status().json()

    for case in notes["tokenizer_cases"]:
        found = post("/tokenize", prompt=case["text"], add_special_tokens=False)["tokens"]
        assert found == case["ids"], case["text"]
    prompt = expected.get_tensor("input_ids").tolist()
    assert post("/tokenize", messages=notes["messages"])["tokens"] == prompt

    reply = sdk(gateway).chat.completions.create(
        model=model,
        messages=notes["messages"],
        temperature=0,
        max_tokens=16,
        extra_body={"return_token_ids": True},
    )
    assert reply.choices[0].token_ids == expected.get_tensor("greedy_ids").tolist()

    likeliest = expected.get_tensor("logits").log_softmax(-1).topk(5).values.tolist()
    for position, best in zip(expected.get_tensor("logit_positions"), likeliest, strict=True):
        reply = post(
            "/v1/completions",
            prompt=prompt[: position + 1],
            max_tokens=1,
            logprobs=5,
            temperature=0,
        )
        (found,) = reply["choices"][0]["logprobs"]["top_logprobs"]
        assert sorted(found.values(), reverse=True) == pytest.approx(best, abs=TOLERANCE)


@pytest.fixture
def hub(tmp_path):
    """A repository with three models, one in parts, and the environment that leads to it."""
    (tmp_path / "BF16").mkdir()
    edited(SMALL, tmp_path / "BF16/tiny-BF16.gguf", split_max_tensors=30)
    edited(SMALL, tmp_path / "tiny-Q8_0.gguf", tensors=quantizing(Type.Q8_0))
    foreign = {"blk.0.attn_q.weight": (np.zeros((64, 66), np.uint8), Type.IQ2_XXS)}
    edited(SMALL, tmp_path / "tiny-IQ2_XXS.gguf", tensors=lambda own: own.update(foreign))
    files = {
        str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.gguf")
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files | {"config.json": b"{}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache")}
        server.shutdown()


def downloaded(tmp_path):
    return sorted(path.name for path in tmp_path.glob("cache/*/snapshots/**/*.*"))


def test_doctor_plans_a_file_on_the_hub_without_downloading_it(hub, tmp_path):
    report = headrace("doctor", "some/model:Q8_0", env=os.environ | hub).stdout
    for line in ("Architecture +gpt_oss", "Format +gguf", r"experts.down_proj +6 x gguf, Q8_0"):
        assert re.search(line, report), report
    assert downloaded(tmp_path) == []

    report = headrace("doctor", "some/model", env=os.environ | hub).stdout
    assert re.findall(r"\n  some/model:(.*)", report) == ["BF16", "IQ2_XXS", "Q8_0"]


def test_a_type_that_we_cannot_read_is_refused_before_the_download(hub, tmp_path):
    with Cluster() as cluster:
        worker = cluster.worker("some/model:IQ2_XXS", **hub)
        assert worker.wait(60) != 0
        assert "has tensors of type IQ2_XXS" in worker.log
    assert downloaded(tmp_path) == []


def test_only_the_chosen_model_is_downloaded_and_then_it_needs_no_hub(hub, tmp_path):
    model = "some/model:bf16"
    with Cluster(None) as cluster:
        gateway = cluster.serve(model, "--device", "cpu", **hub)
        reply = sdk(gateway).completions.create(
            model=model, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0
        )
    expected = json.loads((MODELS / "logprobs.json").read_text())["gpt-oss"]
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert downloaded(tmp_path) == [f"tiny-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]

    offline = os.environ | hub | {"HF_HUB_OFFLINE": "1"}
    assert "fits in" in headrace("doctor", model, env=offline).stdout
