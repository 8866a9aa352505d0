import random
import socket
from contextlib import suppress

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster import Cluster
from headrace_queue.broker.data import Data
from headrace_queue.broker.resp import Parser, ProtocolError, encode
from headrace_queue.broker.server import Client

commands = st.lists(st.lists(st.binary(max_size=12), min_size=1, max_size=4), max_size=5)


@given(commands, st.lists(st.integers(0, 300)))
def test_commands_are_parsed_however_the_bytes_are_split(sent, cuts):
    wire, parser = b"".join(map(encode, sent)), Parser(64)
    edges = [0, *sorted(cuts), len(wire) + 300]
    pieces = (wire[a:b] for a, b in zip(edges, edges[1:], strict=False))  # noqa: RUF007
    assert [command for piece in pieces for command in parser.feed(piece)] == sent


@given(
    st.lists(st.sampled_from([b"*", b"$", b"1", b"2", b"-", b"\r\n", b"x", b"99"])).map(b"".join)
)
def test_any_other_bytes_are_a_protocol_error_or_incomplete(noise):
    try:
        parsed = list(Parser(64).feed(noise))
    except ProtocolError:
        return
    assert all(command and all(word in noise for word in command) for command in parsed)


def test_it_answers_as_redis_does():
    script = """
        ZADD q 2 b 1 a 2 c 9 d | ZADD q 0 c | ZCARD q | ZMSCORE q a e | ZRANGE q 0 1
        ZRANGE q 0 -1 | ZPOPMIN q 2 | ZREMRANGEBYSCORE q 5 9 | BZPOPMIN none q 1 | EXISTS q
        BZPOPMIN q 0.01 | ZREM q a | SET k 1 PX 9000 NX | SET k 5 NX | INCRBY k 2 | GETDEL k
        GETDEL k | PTTL k | PEXPIRE k 5 | HSET h f v | HGETALL h | HDEL h f g | SADD s m
        SMEMBERS s | SREM s m | PUBLISH nobody hello | DEL h s | SET k 1 XX | GET k
    """

    def replies(queue):
        with Cluster(queue) as cluster, cluster.client() as client:
            lines = (line.split() for line in script.replace("\n", "|").split("|") if line.strip())
            found = [client.execute_command(*words) for words in lines]
        return str(found).replace(".0'", "'")  # a score's spelling is free

    assert replies("broker") == replies("redis")


def test_nothing_is_served_without_the_password():
    with Cluster("broker") as cluster:
        for password in (None, "wrong"):
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(
                    "127.0.0.1", cluster.redis_port, password=password, protocol=2, retry=None
                ).ping()
        with socket.create_connection(("127.0.0.1", cluster.redis_port)) as raw:
            raw.sendall(b"*1\r\n$999999\r\n")
            assert raw.recv(100).startswith(b"-ERR Protocol error")


def test_no_command_ends_the_broker_or_goes_unanswered():
    names = [name[3:] for name in dir(Data) + dir(Client) if name.startswith("do_")]
    names = [name for name in names if name not in ("multi", "subscribe", "bzpopmin", "auth")]
    words = ["k", "z", "0", "-1", "1", "nan", "inf", "1e999", "9" * 400, "NX", "XX", "PX", ""]
    chance = random.Random(0)
    with Cluster("broker") as cluster, cluster.client() as client:
        connection = client.connection_pool.get_connection()
        for _ in range(20_000):
            arguments = chance.choices(words, k=chance.randrange(5))
            connection.send_command(chance.choice(names), *arguments)
            with suppress(redis.ResponseError):
                connection.read_response()
        assert client.ping()
        assert "Traceback" not in cluster.redis.log
