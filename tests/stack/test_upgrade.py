"""The upgrade of docs/changing.md, from the released version, under load."""

import signal

from harness.batches import ended, jsonl, submit
from harness.cluster import HEADRACE, Cluster, wait_for
from tests.pool.support import body, complete, streamed_through, text_of
from tests.support.clients import sdk
from tests.support.models import DENSE, edited_copy
from tests.support.release import released_command

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_workers_and_then_gateways_are_replaced_and_nothing_is_lost(tmp_path):
    released = released_command(tmp_path)
    model = edited_copy(DENSE, tmp_path / "model", max_position_embeddings=4096)
    worker = "worker", model, "--served-model-name", "cheap", "--device", "cpu"
    scored = {"prompt": [9] * 2000, "echo": True, "logprobs": 20} | GREEDY
    with Cluster("durable") as cluster:
        old_worker, old = cluster.spawn(*released, *worker), cluster.gateway(program=released)
        old.await_workers(1)
        assert old.http.post("/tokenize", json={}).status_code == 404  # so it is the released one
        text = complete(old, 600, **GREEDY).json()["choices"][0]["text"]
        tokens = complete(old, 1, **scored).json()["choices"][0]["logprobs"]["tokens"]
        response = sdk(old).responses.create(model="cheap", input="Hi", max_output_tokens=16)

        new_worker = cluster.spawn(*HEADRACE, *worker)
        old.await_workers(2)
        new_worker.send_signal(signal.SIGSTOP)  # so that the stream begins on the old one
        old.await_workers(1)

        def replace_worker():
            old_worker.terminate()
            new_worker.send_signal(signal.SIGCONT)

        assert text_of(streamed_through(old, replace_worker, 600, **GREEDY)) == text
        assert old.metric("headrace_resumed_jobs_total") == 1
        assert complete(old, 1, **scored).json()["choices"][0]["logprobs"]["tokens"] == tokens

        batch = submit(old, jsonl([body(100, **GREEDY)] * 200))
        wait_for(lambda: old.http.get(f"/v1/batches/{batch}").json()["in_progress_at"])
        new = cluster.gateway()
        assert new.http.post("/tokenize", json={}).status_code == 400
        assert text_of(streamed_through(new, lambda: None, 600, **GREEDY)) == text
        assert text_of(streamed_through(old, old.process.terminate, 600, **GREEDY)) == text
        assert (old_worker.wait(10), old.process.wait(10)) == (0, 0)
        assert ended(new, batch)["request_counts"] == {"total": 200, "completed": 200, "failed": 0}
        assert sdk(new).responses.retrieve(response.id).output_text == response.output_text
