"""Images through real gateways, workers and SDKs."""

import asyncio
import base64
import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors import safe_open

from harness.batches import ended, jsonl, submit
from harness.cluster import Cluster, wait_for
from headrace_gateway import limits
from headrace_gateway.batching.answering import answer_lines
from headrace_gateway.batching.lines import read_line
from headrace_gateway.settings import GatewaySettings
from headrace_gateway.state import Gateway
from tests.images.support import (
    DEVICE,
    DTYPE,
    data_url,
    image_part,
    picture,
    saved,
    seeing_qwen,
    shared_family,
    text_part,
)
from tests.support.clients import claude, error_of, sdk, user
from tests.support.docs import code_blocks

FILE = saved(picture(0))
GREEDY = {"model": "qwen", "temperature": 0}
QUESTION = "what is on the mill"


class Site(BaseHTTPRequestHandler):
    """The gateway may fetch from it as 127.0.0.1, and not as localhost."""

    def do_GET(self):
        self.server.seen.append((self.headers["host"].partition(":")[0], self.headers["cookie"]))
        elsewhere = f"http://localhost:{self.server.server_port}/a.png"
        moves = {"/moved": "/a.png", "/away": elsewhere, "/loop": "/loop", "/pair": "/a.png"}
        target = (moves | {"/no-port": self.server.beyond_ports}).get(self.path)
        if self.path == "/pair":  # answers only two requests at once
            self.server.pair.wait()
        body = {"/a.png": FILE, "/half": bytes(limits.IMAGE_BYTES // 2 + 1)}.get(self.path, b"")
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("location", target or "")
        self.send_header("set-cookie", "who=first")
        self.end_headers()
        self.wfile.write(body)
        if self.path == "/stalled":
            self.rfile.read()  # until the gateway hangs up

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.beyond_ports = f"http://127.0.0.1:{server.server_port + 65536}/a.png"
        server.pair = threading.Barrier(2, timeout=30)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster():
    with Cluster("durable") as cluster:
        yield cluster


def start_worker(cluster, folder, name):
    flags = "--device", DEVICE, "--dtype", DTYPE, "--cache-tokens", 4096, "--max-sequences", 4
    return cluster.worker(folder, "--served-model-name", name, *flags)


@pytest.fixture(scope="module")
def gateway(cluster):
    cluster.qwen = seeing_qwen(cluster.folder / "qwen")
    cluster.qwen_worker = start_worker(cluster, cluster.qwen, "qwen")
    keys = cluster.keys_file(other=1)
    gateway = cluster.gateway("--allowed-media-domains", "127.0.0.1", "--keys-file", keys)
    gateway.await_workers(1)
    return gateway


def body(*parts, **fields):
    return GREEDY | {"messages": [user([*parts, text_part(QUESTION)])], "max_tokens": 8} | fields


def post(gateway, *parts, **fields):
    return gateway.http.post("/v1/chat/completions", json=body(*parts, **fields))


def answer(gateway, *parts):
    return post(gateway, *parts).raise_for_status().json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def expected(gateway):
    text = answer(gateway, image_part(FILE))
    assert text not in (answer(gateway), answer(gateway, image_part(saved(picture(1)))))
    return text


@pytest.mark.parametrize("name", ["qwen3_5-bf16", "gemma4-bf16", "mistral3-bf16"])
def test_the_reference_matches(cluster, gateway, name):
    folder = shared_family(name)
    with safe_open(folder / "expected-image.safetensors", "pt") as file:
        text, ids = file.metadata()["text"], file.get_tensor("input_ids").tolist()
        greedy, logits = file.get_tensor("greedy_ids").tolist(), file.get_tensor("greedy_logits")
    worker = start_worker(cluster, folder, name)
    wait_for(lambda: name in [card["model"] for card in gateway.workers()], 120)

    messages = [user([image_part((folder / "image.png").read_bytes()), text_part(text)])]
    fields = {"model": name, "messages": messages}
    assert gateway.http.post("/tokenize", json=fields).json()["tokens"] == ids
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = sdk(gateway).chat.completions.create(
        **fields, temperature=0, max_tokens=16, logprobs=True, top_logprobs=20, extra_body=extra
    )
    assert (reply.choices[0].token_ids, reply.usage.prompt_tokens) == (greedy, len(ids))
    found = [top.logprob for at in reply.choices[0].logprobs.content for top in at.top_logprobs]
    wanted = logits.log_softmax(-1).topk(20).values.flatten().tolist()
    # The references were resized by torchvision, and ours are by Pillow.
    assert found == pytest.approx(wanted, abs={"float32": 0.15, "float16": 0.2}[DTYPE])
    worker.terminate()


def test_every_dialect_sees_the_same(gateway, site, expected):
    for url in (data_url(FILE), f"{site.url}/a.png"):
        assert answer(gateway, image_part(url)) == expected

        parts = [
            {"type": "input_image", "image_url": url},
            {"type": "input_text", "text": QUESTION},
        ]
        create = sdk(gateway).responses.create
        fields = GREEDY | {"input": [user(parts)], "max_output_tokens": 8}
        assert create(**fields).output_text == expected
        *_, last = create(**fields, background=True, stream=True)
        assert last.response.output_text == expected

        lines = jsonl([body(image_part(url))], "/v1/chat/completions")
        batch = ended(gateway, submit(gateway, lines, "/v1/chat/completions"))
        line = json.loads(sdk(gateway).files.content(batch["output_file_id"]).text)
        assert line["response"]["body"]["choices"][0]["message"]["content"] == expected

    encoded = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    for source in (encoded, {"type": "url", "url": f"{site.url}/moved"}):
        messages = [user([{"type": "image", "source": source}, text_part(QUESTION)])]
        fields, anthropic = {"model": "qwen", "messages": messages}, claude(gateway).messages
        message = anthropic.create(**fields, max_tokens=8, extra_body={"temperature": 0})
        assert message.content[0].text == expected
        whole = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert anthropic.count_tokens(**fields).input_tokens == whole


def test_a_tools_result_may_be_an_image(gateway):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [image_part(FILE)]}
    messages = [user("Look"), {"role": "assistant", "tool_calls": [call]}, result]
    chat = post(gateway, messages=messages).json()
    tokens = gateway.http.post("/tokenize", json=GREEDY | {"messages": messages}).json()["tokens"]
    assert (tokens.count(514), len(tokens)) == (15, chat["usage"]["prompt_tokens"])
    text = chat["choices"][0]["message"]["content"]

    output = [{"type": "input_image", "image_url": data_url(FILE)}]
    items = [
        user("Look"),
        {"type": "function_call", "call_id": "a", **call["function"]},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    assert (
        sdk(gateway).responses.create(**GREEDY, input=items, max_output_tokens=8).output_text
        == text
    )

    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(FILE).decode()}}
    turns = [
        user("Look"),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
        },
        user([{"type": "tool_result", "tool_use_id": "a", "content": [image]}]),
    ]
    reply = gateway.http.post("/v1/messages", json=GREEDY | {"messages": turns, "max_tokens": 8})
    assert reply.json()["content"][0]["text"] == text


