"""A Redis that is full, cannot save, or is set up wrongly."""

import pytest

from harness.cheap_worker import expected_text
from harness.cluster import PASSWORD, free_port, wait_for
from headrace_queue.connection import RedisUnusable
from headrace_queue.preflight import GATEWAY_COMMANDS, WORKER_COMMANDS, _check_server, check
from tests.pool.support import PROMPT, await_jobs, complete, open_request, streamed_through, text_of
from tests.support.clients import error_of

MB = 1 << 20
ADVISED = "~hr1:* ~hrs:* &hr1:* +@all -@dangerous +info"


def upload(gateway, size):
    return gateway.http.post("/v1/files", data={"purpose": "batch"}, files={"file": bytes(size)})


def leave_room(cluster, room_bytes):
    redis = cluster.client()
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] + room_bytes)


def user_url(cluster, rules):
    cluster.client().execute_command("ACL", "SETUSER", "app", "on", ">secret", *rules.split())
    return cluster.redis_url.replace(f":{PASSWORD}", "app:secret")


@pytest.fixture
def gateway(cluster):
    cluster.cheap_worker()
    gateway = cluster.gateway("--storage-cap-mb", 40)
    gateway.await_workers(1)
    return gateway


def test_a_full_redis_is_named_ends_no_stream_and_can_be_emptied(cluster, gateway):
    file = upload(gateway, 16 * MB).json()["id"]
    stream = streamed_through(gateway, lambda: leave_room(cluster, -4 * MB), 400)
    assert text_of(stream) == expected_text(PROMPT, 400)
    for reply in (complete(gateway), gateway.http.get("/ready")):
        assert error_of(reply, 503)["code"] == "redis_full"
    assert gateway.process.log.count("Redis is out of memory") == 1

    assert gateway.http.delete(f"/v1/files/{file}").is_success
    wait_for(lambda: gateway.http.get("/ready").is_success, 10)
    assert complete(gateway).is_success


def test_a_job_is_cancelled_even_while_redis_is_full(cluster, gateway):
    upload(gateway, 8 * MB)
    with open_request(gateway, 100_000):
        await_jobs(gateway, 1)
        leave_room(cluster, -4 * MB)
    wait_for(lambda: gateway.metric('headrace_errors_total{kind="client_left"'))
    cluster.client().config_set("maxmemory", 0)
    await_jobs(gateway, 0)


def test_a_request_too_large_for_redis_fails_alone(cluster, gateway):
    leave_room(cluster, 4 * MB)
    assert error_of(complete(gateway, prompt="a" * 8 * MB), 503)["code"] == "redis_full"
    wait_for(lambda: complete(gateway).is_success, 5)


def test_an_upload_leaves_room_for_the_queue(cluster, gateway):
    leave_room(cluster, 20 * MB)
    assert "kept for the queue" in error_of(upload(gateway, 19 * MB), 400)["message"]
    assert upload(gateway, 10 * MB).is_success


def test_an_upload_that_fails_midway_leaves_nothing(cluster):
    cluster.redis_url, redis = user_url(cluster, ADVISED), cluster.client()
    gateway = cluster.gateway("--storage-cap-mb", 40)
    redis.execute_command("ACL", "SETUSER", "app", "-expire")
    assert error_of(upload(gateway, 30 * MB), 503)["code"] == "redis_forbids"
    assert not redis.keys("hrs:*")
    redis.execute_command("ACL", "SETUSER", "app", "+expire")
    assert upload(gateway, 30 * MB).is_success


def test_a_full_disk_is_named(cluster, gateway):
    redis = cluster.client()
    redis.config_set("save", "3600 1")
    (cluster.folder / f"{cluster.redis_port}.rdb").mkdir()  # so that saving fails
    redis.bgsave()
    wait_for(lambda: gateway.http.get("/ready").status_code == 503, 10)
    for reply in (upload(gateway, 10), complete(gateway), gateway.http.get("/ready")):
        assert error_of(reply, 503)["code"] == "redis_cannot_save"
    with pytest.raises(RedisUnusable, match="cannot save"):
        check(cluster.redis_url)


def test_a_policy_that_evicts_is_reported(cluster):
    cluster.client().config_set("maxmemory", "64mb", "maxmemory-policy", "volatile-lru")
    gateway = cluster.gateway()
    said = upload(gateway, 10).text, gateway.http.get("/admin/health").text, gateway.process.log
    assert all("maxmemory-policy of volatile-lru" in text for text in said)


def test_a_replica_is_refused(cluster):
    cluster.client().replicaof("127.0.0.1", free_port())
    with pytest.raises(RedisUnusable, match="read-only replica"):
        check(cluster.redis_url)


@pytest.mark.parametrize("field", ["redis_mode", "server_mode"])
def test_a_cluster_node_is_refused_by_either_name(field):
    with pytest.raises(RedisUnusable, match="cluster mode"):
        _check_server("Redis", {"redis_version": "7.2.4", field: "cluster"})


@pytest.mark.parametrize(
    ("denied", "commands"),
    [
        ("-@pubsub", "PUBLISH, SUBSCRIBE"),
        ("resetchannels", "PUBLISH, SUBSCRIBE"),
        ("-@scripting", "EVAL"),
        ("-bzpopmin", "BZPOPMIN"),
        ("resetkeys ~hr1:*", "EVAL, GET"),
    ],
)
def test_a_missing_permission_is_named(cluster, denied, commands):
    with pytest.raises(RedisUnusable, match=f"run {commands}"):
        check(user_url(cluster, f"{ADVISED} {denied}"), GATEWAY_COMMANDS + WORKER_COMMANDS)
    assert not cluster.client().keys()


def test_the_advised_permissions_are_enough(cluster):
    cluster.redis_url = user_url(cluster, ADVISED)
    cluster.cheap_worker()
    gateway = cluster.gateway("--model", "cheap")
    assert complete(gateway).is_success
    assert upload(gateway, 10).is_success
