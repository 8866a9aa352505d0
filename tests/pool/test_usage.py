import asyncio
import json
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import product

import pytest
import redis

from harness.batches import ended, jsonl, submit
from harness.cluster import Cluster, Gateway, wait_for
from headrace_queue.connection import connect_async
from headrace_queue.storage.usage import COUNTS, Ledger, Use, read_usage
from tests.pool.support import body, complete, open_request
from tests.support.clients import claude, error_of, recorded, sdk, user

TEXT = "The mill wheel turns, and turns. " * 8  # long enough for the prefix cache
TOKENS = 60


def used(prompt, cached, output):
    return Counter(requests=1, prompt_tokens=prompt, cached_tokens=cached, output_tokens=output)


def from_completion(usage):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return used(usage["prompt_tokens"], cached, usage["completion_tokens"])


def chat(gateway, key):
    *_, last = sdk(gateway, key).chat.completions.create(
        model="cheap",
        messages=[user(TEXT)],
        max_tokens=TOKENS,
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    )
    return from_completion(last.usage.model_dump())


def completion(gateway, key):
    return from_completion(complete(gateway, TOKENS, key, prompt=[TEXT, "Rope"]).json()["usage"])


def response(gateway, key, **options):
    *_, last = sdk(gateway, key).responses.create(
        model="cheap", input=TEXT, max_output_tokens=TOKENS, stream=True, **options
    )
    usage = last.response.usage
    return used(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


def message(gateway, key):
    client = claude(gateway, key)
    client.messages.count_tokens(model="cheap", messages=[user(TEXT)])  # which is free
    usage = client.messages.create(model="cheap", messages=[user(TEXT)], max_tokens=TOKENS).usage
    cached = usage.cache_read_input_tokens
    return used(usage.input_tokens + cached, cached, usage.output_tokens)


def test_usage_is_the_sum_of_the_clients_own_whatever_dies(cluster):
    flags = "--keys-file", cluster.keys_file(a=1, b=1), "--model", "cheap"
    doomed_workers = [cluster.cheap_worker("--max-sequences", 32) for _ in range(2)]
    doomed = cluster.gateway(*flags)
    doomed.await_workers(2)

    # The batch's first gateway dies half-way, so some of its lines are run twice.
    lines = [body(20, prompt=TEXT)] * 600 + [body(10**9)]
    batch = submit(Gateway(doomed.process, doomed.port, "b"), jsonl(lines))
    wait_for(lambda: any(b["completed"] for b in doomed.http.get("/admin/batches").json()["data"]))
    doomed.process.crash()

    gateways = [cluster.gateway(*flags)]
    (unfinished,) = gateways[0].http.get("/admin/batches").json()["data"]
    assert (unfinished["id"], unfinished["key"], unfinished["total"]) == (batch, "b", 601)
    gateways.append(cluster.gateway(*flags))
    enough = threading.Event()

    def client(call, gateway, key):
        total = call(gateway, key)
        while not enough.is_set():
            total += call(gateway, key)
        return key, total

    def resumed():
        return sum(gateway.metric("headrace_resumed_jobs_total") for gateway in gateways)

    calls = chat, completion, response, partial(response, background=True), message
    clients = list(product(calls, gateways, "ab"))
    with ThreadPoolExecutor(len(clients)) as threads:
        running = [threads.submit(client, *arguments) for arguments in clients]
        try:
            wait_for(lambda: all(g.metric("headrace_first_token_seconds_count") for g in gateways))
            cluster.cheap_worker()
            for worker in doomed_workers:
                worker.crash()
            wait_for(resumed)
        finally:
            enough.set()
    expected = defaultdict(Counter)
    for key, total in (future.result() for future in running):
        expected[key, "cheap"] += total

    owner = Gateway(gateways[0].process, gateways[0].port, "b")
    finished = ended(owner, batch)
    assert finished["request_counts"] == {"total": 601, "completed": 600, "failed": 1}
    for line in owner.http.get(f"/v1/files/{finished['output_file_id']}/content").iter_lines():
        expected["b", "cheap"] += from_completion(json.loads(line)["response"]["body"]["usage"])

    assert all(expected[key, "cheap"]["cached_tokens"] for key in "ab")
    recorded(gateways[1])  # which makes that gateway write what it holds
    assert recorded(gateways[0]) == expected
    assert gateways[0].http.get("/admin/batches").json() == {"data": []}


@pytest.fixture(scope="module")
def pool():
    with Cluster() as cluster:
        cluster.cheap_worker("--step-ms", 1)
        keys = cluster.keys_file(refused=1, leaves=1, patient=1, last=1)
        flags = "--keys-file", keys, "--model", "cheap"
        yield cluster, cluster.gateway(*flags), flags


def test_a_refusal_is_free_and_a_client_that_leaves_is_counted(pool):
    _, gateway, _ = pool
    error_of(complete(gateway, 10**9, key="refused"), 400)
    with open_request(gateway, key="leaves", stream=True) as raw:
        while b"choices" not in raw.recv(4096):
            pass
    left = wait_for(lambda: recorded(gateway).get(("leaves", "cheap")))
    assert (left["requests"], left["prompt_tokens"]) == (1, 3)
    assert left["output_tokens"] > 0
    assert ("refused", "cheap") not in recorded(gateway)


def test_usage_waits_for_a_redis_that_refuses_it(pool):
    cluster, gateway, _ = pool
    cluster.client().execute_command("ACL", "SETUSER", "default", "-hincrby")
    assert all(complete(gateway, 4, key="patient").is_success for _ in range(2))
    wait_for(lambda: "Usage is held in this gateway" in gateway.process.log)
    assert ("patient", "cheap") not in recorded(gateway)
    cluster.client().execute_command("ACL", "SETUSER", "default", "+hincrby")
    assert recorded(gateway)["patient", "cheap"] == used(3, 0, 4) + used(3, 0, 4)


def test_a_gateway_that_is_stopped_writes_what_it_holds(pool):
    cluster, gateway, flags = pool
    other = cluster.gateway(*flags)
    assert complete(other, 4, key="last").is_success
    other.process.terminate()
    assert other.process.wait(30) == 0
    assert recorded(gateway)["last", "cheap"] == used(3, 0, 4)


def test_days_can_be_chosen(pool):
    _, gateway, _ = pool

    def days(**chosen):
        return {
            row["day"] for row in gateway.http.get("/admin/usage", params=chosen).json()["data"]
        }

    assert complete(gateway).is_success
    day = date.fromisoformat(max(days()))
    assert abs(datetime.now(UTC).date() - day) <= timedelta(1)
    assert days(start=day, end=day) == {str(day)}
    assert days(start="0001-01-01", end="9999-12-31") == days()
    assert days(end=day - timedelta(2)) == days(end="0001-01-01") == set()
    for query in ("start=yesterday", "end=2026-02-30", "start=2026-02-02&end=2026-02-01"):
        error = error_of(gateway.http.get(f"/admin/usage?{query}"), 400)
        assert query.startswith(error["param"])
    assert gateway.http.get("/admin/usage", headers={"Authorization": "Bearer last"}).is_error


def test_the_broker_says_that_it_keeps_no_usage():
    with Cluster("broker") as cluster:
        gateway = cluster.gateway()
        assert "Usage needs Redis" in error_of(gateway.http.get("/admin/usage"), 400)["message"]
        assert gateway.http.get("/admin/batches").json() == {"data": []}


def test_a_write_whose_reply_is_lost_counts_once(pool):
    async def scenario():
        async with connect_async(pool[0].redis_url) as client:

            class Deaf:
                replies_to_lose = 2

                async def eval(self, *arguments):
                    await client.eval(*arguments)
                    self.replies_to_lose -= 1
                    if self.replies_to_lose >= 0:
                        raise redis.ConnectionError

            deaf, other = Ledger(Deaf()), Ledger(client)
            for _ in range(2):
                deaf.add(Use('a:"b', "direct", 5, 1, 2))
                with pytest.raises(redis.ConnectionError):
                    await deaf.flush()
            other.add(Use('a:"b', "direct", 50, 10, 20))
            await asyncio.gather(deaf.flush(), deaf.flush(), other.flush())
            return await read_usage(client, date.min, date.max)

    rows = [row for row in asyncio.run(scenario()) if row["key"] == 'a:"b']
    assert [sum(row[count] for row in rows) for count in COUNTS] == [3, 60, 12, 24]