def test_a_stored_response_keeps_its_image(gateway):
    responses, fields = sdk(gateway).responses, GREEDY | {"max_output_tokens": 4}
    asked = [user([{"type": "input_image", "image_url": data_url(FILE), "detail": "auto"}])]
    first = responses.create(input=asked, **fields)
    second = responses.create(input="And?", previous_response_id=first.id, **fields)
    whole = responses.create(input=[*asked, *first.output, user("And?")], **fields)
    assert (second.output_text, second.usage.input_tokens) == (
        whole.output_text,
        whole.usage.input_tokens,
    )


def test_usage_counts_image_tokens_and_the_cache_knows_each_image(gateway):
    def usage(*parts, key=None):
        found = sdk(gateway, key).chat.completions.create(**body(*parts), n=2).usage
        return found.prompt_tokens, found.prompt_tokens_details.cached_tokens

    first, other = (image_part(saved(picture(seed, 256, 256))) for seed in (7, 8))
    total = usage()[0] + 64 + 2  # and the two tokens around it
    usage(first)
    tokens, cached = usage(first)
    assert tokens == total
    assert cached > 64
    for parts, key in (([other], None), ([first], "other")):
        found = sdk(gateway, key).chat.completions.create(**body(*parts)).usage
        assert (found.prompt_tokens, found.prompt_tokens_details.cached_tokens) == (total, 0)
    assert usage(first, other)[0] == total + 66


def test_typing_an_images_tokens_makes_no_image(gateway):
    typed = text_part("<|vision_start|><|image_pad|><|vision_end|>")
    reply = gateway.http.post("/tokenize", json=body(typed, image_part(FILE), typed))
    assert [reply.json()["tokens"].count(token) for token in (512, 513, 514)] == [1, 1, 15]


