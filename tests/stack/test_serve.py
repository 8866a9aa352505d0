import re
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from harness.cluster import Cluster, all_gone, free_port, wait_for
from headrace import supervisor
from headrace.process import CommandFailed
from tests.pool.support import await_jobs, complete, in_background, open_request, streamed_through
from tests.support.clients import error_of, headrace, last_words
from tests.support.models import DENSE, TINY, edited_copy

NAMED = ("--served-model-name", "cheap")


@pytest.fixture
def cluster():
    with Cluster(None) as cluster:
        yield cluster


def descendants(gateway):
    return psutil.Process(gateway.process.pid).children(recursive=True)


def test_children_are_restarted_and_ctrl_c_leaves_none(cluster):
    gateway = cluster.serve(TINY, *NAMED)
    curl = gateway.process.log.partition("Try it:\n")[2].splitlines()[0].replace("YOUR_KEY", "key")
    assert '"chat.completion"' in subprocess.check_output(
        curl[:-2] + ', "max_tokens": 2}\'', shell=True, text=True
    )

    for role in ("worker", "redis-server"):
        (child,) = (p for p in descendants(gateway) if role in " ".join(p.cmdline()))
        stream = streamed_through(gateway, child.kill, 600, ignore_eos=True)
        assert stream[-1]["choices"][0]["finish_reason"] == "length"
    (child,) = (p for p in descendants(gateway) if "gateway" in p.cmdline())
    child.kill()
    wait_for(lambda: complete(gateway).is_success)
    assert gateway.process.log.count("killed by SIGKILL") == 3

    children = descendants(gateway)
    gateway.process.send_signal(signal.SIGINT)
    assert gateway.process.wait(20) == 0
    assert len(children) > 3  # with the worker's sandbox
    wait_for(lambda: all_gone(children), 5)


def test_another_launchers_flags_and_a_killed_serve(cluster):
    flags = (
        "--sharded false --quantize bitsandbytes-fp4 --max-input-length 1024 --max-total-tokens "
        "2048"
    )
    gateway = cluster.serve(
        "--model-id", DENSE, *NAMED, *flags.split(), "--max-batch-prefill-tokens", 1024
    )
    assert complete(gateway, 1, prompt=[9] * 1024).is_success
    assert (
        error_of(complete(gateway, 1, prompt=[9] * 1025), 400)["code"] == "context_length_exceeded"
    )
    phases = [
        "config",
        "tokenizer",
        "import torch",
        "architecture",
        "tensor headers",
        "memory plan",
        "test kernel",
        "weights",
        "warm-up",
    ]
    assert list(gateway.workers()[0]["phase_seconds"]) == phases

    children = descendants(gateway)
    gateway.process.crash()
    wait_for(lambda: all_gone(children), 20)


def test_a_worker_that_cannot_start_tells_clients_why(tmp_path):
    folder = edited_copy(TINY, tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with Cluster() as cluster:
        gateway = cluster.gateway("--model", "cheap")
        cluster.cheap_worker("--model", "another")  # which makes the pool ready without ours
        waiting = in_background(complete, gateway)
        words = last_words(
            "serve", folder, *NAMED, "-p", free_port(), "--redis-url", cluster.redis_url
        )
        assert "model.norm.weight is missing" in words
        for reply in (waiting.result(), complete(gateway)):
            assert words.strip() in error_of(reply, 503)["message"]
        (card,) = gateway.workers("failed")
        assert (card["phase"], card["error"]) == ("memory plan", words.strip())


def test_quick_refusals(tmp_path):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        assert re.match(
            f"Cannot listen on 127.0.0.1:{port}: .*--port", last_words("serve", TINY, "-p", port)
        )
    start = "serve", "-p", port
    assert "Cannot reach Redis" in last_words(
        *start, TINY, "--redis-url", f"redis://127.0.0.1:{port}"
    )
    assert "over all the GPUs, and found 0" in last_words(
        *start, TINY, "--device", "cpu", HEADRACE_SHARDED="true"
    )
    assert "There is no folder" in last_words(*start, tmp_path / "absent")
    (tmp_path / "model.Q4_K_M.gguf").touch()
    assert "is truncated" in last_words(*start, tmp_path)
    assert "Traceback" in headrace(*start, tmp_path, "--debug").stdout


@pytest.mark.parametrize(
    ("code", "words"),
    [("GatedRepo", "is gated. Accept its terms"), ("RepoNotFound", "Check the spelling")],
)
def test_what_the_hub_refuses(code, words, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        assert words in last_words("serve", "some/model", "-p", free_port(), **environment)
        hub.shutdown()


def test_a_torch_that_cannot_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('[WinError 126] fbgemm.dll')")
    words = last_words("serve", TINY, "-p", free_port(), PYTHONPATH=str(tmp_path))
    assert re.search("torch cannot be imported .*fbgemm.dll.*pip install", words)


def test_a_child_that_is_killed_at_every_start_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_SETTLED_S", 0)  # however long its start takes
    suicide = [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
    child = supervisor.Child("worker", suicide, {}, tmp_path / "report")
    with pytest.raises(CommandFailed, match="The worker was killed by SIGKILL"):
        wait_for(child.keep_alive, 30)


def test_serve_passes_on_its_keys_and_sighup(cluster):
    keys = cluster.keys_file(old=1)
    gateway = cluster.serve(TINY, "--keys-file", keys, "--api-key", "key", "--api-key", "a b")

    def works(key):
        return gateway.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).is_success

    assert [works(key) for key in ("key", "a b", "a", "old")] == [True, True, False, True]
    cluster.keys_file(new=1)
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: works("new") and not works("old"), 10)


def test_kubernetes_variable_for_a_service_is_not_taken_for_the_port():
    url = f"redis://127.0.0.1:{free_port()}"
    words = last_words("gateway", "--redis-url", url, HEADRACE_PORT="tcp://127.0.0.1:8000")
    assert "Cannot reach Redis" in words


@pytest.mark.parametrize("pool_stops", [True, False])
def test_a_stopping_worker_takes_jobs_only_while_the_whole_pool_stops(pool_stops, tmp_path):
    model = edited_copy(DENSE, tmp_path, max_position_embeddings=1 << 16)
    with Cluster() as cluster:
        worker = cluster.worker(model, *NAMED, "--device", "cpu", "--finish-timeout", 300)
        gateway = cluster.gateway("--model", "cheap")

        def stop_both():
            worker.terminate()
            gateway.process.terminate()

        if pool_stops:
            stream = streamed_through(gateway, stop_both, 600, ignore_eos=True)
            assert stream[-1]["choices"][0]["finish_reason"] == "length"
            assert worker.wait(10) == 0
            return
        with open_request(gateway, 60_000, ignore_eos=True):
            await_jobs(gateway, 1)
            worker.terminate()
            time.sleep(1.2)
            with open_request(gateway, 60_000, ignore_eos=True):
                wait_for(lambda: gateway.workers()[0]["cordoned"], 10)
                worker.terminate()
                assert worker.wait(10) == 0
                assert "Handed back 2 jobs" in worker.log
