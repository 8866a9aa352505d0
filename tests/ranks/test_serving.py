"""A worker of two ranks answers as a worker of one does."""

import time

import pytest
import torch

from harness.cluster import Cluster, all_gone, wait_for
from tests.adapters.support import write_adapter
from tests.images.support import image_part, picture, saved, seeing_qwen, text_part
from tests.pool.support import await_jobs, streamed_through
from tests.ranks.support import NAMED, greedy_answer, ranks_under, reference
from tests.support.clients import error_of, user
from tests.support.models import HYBRID

STEP_TIMEOUT_S = 5
SCHEMA = {"type": "array", "items": {"enum": ["mill", "wheel"]}, "minItems": 3, "maxItems": 5}
REQUESTS = {
    "sampled": {"temperature": 1, "seed": 7, "n": 2, "frequency_penalty": 0.5},
    "grammar": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "image": {"messages": [user([image_part(saved(picture(1))), text_part("which mill")])]},
    "chunked prefill": {"messages": [user("the wheel and the mill " * 30)]},
}


@pytest.fixture(scope="module")
def pool():
    """`serve` has the split model, as "cheap". The whole one is "whole"."""
    with Cluster() as cluster:
        folder = seeing_qwen(cluster.folder / "model")
        flags = "--device", "cpu", "--max-loras", 1, "--max-batch-prefill-tokens", 64
        cluster.worker(folder, *flags, "--served-model-name", "whole", "--speculate", "off")
        gateway = cluster.serve(folder, *NAMED, *flags, "-tp", 2, "--step-timeout", STEP_TIMEOUT_S)
        gateway.await_workers(2)
        yield cluster, gateway


def chat(gateway, model, **fields):
    body = {"model": model, "messages": [user("the mill")], "max_tokens": 16, "temperature": 0}
    body |= {"logprobs": True, "return_token_ids": True} | fields
    return gateway.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def tokens(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


def logprobs(reply):
    return [entry["logprob"] for c in reply["choices"] for entry in c["logprobs"]["content"]]


def assert_alike(split, whole):
    assert tokens(split) == tokens(whole)
    assert logprobs(split) == pytest.approx(logprobs(whole), abs=1e-3)


def test_the_reference_is_matched(pool):
    prompt, greedy, expected = reference(HYBRID)
    found = greedy_answer(pool[1], prompt, len(greedy))
    assert found == (greedy, pytest.approx(expected, abs=1e-3))


@pytest.mark.parametrize("case", REQUESTS)
def test_a_request_has_the_same_answer(pool, case):
    split, whole = (chat(pool[1], model, **REQUESTS[case]) for model in ("cheap", "whole"))
    assert_alike(split, whole)
    assert split["system_fingerprint"] == whole["system_fingerprint"]


def test_a_prefix_hit_and_drafts_change_nothing(pool):
    _, gateway = pool
    asked = {"messages": [user("a wheel " * 20)], "max_tokens": 40, "ignore_eos": True}
    whole = chat(gateway, "whole", **asked)
    first, second = (chat(gateway, "cheap", **asked) for _ in range(2))
    assert_alike(first, whole)
    assert_alike(second, whole)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    wait_for(lambda: gateway.metric('headrace_drafted_tokens_total{model="cheap"') > 0)


def test_an_adapter_is_added_and_removed(pool):
    cluster, gateway = pool
    shapes = {"model.layers.0.mlp.up_proj": (128, 64), "model.layers.0.mlp.down_proj": (64, 128)}
    base = logprobs(chat(gateway, "cheap"))

    def add(base, path):
        order = {"name": f"{base}-tuned", "model": base, "path": str(path)}
        return gateway.http.post("/admin/adapters", json=order)

    assert "absent" in error_of(add("cheap", cluster.folder / "absent"), 400)["message"]
    for seed in range(2):  # the second takes the first one's slot
        torch.manual_seed(seed)
        write_adapter(cluster.folder / f"adapter-{seed}", shapes)
        replies = []
        for model in ("cheap", "whole"):
            add(model, cluster.folder / f"adapter-{seed}").raise_for_status()
            replies.append(chat(gateway, f"{model}-tuned"))
            await_jobs(gateway, 0)
            gateway.http.delete(f"/admin/adapters/{model}-tuned").raise_for_status()
        assert_alike(*replies)
        assert logprobs(replies[0]) != pytest.approx(base, abs=1e-3)


def test_every_socket_of_the_ranks_is_on_loopback(pool):
    ranks = ranks_under(pool[1].process)
    assert len(ranks) == 2
    for rank in ranks:
        sockets = rank.net_connections("inet")
        assert "LISTEN" in {each.status for each in sockets}
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_an_idle_worker_neither_spins_nor_times_out(pool):
    _, gateway = pool
    ranks = ranks_under(gateway.process)
    before_s = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(STEP_TIMEOUT_S + 1)
    for rank, used_s in zip(ranks, before_s, strict=True):
        assert sum(rank.cpu_times()[:2]) - used_s < STEP_TIMEOUT_S / 4
    chat(gateway, "cheap")
    assert ranks_under(gateway.process) == ranks


def test_a_sigterm_to_every_process_lets_a_stream_finish(pool):
    _, gateway = pool
    ranks = ranks_under(gateway.process)

    def stop():
        for rank in ranks:
            rank.terminate()

    stream = streamed_through(gateway, stop, 100, ignore_eos=True)
    assert stream[-1]["choices"][0]["finish_reason"] == "length"
    wait_for(lambda: all_gone(ranks))
    wait_for(lambda: "exited with status 0" in gateway.process.log)
    assert gateway.metric("headrace_resumed_jobs_total") == 0
