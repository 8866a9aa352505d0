"""HTTP as clients really speak it."""

import json
import socket
import sys

import pytest

from harness.cheap_worker import expected_text
from tests.pool.support import PROMPT, body

IMPATIENT = """
from headrace.cli import main
from headrace_gateway import limits
limits.BODY_SILENCE_S = limits.HEAD_S = 1
main()
"""
BODY = json.dumps(body()).encode()
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer key\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


@pytest.fixture(scope="module")
def impatient(cluster):
    return cluster.gateway("--keep-alive-timeout", 1, program=[sys.executable, "-c", IMPATIENT])


def connect(gateway):
    raw = socket.create_connection(("127.0.0.1", gateway.port), timeout=20)
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return raw


@pytest.mark.parametrize("piece_bytes", [1, 7, 10_000])
@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY),
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY),
    ],
    ids=["counted", "chunked"],
)
def test_an_offer_of_http_2_is_declined_and_the_request_served(gateway, rest, piece_bytes):
    wire = (HEAD + OFFER + rest) * 2 + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connect(gateway) as raw:
        for start in range(0, len(wire), piece_bytes):
            raw.sendall(wire[start : start + piece_bytes])
        assert raw.makefile().read().count(f'"text":"{expected_text(PROMPT, 4)}"') == 2


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (HEAD, b""),
        (HEAD + b"Content-Length: 100\r\n\r\n{", b"HTTP/1.1 408"),
        (HEAD.replace(b"key", b"wrong") + b"Content-Length: 100\r\n\r\n{", b"HTTP/1.1 401"),
        (b"GET /health HTTP/1.1\r\n\r\n", b"HTTP/1.1 200"),
        (b"CONNECT test:1 HTTP/1.1\r\n\r\n", b"HTTP/1.1 400"),
    ],
    ids=["nothing", "half a head", "half a body", "half a refused body", "idle", "connect"],
)
def test_a_client_that_falls_silent_is_let_go(impatient, sent, answer):
    with connect(impatient) as raw:
        raw.sendall(sent)
        assert raw.makefile("rb").read()[:12] == answer


@pytest.mark.parametrize(
    "start", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["headers", "trailers"]
)
def test_endless_headers_are_cut_off(gateway, start):
    with connect(gateway) as raw, pytest.raises(ConnectionError):  # noqa: PT012
        raw.sendall(HEAD + start + b"X-Long: ")
        for _ in range(1000):
            raw.sendall(b"a" * 65_536)


@pytest.mark.parametrize("path", ["/health", "/ready"])
def test_probes_may_use_head(gateway, path):
    reply = gateway.http.head(path, headers={"Authorization": ""})
    assert (reply.status_code, reply.content) == (200, b"")