@pytest.mark.parametrize(
    ("parts", "fields", "words"),
    [
        ([image_part(FILE), image_part(FILE[:500])], {}, "Image 2 in messages is damaged"),
        ([image_part(b"%PDF-1.7")], {}, "cannot be read as PNG"),
        ([image_part("data:image/png;base64,a b")], {}, "not valid base64"),
        ([image_part("file:///pictures/a.png")], {}, "Local files are never read"),
        ([image_part("pictures/a.png")], {}, "Send it as a data URL"),
        ([image_part(FILE)] * 101, {}, "101 images"),
        ([image_part(saved(picture(0, 256, 256)))] * 40, {}, "maximum context length is 2048"),
        ([image_part(FILE)], {"truncate_prompt_tokens": 9}, "cannot be truncated"),
        ([], {"messages": [{"role": "system", "content": [image_part(FILE)]}]}, "a user's turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_a_400_and_harms_nobody(gateway, expected, parts, fields, words):
    assert words in error_of(post(gateway, *parts, **fields, stream=True), 400)["message"]
    assert answer(gateway, image_part(FILE)) == expected
    assert gateway.metric("headrace_resumed_jobs_total") == 0


def test_only_listed_hosts_are_fetched_from_and_within_limits(gateway, site):
    refusals = {
        site.url.replace("127.0.0.1", "localhost") + "/a.png": "--allowed-media-domains",
        site.url.replace("127.0.0.1", "127.0.0.1@localhost"): "is at 'localhost'",
        f"{site.url}/away": "redirects to 'localhost'",
        f"{site.url}/loop": "redirects over 3 times",
        f"{site.url}/missing": "answered 404",
        f"{site.url}/stalled": "within 10 s",
        site.beyond_ports: "not from 1 to 65535",
        f"http://127.0.0.1:{site.server_port - 65536}/": "not from 1 to 65535",
        f"{site.url}/no-port": "redirects to port",
        "http://127.0.0.1:port/": "could not be fetched",
    }
    for url, words in refusals.items():
        assert words in error_of(post(gateway, image_part(url)), 400)["message"]
    halves = [image_part(f"{site.url}/half")] * 2
    assert error_of(post(gateway, *halves), 400)["code"] == "too_large"
    assert {host for host, _ in site.seen} == {"127.0.0.1"}

    assert post(gateway, image_part(f"{site.url}/a.png")).is_success
    assert site.seen[-1] == ("127.0.0.1", None)  # no cookie from an earlier request


def test_batch_lines_fetch_together_and_a_bad_url_fails_alone(gateway, site):
    urls = f"{site.url}/pair", site.beyond_ports, f"{site.url}/pair"
    lines = jsonl([body(image_part(url)) for url in urls], "/v1/chat/completions")
    batch = ended(gateway, submit(gateway, lines, "/v1/chat/completions"), 60)
    assert batch["request_counts"] == {"total": 3, "completed": 2, "failed": 1}
    failed = json.loads(sdk(gateway).files.content(batch["error_file_id"]).text)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("1", 400)


def test_a_batch_line_waits_while_its_key_has_too_much_arriving(cluster, gateway, site):
    route, results, before = "/v1/chat/completions", [], len(site.seen)

    async def lines():
        yield 0, read_line(jsonl([body(image_part(f"{site.url}/a.png"))], route), route)

    async def run():
        own = Gateway(GatewaySettings(cluster.redis_url, media_domains=("127.0.0.1",)))
        async with own.running(), asyncio.TaskGroup() as tasks:
            with own.arriving.counting("default") as count:
                count(limits.ARRIVING_BYTES)
                models = {"qwen": "qwen"}
                tasks.create_task(answer_lines(own, "default", models, lines(), results.append))
                await asyncio.to_thread(wait_for, lambda: results or len(site.seen) > before + 1)

    asyncio.run(run())
    assert [result.kind for _, result in results] == ["completed"]


def test_by_default_nothing_is_fetched_and_a_text_model_says_why_not(site):
    with Cluster() as cluster:
        cluster.cheap_worker()
        gateway, before = cluster.gateway(), len(site.seen)
        gateway.await_workers(1)
        error = error_of(post(gateway, image_part(f"{site.url}/a.png"), model="cheap"), 400)
        assert ("--allowed-media-domains" in error["message"], len(site.seen)) == (True, before)
        error = error_of(post(gateway, image_part(FILE), model="cheap"), 400)
        assert "takes no images, because its checkpoint is of text alone" in error["message"]


def test_the_examples_of_the_page_run(gateway, tmp_path, monkeypatch, capsys):
    code = "".join(code_blocks("images.md", "python"))
    code = code.replace("http://127.0.0.1:8000", gateway.url).replace("KEY", gateway.key)
    monkeypatch.chdir(tmp_path)
    picture(0).save("photo.jpg")
    exec(re.sub(r'model = ".*"', 'model = "qwen"', code), {})
    assert capsys.readouterr().out.strip()


def test_a_stream_with_images_outlives_its_worker(cluster, gateway, site):
    def tokens():
        fields = body(
            image_part(f"{site.url}/a.png"), image_part(saved(picture(5))), max_tokens=200
        )
        extra = {"ignore_eos": True, "return_token_ids": True}
        for chunk in sdk(gateway).chat.completions.create(**fields, stream=True, extra_body=extra):
            yield from getattr(chunk.choices[0], "token_ids", None) or []

    whole, stream = list(tokens()), tokens()
    before, fetches = [next(stream)], len(site.seen)
    cluster.qwen_worker.crash()
    start_worker(cluster, cluster.qwen, "qwen")
    assert before + list(stream) == whole
    assert (len(whole), cluster.qwen_worker.returncode) == (200, -signal.SIGKILL)
    assert (gateway.metric("headrace_resumed_jobs_total"), len(site.seen)) == (1, fetches)
