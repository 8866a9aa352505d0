"""Adapters through the HTTP API: flags, admin routes, and a pool whose workers differ."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from harness.batches import ended, jsonl, submit
from harness.cluster import Cluster, wait_for
from tests.adapters.support import GPTQ, QV, edited_adapter, references_by_base
from tests.pool.support import await_jobs, open_request
from tests.support.clients import error_of, events, headrace, recorded, sdk
from tests.support.docs import code_blocks

REFERENCES = references_by_base()
EXPECTED = {"base": GPTQ, "qv": QV}
PROMPT = load_file(QV / "expected.safetensors")["input_ids"].tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
ON_GPU = torch.cuda.is_available()
BASE = GPTQ, "--served-model-name", "base", "--device", "cpu"


def greedy_ids(folder):
    return load_file(folder / "expected.safetensors")["greedy_ids"].tolist()


def body(model, tokens=16, **fields):
    return {"model": model, "prompt": PROMPT, "max_tokens": tokens} | GREEDY | fields


def complete(gateway, model, tokens=16, **fields):
    return gateway.http.post("/v1/completions", json=body(model, tokens, **fields))


def ids_of(reply):
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


def streamed_ids(gateway, model, tokens, action):
    """With `action` done after the first event."""
    request = body(model, tokens, stream=True)
    with gateway.http.stream("POST", "/v1/completions", json=request) as reply:
        stream = events(reply)
        first = next(stream)
        action()
        return [id for event in (first, *stream) for id in event["choices"][0]["token_ids"]]


def add(gateway, name, path, **fields):
    return gateway.http.post("/admin/adapters", json={"name": name, "path": str(path)} | fields)


def listed(gateway):
    return {model.id: model.parent for model in sdk(gateway).models.list()}


@pytest.mark.parametrize("base", REFERENCES, ids=lambda path: path.name)
def test_the_references_match(base):
    folders = {"base": base} | {path.name: path for path in REFERENCES[base]}
    given = [f"{path.name}={path}" for path in REFERENCES[base]]
    flags = ["--served-model-name", "base", "--enable-lora", "--lora-modules", *given]
    flags += ["--dtype", "float16", "--cache-tokens", 4096] * ON_GPU

    def check(name):
        expected = load_file(folders[name] / "expected.safetensors")
        reply = complete(gateway, name, prompt=expected["input_ids"].tolist(), logprobs=1)
        assert ids_of(reply) == expected["greedy_ids"].tolist()
        found = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        best = expected["greedy_logits"].log_softmax(1).amax(1).tolist()
        assert found == pytest.approx(best, abs=0.2 if ON_GPU else 1e-3)
        assert reply.json()["model"] == name
        return reply.json()

    with Cluster(None) as cluster, ThreadPoolExecutor(6) as threads:
        gateway = cluster.serve(base, *flags)
        assert listed(gateway) == {name: None if name == "base" else "base" for name in folders}
        # They share a prompt, but none may find another's in the cache.
        first = [check(name) for name in folders]
        again = list(threads.map(check, 2 * list(folders)))
        cached = [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in first + again]
        assert [tokens > 0 for tokens in cached] == [False] * len(first) + [True] * len(again)
        assert len({reply["system_fingerprint"] for reply in first + again}) == len(folders)


@pytest.fixture(scope="module")
def pool():
    """One worker with two slots, and one with none."""
    with Cluster("durable") as cluster:
        gateway = cluster.gateway()
        gateway.cluster, gateway.roomy = cluster, cluster.worker(*BASE, "--max-loras", 2)
        cluster.worker(*BASE)
        gateway.await_workers(2)
        yield gateway


def test_an_adapter_comes_and_goes_while_the_pool_runs(pool):
    assert error_of(complete(pool, "qv"), 404)["code"] == "model_not_found"
    (roomy,) = [card["id"] for card in pool.workers() if card["adapter_slots"]]
    assert add(pool, "qv", QV).json() == {"id": "qv", "parent": "base", "workers": [roomy]}
    for _ in range(4):  # the worker that lacks it never takes one
        assert {name: ids_of(complete(pool, name)) for name in EXPECTED} == {
            name: greedy_ids(folder) for name, folder in EXPECTED.items()
        }
    batch = ended(pool, submit(pool, jsonl([body("qv")] * 3)))
    lines = pool.http.get(f"/v1/files/{batch['output_file_id']}/content").text.splitlines()
    choices = [json.loads(line)["response"]["body"]["choices"][0] for line in lines]
    assert [choice["token_ids"] for choice in choices] == [greedy_ids(QV)] * 3
    wait_for(lambda: recorded(pool)["default", "qv"]["requests"] == 7)
    assert pool.http.post("/tokenize", json={"prompt": "Hi"}).is_success
    assert "Adapters: qv" in headrace("status", "--redis-url", pool.cluster.redis_url).stdout

    assert pool.http.delete("/admin/adapters/qv").json() == {"id": "qv", "deleted": True}
    assert (listed(pool), complete(pool, "qv").status_code) == ({"base": None}, 404)


def test_a_removed_adapter_keeps_its_slot_until_its_jobs_end(pool, tmp_path):
    other = edited_adapter(tmp_path, lora_alpha=64)
    add(pool, "qv", QV).raise_for_status()
    add(pool, "spare", QV).raise_for_status()
    assert "Remove one" in error_of(add(pool, "third", QV), 400)["message"]
    assert ids_of(complete(pool, "qv")) == greedy_ids(QV)
    with open_request(pool, **body("qv", 1999, n=24)):
        await_jobs(pool, 24)
        pool.http.delete("/admin/adapters/qv").raise_for_status()
        assert "Wait for the jobs" in error_of(add(pool, "qv", other), 400)["message"]
        await_jobs(pool, 24)
    await_jobs(pool, 0)
    add(pool, "qv", other).raise_for_status()
    assert ids_of(complete(pool, "qv")) not in (greedy_ids(QV), greedy_ids(GPTQ))
    for name in ("qv", "spare"):
        pool.http.delete(f"/admin/adapters/{name}").raise_for_status()


def test_an_order_that_cannot_be_followed_says_why_and_changes_nothing(pool, tmp_path):
    refused = error_of(add(pool, "dora", edited_adapter(tmp_path, use_dora=True)), 400)
    assert (refused["code"], "DoRA" in refused["message"]) == ("adapter_refused", True)
    assert error_of(add(pool, "base", QV), 409)["code"] == "name_in_use"
    assert error_of(add(pool, "qv", QV, model="absent"), 404)["code"] == "model_not_found"
    assert error_of(add(pool, "", QV), 400)["param"] == "name"
    assert error_of(pool.http.delete("/admin/adapters/base"), 409)["code"] == "not_adapter"
    assert pool.http.delete("/admin/adapters/absent").status_code == 404
    assert pool.http.post("/admin/adapters", headers={"authorization": ""}).status_code == 401
    assert listed(pool) == {"base": None}


def test_a_stream_goes_on_at_a_later_worker_which_loads_the_adapter_by_itself(pool):
    add(pool, "qv", QV).raise_for_status()
    whole = ids_of(complete(pool, "qv", 300))

    def replace_worker():
        pool.roomy.crash()
        pool.cluster.worker(*BASE, "--max-loras", 1)

    assert streamed_ids(pool, "qv", 300, replace_worker) == whole
    assert pool.roomy.returncode == -signal.SIGKILL
    assert pool.metric('headrace_resumed_jobs_total{model="qv"') == 1


def test_a_name_that_is_shared_has_one_meaning_and_no_other_worker_takes_its_jobs():
    def fingerprints(name):
        return {complete(gateway, name, 1).json()["system_fingerprint"] for _ in range(8)}

    with Cluster() as cluster:
        gateway = cluster.gateway()
        cluster.worker(*BASE, "--lora", f"sql={QV}")
        other = edited_adapter(cluster.folder / "other", lora_alpha=64)
        hidden = [f"--lora={name}={other}" for name in ("sql", "base")]
        cluster.worker(GPTQ, "--served-model-name", "second", "--device", "cpu", *hidden)
        gateway.await_workers(2)
        first, second = sorted(gateway.workers(), key=lambda card: card["model"])
        assert listed(gateway) == {"base": None, "second": None, "sql": "base"}
        assert fingerprints("base") == {first["fingerprint"]}
        assert fingerprints("sql") == {first["adapters"]["sql"]["fingerprint"]}
        for name in ("sql", "base"):
            assert gateway.process.log.count(f"adapter {name} of second gets no requests") == 1

        for name in ("sql", "base"):
            assert gateway.http.delete(f"/admin/adapters/{name}").json()["deleted"]
        assert listed(gateway) == {"base": None, "second": None, "sql": "second"}
        assert fingerprints("sql") == {second["adapters"]["sql"]["fingerprint"]}


def test_a_request_for_an_adapter_starts_its_base_on_demand(tmp_path, capsys):
    """And the example of the docs runs, under the names that it uses."""
    models = tmp_path / "models.toml"
    lora = json.dumps([f"qv={QV}"])
    models.write_text(f"[base]\nmodel = {json.dumps(str(GPTQ))}\nlora = {lora}\n")
    with Cluster(None) as cluster:
        gateway = cluster.serve("--models-file", models, "--device", "cpu")
        assert (listed(gateway), gateway.workers()) == ({"base": None, "qv": "base"}, [])
        assert ids_of(complete(gateway, "qv")) == greedy_ids(QV)
        assert error_of(gateway.http.delete("/admin/adapters/qv"), 409)["code"] == "model_in_use"
        assert error_of(gateway.http.post("/admin/models/qv/unload"), 409)["code"] == "is_adapter"

        code = "".join(code_blocks("adapters.md", "python")[1:])
        ours = {"http://127.0.0.1:8000": gateway.url, "KEY": gateway.key, "./pirate": str(QV)}
        for theirs, own in (ours | {'"pirate"': '"qv"'}).items():
            code = code.replace(theirs, own)
        exec(code, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", code)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora", QV], "NAME=PATH"),
        (["--lora", f"a={QV}", "--lora", f"a={QV}"], "Two models have the name a"),
        (["--lora", f"{GPTQ}={QV}"], "Two models have the name"),
        (["--lora", f"a={QV}", "--", "other"], "--models-file"),
    ],
)
def test_flags_that_make_no_sense_are_refused_at_once(flags, words):
    result = headrace("serve", GPTQ, *flags)
    assert (result.returncode != 0, words in result.stdout) == (True, True), result.stdout
