import json

import pytest

from harness.cluster import wait_for
from headrace_gateway.keyfile import Caller, read_keys
from headrace_gateway.settings import GatewayCannotStart
from headrace_queue.quotas import Quota
from tests.pool.support import complete, open_request
from tests.support.clients import error_of

KEYS = """
[requests]
key = "secret-1"
requests_per_minute = 3

[tokens]
key = "secret-2"
tokens_per_minute = 20

[open]
key = "secret-3"
concurrent_requests = 1
"""


@pytest.fixture
def gateways(either_queue):
    (path := either_queue.folder / "keys.toml").write_text(KEYS)
    either_queue.cheap_worker()
    flags = "--keys-file", path, "--model", "cheap", "--log-json"
    return [either_queue.gateway(*flags) for _ in range(2)]


def test_limits_are_shared_by_all_gateways(gateways):
    replies = [complete(gateways[i % 2], key="secret-1") for i in range(4)]
    assert [r.headers["x-ratelimit-remaining-requests"] for r in replies] == ["2", "1", "0", "0"]
    assert "3 requests a minute" in error_of(replies[3], 429)["message"]
    assert 0 < int(replies[3].headers["retry-after"]) <= 60

    assert complete(gateways[0], 10, key="secret-2").headers["x-ratelimit-limit-tokens"] == "20"
    assert complete(gateways[0], 10, key="secret-2").headers["x-ratelimit-remaining-tokens"] == "7"
    assert "20 tokens a minute" in error_of(complete(gateways[1], key="secret-2"), 429)["message"]

    lines = [json.loads(line) for g in gateways for line in g.process.log.splitlines()]
    logged = next(
        line for line in lines if line.get("request_id") == replies[0].headers["x-request-id"]
    )
    assert (logged["key"], logged["completion_tokens"]) == ("requests", 4)
    assert "secret" not in str(lines)


def test_concurrency_is_not_leaked_by_a_cancel_or_a_killed_gateway(gateways):
    first, second = gateways
    assert all(complete(gateways[i % 2], 1, key="secret-3").is_success for i in range(40))
    for ending in (lambda raw: raw.close(), lambda raw: first.process.crash()):
        with open_request(first, key="secret-3", stream=True) as raw:
            assert raw.recv(12) == b"HTTP/1.1 200"
            assert (
                "1 requests at once" in error_of(complete(second, key="secret-3"), 429)["message"]
            )
            ending(raw)
            wait_for(lambda: complete(second, key="secret-3").is_success, 10)


def test_the_admin_key_is_separate(cluster):
    gateway = cluster.gateway("--admin-key", "boss")
    for key, statuses in {"key": [200, 401, 401], "boss": [401, 200, 200], "": [401] * 3}.items():
        headers = {"Authorization": f"Bearer {key}".strip()}
        replies = (
            gateway.http.get(p, headers=headers)
            for p in ("/v1/models", "/admin/health", "/metrics")
        )
        assert [reply.status_code for reply in replies] == statuses
    assert gateway.http.get("/health", headers={"Authorization": ""}).is_success


def test_named_keys_are_never_admin_keys(cluster):
    (path := cluster.folder / "keys.toml").write_text(KEYS)
    gateway = cluster.gateway("--keys-file", path, key=None)
    reply = gateway.http.get("/metrics", headers={"Authorization": "Bearer secret-1"})
    assert "--admin-key" in error_of(reply, 403)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keys_file_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "keys.toml").write_text(KEYS, encoding, newline="\r\n")
    assert read_keys(path)["secret-2"] == Caller("tokens", Quota(tokens_per_minute=20))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[a]\nkey = secret", "line 2"),
        ("secret", "is not valid"),
        ('a = "secret"', "outside any table"),
        ('[a]\nkey = "secret"\nrpm = 3', "unknown field `rpm`"),
        ('[a]\nkey = "secret "', "holds a space"),
        ('[a]\nkey = "secret"\n[b]\nkey = "secret"', "the same key"),
        ('[a]\nkey = "secret"\nweight = 0', "weight"),
        ("", "holds no keys"),
    ],
)
def test_a_faulty_keys_file_is_explained_without_its_keys(tmp_path, text, words):
    (path := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(GatewayCannotStart, match=words) as caught:
        read_keys(path)
    assert "secret" not in str(caught.value)
