import subprocess

import pytest

from harness.cluster import PASSWORD, Cluster, free_port, wait_for
from headrace_queue.connection import RedisUnusable
from headrace_queue.preflight import check


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password=hunter2",
        "redis://:hunter2/x@127.0.0.1:{port}",
        "redis://:hunter2@127.0.0.1:{port}?colour=red",
        "redis+sentinel://:hunter2@127.0.0.1:{port}/pool?sentinel_password=hunter2",
        "http://:hunter2@127.0.0.1:{port}",
        ":hunter2@127.0.0.1:{port}",
    ],
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(RedisUnusable, match="--redis-url") as caught:
        check(url.format(port=free_port()))
    assert "hunter2" not in str(caught.value)


def test_a_wrong_password():
    with Cluster() as cluster, pytest.raises(RedisUnusable, match="refused the login"):
        check(cluster.redis_url.replace(PASSWORD, "wrong"))


def test_a_pool_over_tls():
    with Cluster(None) as cluster:
        key, certificate, port = cluster.folder / "key", cluster.folder / "certificate", free_port()
        make = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext "
            "subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        cluster.spawn(
            *("redis-server", "--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--save", ""),
            *("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"),
            *("--requirepass", "p@ss"),
        )
        untrusting = f"rediss://:p%40ss@127.0.0.1:{port}"
        cluster.redis_url = f"{untrusting}?ssl_ca_certs={certificate}"
        wait_for(lambda: check(cluster.redis_url))
        with pytest.raises(RedisUnusable, match="certificate verify failed"):
            check(untrusting)

        cluster.cheap_worker()
        gateway = cluster.gateway("--model", "cheap")
        reply = gateway.http.post("/v1/completions", json={"model": "cheap", "prompt": "a"})
        assert reply.json()["usage"]["completion_tokens"] == 16
