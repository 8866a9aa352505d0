"""Whatever dies, a client that reconnects gets each event once."""

import asyncio
import signal
import time
from contextlib import suppress
from itertools import islice

import openai
import pytest

from harness.cluster import Cluster, wait_for
from headrace_gateway.leases import holding_leases
from headrace_gateway.settings import GatewaySettings
from headrace_gateway.state import Gateway
from headrace_gateway.storage import Work
from tests.background.support import (
    ENDLESS,
    asking,
    counted,
    ended,
    rest,
    shown,
    start,
    under_way,
    usual_text,
    whole_text,
)
from tests.pool.support import await_jobs, complete
from tests.support.clients import error_of, sdk
from tests.support.release import released_command


def cancelled_whole(gateway, client, id, seen, stream):
    """These responses would go on for minutes, so that no fault can come too late."""
    response = client.responses.cancel(id)
    seen += stream
    assert whole_text(seen) == usual_text(gateway, response.usage.output_tokens)
    assert list(client.responses.retrieve(id, stream=True)) == seen
    return response


def test_a_stream_survives_the_kill_of_its_gateway_and_then_of_its_worker(cluster, gateway):
    doomed, client, worker = cluster.gateway(*cluster.flags), sdk(gateway, "moved"), cluster.workers
    id, seen, stream = under_way(sdk(doomed, "moved"), 1000)
    doomed.process.crash()
    with pytest.raises(openai.APIConnectionError):
        seen.extend(stream)

    stored = cluster.client().llen(f"hrs:moved:response:{id}:events")
    stream = rest(client, id, seen)
    seen += islice(stream, stored + 1 - len(seen))
    worker[-1].crash()
    worker.append(cluster.cheap_worker("--step-ms", 2))
    wait_for(lambda: gateway.metric("headrace_resumed_jobs_total"))
    with pytest.raises(openai.RateLimitError):  # its place among its key's requests came with it
        start(client)
    seen += stream

    response = client.responses.retrieve(id)
    assert whole_text(seen) == usual_text(gateway, 1000)
    assert list(client.responses.retrieve(id, stream=True)) == seen
    assert (response, response.usage.output_tokens) == (seen[-1].response, 1000)
    assert counted(gateway, "moved") == shown(response)


def test_a_gateway_that_wakes_adds_nothing_and_one_that_drains_hands_on(cluster, gateway):
    first, client, redis = cluster.gateway(*cluster.flags), sdk(gateway, "frozen"), cluster.client()

    def leave_running():
        id, seen, stream = under_way(sdk(first, "frozen"))
        stream.close()
        return id, seen, f"hrs:frozen:response:{id}:lease"

    def await_takeover(id, seen):
        wait_for(lambda: f"Response {id} resumes" in gateway.process.log)
        stream = rest(client, id, seen)
        seen += islice(stream, redis.llen(f"hrs:frozen:response:{id}:events") + 20 - len(seen))
        return stream

    id, seen, lease = leave_running()
    first.process.send_signal(signal.SIGSTOP)
    redis.delete(lease)  # as it would be in 5 s
    stream = await_takeover(id, seen)
    first.process.send_signal(signal.SIGCONT)
    await_jobs(gateway, 1)
    woken = cancelled_whole(gateway, client, id, seen, stream)

    id, seen, lease = leave_running()
    holder = redis.get(lease)
    first.process.terminate()
    assert first.process.wait(30) == 0
    assert redis.get(lease) != holder
    drained = cancelled_whole(gateway, client, id, seen, await_takeover(id, seen))
    assert counted(gateway, "frozen") == shown(woken, drained)


def test_a_run_that_misses_its_cancel_does_not_take_its_lease_back(cluster):
    async def drain():
        own = Gateway(GatewaySettings(cluster.redis_url))
        store, holder = own.storage.of("stubborn"), own.dispatcher.id

        async def run():
            with suppress(asyncio.CancelledError):  # as redis-py may, before Python 3.12
                await asyncio.Event().wait()
            while True:  # a response's every write takes the lease, if that is free
                await store.hold("response", ["resp_0"], holder)

        async with holding_leases(own):
            own.draining = True
            running = own.storage.start(Work("response", store.owner, "resp_0"), run)
        await asyncio.wait([running], timeout=1)
        lease = await store.redis.get(store.key("response", "resp_0", "lease"))
        assert (running.done(), lease) == (True, None)
        await store.redis.aclose()

    asyncio.run(drain())


