import asyncio
import json
import sys

import pytest

from harness.batches import ended, jsonl, submit
from harness.cheap_worker import expected_text
from harness.cluster import Cluster, wait_for
from headrace_gateway import limits
from headrace_gateway.batching.lines import numbered_lines
from tests.pool.support import PROMPT, await_jobs, body
from tests.support.clients import error_of

GOOD = jsonl([body(2), body(3)]).replace(b'"1"', '"🦀\u2028"'.encode())
FIRST, SECOND = GOOD.splitlines()
REQUESTS = [json.loads(FIRST), json.loads(SECOND)]


def results(gateway, file_id):
    content = gateway.http.get(f"/v1/files/{file_id}/content").content if file_id else b""
    return [json.loads(line) for line in content.splitlines()]


def texts(gateway, batch):
    rows = results(gateway, batch["output_file_id"])
    return sorted((row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + GOOD,
        GOOD.replace(b"\n", b"\r\n"),
        GOOD.replace(b"\n", b"\r"),
        b"\n \n" + GOOD.replace(b"\n", b"\n\t\n"),
        GOOD.rstrip(),
        GOOD.decode().encode("utf-16"),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no final newline", "utf-16"],
)
def test_jsonl_as_people_save_it(gateway, content):
    batch = ended(gateway, submit(gateway, content))
    assert texts(gateway, batch) == [
        ("0", expected_text(PROMPT, 2)),
        ("🦀\u2028", expected_text(PROMPT, 3)),
    ]


@pytest.mark.parametrize("size", range(1, 8))
def test_lines_keep_their_numbers_however_the_file_is_parted(size):
    async def read(content):
        async def parts():
            for start in range(0, len(content), size):
                yield content[start : start + size]

        return [line async for line in numbered_lines(parts())]

    assert asyncio.run(read(b"a\r\n\r\nbb\r\nc")) == [(1, b"a"), (3, b"bb"), (4, b"c")]


@pytest.mark.parametrize(
    ("content", "line", "code"),
    [
        (FIRST + b"\r\n\r\n" + SECOND[:-5], 3, "invalid_json"),
        (FIRST + b"\n" + SECOND.replace("🦀".encode(), b"\xe5"), 2, "invalid_json"),
        (FIRST + b"\n" + FIRST, 2, "duplicate_custom_id"),
        (FIRST.replace(b"/v1/completions", b"/v1/embeddings"), 1, "mismatched_endpoint"),
        (b"[" + FIRST + b"]", 1, "invalid_request"),
        (GOOD.replace(b"cheap", b"absent"), 1, "model_not_found"),
        (b"\n", None, "empty_file"),
        (jsonl([{}] * (limits.BATCH_LINES + 1)), limits.BATCH_LINES + 1, "too_many_lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(gateway, content, line, code):
    batch = ended(gateway, submit(gateway, content))
    assert (batch["status"], [(e["line"], e["code"]) for e in batch["errors"]["data"]]) == (
        "failed",
        [(line, code)],
    )
    assert gateway.http.delete(f"/v1/files/{batch['input_file_id']}").is_success


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(REQUESTS), "JSON array"),
        (json.dumps(REQUESTS, indent=2), "JSON array"),
        ("\n".join(json.dumps(request, indent=2) for request in REQUESTS), "pretty-printed"),
    ],
    ids=["array", "indented array", "indented objects"],
)
def test_json_that_is_not_in_lines_gets_one_error_with_the_cause(gateway, content, cause):
    (error,) = ended(gateway, submit(gateway, content.encode()))["errors"]["data"]
    assert cause in error["message"]
    assert "each request on one line" in error["message"]


def test_bad_requests_fail_alone(gateway):
    batch = ended(
        gateway,
        submit(gateway, jsonl([body(), body(10**6), body(model="absent"), body(stream=True), {}])),
    )
    failures = {
        row["custom_id"]: row["response"]["status_code"]
        for row in results(gateway, batch["error_file_id"])
    }
    assert failures == {"1": 400, "2": 404, "3": 400, "4": 400}
    assert batch["request_counts"] == {"total": 5, "completed": 1, "failed": 4}


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_accounts_for_every_line(cluster, gateway, ending):
    id = submit(gateway, jsonl([body(1)] * 5 + [body(50_000)] * 20))
    batch = wait_for(
        lambda: (
            (b := gateway.http.get(f"/v1/batches/{id}").json())["request_counts"]["completed"] == 5
            and b
        )
    )
    assert (
        error_of(gateway.http.delete(f"/v1/files/{batch['input_file_id']}"), 400)["code"]
        == "file_in_use"
    )
    if ending == "cancelled":
        gateway.http.post(f"/v1/batches/{id}/cancel")
    else:  # a day passes while another gateway has it
        redis, key = cluster.client(), f"hrs:default:batch:{id}"
        redis.set(
            key,
            redis.get(key).replace(b'"expires_at":%d' % batch["expires_at"], b'"expires_at":1'),
            keepttl=True,
        )
        redis.set(f"{key}:lease", "another", ex=2)

    batch = ended(gateway, id)
    rest = results(gateway, batch["error_file_id"])
    assert (batch["status"], len(texts(gateway, batch))) == (ending, 5)
    assert sorted((int(r["custom_id"]), r["error"]["code"]) for r in rest) == [
        (i, f"batch_{ending}") for i in range(5, 25)
    ]
    await_jobs(gateway, 0)


def test_no_line_is_lost_or_doubled_while_everything_dies():
    prompts = [[3 + line % 500, 3 + line // 500] for line in range(2000)]
    with Cluster("durable") as cluster:
        first = cluster.gateway("--model", "cheap")
        id = submit(first, jsonl(body(30, prompt=prompt) for prompt in prompts))
        second = cluster.gateway()
        workers = [cluster.cheap_worker("--max-sequences", 64) for _ in range(2)]

        def restart_redis():
            cluster.redis.crash()
            cluster.start_redis()

        def completed():
            return (
                second.http.get(f"/v1/batches/{id}")
                .json()
                .get("request_counts", {})
                .get("completed", 0)
            )

        for lines, fault in (
            (100, first.process.crash),
            (800, workers[0].crash),
            (1200, restart_redis),
        ):
            wait_for(lambda lines=lines: completed() > lines)
            assert completed() < 2000
            fault()
        batch = ended(second, id)
        assert batch["request_counts"] == {"total": 2000, "completed": 2000, "failed": 0}
        assert texts(second, batch) == sorted(
            (str(i), expected_text(p, 30)) for i, p in enumerate(prompts)
        )


def test_a_batch_stops_when_its_results_pass_the_cap():
    with Cluster() as cluster:
        cluster.cheap_worker("--max-sequences", 8, "--step-ms", 1)
        gateway = cluster.gateway("--storage-cap-mb", 1, "--model", "cheap")
        batch = ended(gateway, submit(gateway, jsonl([body(100, logprobs=20)] * 2000)))
        failed = results(gateway, batch["error_file_id"])
    assert {row["error"]["code"] for row in failed} == {"storage_full"}
    assert batch["request_counts"]["completed"] + len(failed) == 2000


def test_a_line_that_passed_another_gateways_limits_fails_alone():
    strict = (
        "from headrace.cli import main; from headrace_gateway import limits;"
        "limits.CONTAINERS = 50; main()"
    )
    with Cluster() as cluster:
        first = cluster.gateway("--model", "cheap")
        batch = submit(first, jsonl([body(2), body(2, prompt=[[9]] * 100)]))
        wait_for(lambda: first.http.get(f"/v1/batches/{batch}").json()["status"] == "in_progress")
        first.process.terminate()
        first.process.wait()
        second = cluster.gateway("--model", "cheap", program=[sys.executable, "-c", strict])
        cluster.cheap_worker()
        shown = ended(second, batch, 60)
        assert texts(second, shown) == [("0", expected_text(PROMPT, 2))]
        [failed] = results(second, shown["error_file_id"])
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("1", 400)