def test_a_stream_goes_on_through_a_restart_of_redis(cluster, gateway):
    client = sdk(gateway)
    id, seen, stream = under_way(client)
    cluster.redis.crash()
    cluster.start_redis()
    seen += islice(stream, cluster.client().llen(f"hrs:default:response:{id}:events") + 20)
    cancelled_whole(gateway, client, id, seen, stream)


def test_it_waits_for_room_in_redis(cluster, gateway):
    client, redis = sdk(gateway), cluster.client()
    id, seen, stream = under_way(client)
    redis.setrange("ballast", 60 << 20, "x")

    def refuses_more():
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + (4 << 20))
        return "maxmemory" in gateway.http.post("/v1/responses", json=asking(background=True)).text

    try:
        wait_for(refuses_more)
        time.sleep(0.2)  # in which the running one would write four times
        assert client.responses.retrieve(id).status == "in_progress"
    finally:
        redis.config_set("maxmemory", 0)
        redis.delete("ballast")
    seen += islice(stream, redis.llen(f"hrs:default:response:{id}:events") + 20)
    assert cancelled_whole(gateway, client, id, seen, stream).status == "cancelled"


def test_one_of_a_later_format_is_left_for_a_later_gateway(cluster, gateway):
    redis, members = cluster.client(), ['["later","resp_newer"]', '["later","resp_gone"]']
    redis.set("hrs:later:response:resp_newer", '{"format": 99, "body": {}}')
    redis.rpush("hrs:later:response:resp_gone:steps", "the prompt of one whose record has gone")
    redis.zadd("hrs:active-responses", dict.fromkeys(members, 0))
    wait_for(lambda: not redis.exists("hrs:later:response:resp_gone:steps"))
    wait_for(lambda: redis.set("hrs:later:response:resp_newer:lease", "later", nx=True))
    assert "resp_newer" not in gateway.process.log
    assert redis.zrem("hrs:active-responses", *members) == 1


def test_it_waits_for_an_empty_pool_but_not_for_weights_that_were_replaced():
    with Cluster() as cluster:
        flags = "--model", "cheap", "--queue-timeout", 1
        first = cluster.gateway(*flags)
        stream, unwanted = start(sdk(first), ENDLESS, stream=True), start(sdk(first))
        assert error_of(complete(first), 503)["code"] == "queue_timeout"
        assert sdk(first).responses.cancel(unwanted.id).usage.total_tokens == 0
        worker = cluster.cheap_worker()
        seen = list(islice(stream, 8))
        stream.close()
        worker.crash()
        first.await_workers(0)
        first.process.terminate()

        second = cluster.gateway(*flags)
        wait_for(lambda: second.models()[0]["queued"] == 1)  # which is what starts a worker
        assert error_of(complete(second), 503)["code"] == "queue_timeout"
        assert sdk(second).responses.retrieve(seen[0].response.id).status == "in_progress"
        cluster.cheap_worker("--fingerprint", "other")
        seen += rest(sdk(second), seen[0].response.id, seen)
        assert whole_text(seen)
        assert "same weights" in seen[-1].response.error.message
        assert counted(second, "default") == shown(seen[-1].response)


def test_a_released_gateway_leaves_it_alone_until_it_has_ended(cluster, gateway, tmp_path):
    old, client = cluster.gateway(program=released_command(tmp_path)), sdk(gateway)
    id, seen, stream = under_way(client)
    continuing = {"model": "cheap", "input": "a", "max_output_tokens": 16}
    continuing["previous_response_id"] = id
    for reply in (
        old.http.get(f"/v1/responses/{id}"),
        old.http.delete(f"/v1/responses/{id}"),
        old.http.post("/v1/responses", json=continuing),
    ):
        assert error_of(reply, 503)["code"] == "newer_format"
    response = cancelled_whole(gateway, client, id, seen, stream)
    assert sdk(old).responses.retrieve(id) == ended(client, id) == response
    assert old.http.post("/v1/responses", json=continuing).is_success
    old.process.crash()
