"""Chat, Responses and Messages through one server, which is started by a command line for vLLM."""

import json
import typing

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import response_create_params

from harness.batches import ended, jsonl, submit
from harness.cluster import Cluster, wait_for
from tests.support.clients import claude, error_of, events, sdk, user
from tests.support.families import QWEN3
from tests.support.reciter import cue, write_reciter

CONTEXT = 2048
PORT = {"type": "object", "properties": {"port": {"enum": ["Oslo"]}}, "required": ["port"]}
PORT |= {"additionalProperties": False}
TIDE = {"type": "function", "name": "tide", "parameters": PORT}
CLAUDE_TIDE = {"name": "tide", "input_schema": PORT}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": ".*"},
}
DESK = {"type": "namespace", "name": "mcp__desk", "description": "The desk.", "tools": [TIDE]}
SCRIPTS = {
    "hello": "Good morning. END of it.",
    "think": "<think>\nSix sevens make it.\n</think>\n\nIt is 42.",
    "call": [
        "So:",
        "<tool_call>",
        '{"name": "tide", "arguments": {"port": "Os',
        'lo"}}</tool_call> Wait.',
    ],
    "patch": QWEN3.write([("patch", {"input": '+ "a"\n'})]),
    "answer": "High at noon.",
}
FLAGS = (
    "--served-model-name m alias --max-model-len 2K --dtype auto --tensor-parallel-size 1 "
    "--enable-auto-tool-choice --tool-call-parser hermes --generation-config auto --device cpu"
)


@pytest.fixture(scope="module")
def gateway():
    with Cluster("durable") as cluster:
        folder = write_reciter(cluster.folder / "model", QWEN3, SCRIPTS)
        (folder / "generation_config.json").write_text('{"temperature": 100}')
        yield cluster.serve(folder, *FLAGS.split())


def post(gateway, route, **body):
    return gateway.http.post(route, json={"model": "m"} | body)


def chat(gateway, name, **fields):
    body = {"messages": [user(cue(name))], "temperature": 0, "max_tokens": 30} | fields
    return post(gateway, "/v1/chat/completions", **body).raise_for_status().json()


def test_the_flags_of_vllm(gateway):
    listed = [(model.id, model.max_model_len) for model in sdk(gateway).models.list()]
    assert listed == [("alias", CONTEXT), ("m", CONTEXT)]
    assert (
        gateway.process.log.count("no effect here: --dtype auto, --enable-auto-tool-choice,") == 1
    )


def test_a_second_name_works_live_and_in_a_batch(gateway):
    reply = chat(gateway, "answer", model="alias")
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("alias", "High at noon.")
    batch = submit(gateway, jsonl([{"model": "alias", "prompt": "a", "max_tokens": 1}]))
    assert ended(gateway, batch)["request_counts"]["completed"] == 1


def test_a_silent_request_gets_the_models_sampling(gateway):
    def said(**fields):
        return chat(gateway, "answer", seed=1, **fields)["choices"][0]["message"]["content"]

    assert said(temperature=1) == "High at noon." != said(temperature=None)


def test_reasoning_has_two_names_and_a_budget(gateway):
    message = chat(gateway, "think")["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Six sevens make it."
    message = chat(gateway, "think", thinking_token_budget=2)["choices"][0]["message"]
    assert (message["reasoning"], message["content"][:4]) == ("Six se", "vens")  # it recites on


def test_a_full_context_is_worded_as_agents_expect(gateway):
    for length, most in ((CONTEXT, 1), (CONTEXT - 100, 500), (100_000, 1)):
        reply = post(
            gateway, "/v1/chat/completions", messages=[user("a" * length)], max_tokens=most
        )
        assert "maximum context length is 2048 tokens" in error_of(reply, 400)["message"]


def test_tokenizing_and_back(gateway):
    text = "Grüß<|im_end|>" * 3000  # more than the context, and than one piece
    found = gateway.http.post("/tokenize", json={"prompt": text}).json()
    assert (
        (found["count"], found["max_model_len"])
        == (len(found["tokens"]), CONTEXT)
        == (21_000, CONTEXT)
    )
    assert post(gateway, "/detokenize", tokens=found["tokens"]).json() == {"prompt": text}
    count = post(gateway, "/tokenize", messages=[user(cue("answer"))]).json()["count"]
    assert count == chat(gateway, "answer")["usage"]["prompt_tokens"]
    assert error_of(post(gateway, "/detokenize", tokens=[10**6]), 400)["param"] == "tokens"
    assert httpx.post(f"{gateway.url}/tokenize", json={"prompt": "a"}).status_code == 401


def test_prompt_logprobs_in_vllms_shape(gateway):
    ids = post(gateway, "/tokenize", prompt="abc").json()["tokens"]
    (choice,) = post(gateway, "/v1/completions", prompt="abc", prompt_logprobs=1).json()["choices"]
    first, *rest = choice["prompt_logprobs"]
    assert (first, choice["logprobs"]) == (None, None)
    assert [
        position[str(id)]["decoded_token"] for position, id in zip(rest, ids[1:], strict=True)
    ] == ["b", "c"]
    reply = chat(gateway, "answer", prompt_logprobs=0)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def respond(gateway, given, streamed=False, **fields):
    options = {"model": "m", "input": given, "temperature": 0, "max_output_tokens": 200} | fields
    if not streamed:
        return sdk(gateway).responses.create(**options)
    *deltas, last = sdk(gateway).responses.create(stream=True, **options)
    for item in last.response.output:
        sent = "".join(
            e.delta for e in deltas if e.type.endswith(".delta") and e.item_id == item.id
        )
        whole = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert sent == (whole or item.content[0].text)
    return last.response


both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@both_ways
def test_items_keep_their_order_when_one_token_ends_a_call_and_begins_text(gateway, streamed):
    before, call, after = respond(gateway, cue("call"), streamed, tools=[TIDE]).output
    assert (before.content[0].text, after.content[0].text) == ("So:", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("tide", {"port": "Oslo"})


@both_ways
def test_a_custom_tool_takes_plain_text(gateway, streamed):
    (call,) = respond(gateway, cue("patch"), streamed, tools=[PATCH]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '+ "a"\n')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": cue("answer")}
    history = [user("Go."), call.to_dict(), result]
    assert respond(gateway, history, tools=[PATCH]).output_text == "High at noon."


def test_allowed_tools_in_a_namespace_beside_a_hosted_one(gateway):
    chosen = [{"type": "function", "name": "tide", "namespace": "mcp__desk"}]
    response = respond(
        gateway,
        "Go.",
        tools=[TIDE, PATCH, DESK, {"type": "web_search"}],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": chosen},
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    )
    (call,) = response.output
    assert (call.namespace, call.name, call.arguments) == ("mcp__desk", "tide", '{"port": "Oslo"}')
    assert "not offered web_search" in response.warning
    respond(gateway, "Go.", tools=[{"type": "web_search"}])
    assert gateway.process.log.count("not offered web_search") == 1


def test_items_are_named_by_id(gateway):
    first = respond(gateway, cue("think"))
    inline = [user("Hi"), *(item.to_dict() for item in first.output), user("Why?")]
    named = [
        user("Hi"),
        *({"type": "item_reference", "id": i.id} for i in first.output),
        user("Why?"),
    ]
    tokens = [respond(gateway, given).usage.input_tokens for given in (inline, named, inline[::3])]
    assert tokens[0] == tokens[1] > tokens[2]
    sdk(gateway).responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        respond(gateway, named)


def test_verbosity_reaches_the_model(gateway):
    levels = ("low", "medium", "high")
    low, medium, high = (respond(gateway, "Hi", text={"verbosity": v}).usage for v in levels)
    assert medium.input_tokens < low.input_tokens < high.input_tokens


def test_every_service_tier_of_the_sdk(gateway):
    hint = typing.get_type_hints(response_create_params.ResponseCreateParamsBase)["service_tier"]
    tiers = typing.get_args(typing.get_args(hint)[0])
    assert [respond(gateway, "Hi", service_tier=t).service_tier for t in tiers] == list(tiers) != []


def message(gateway, messages, streamed=False, **fields):
    options = {"model": "m", "messages": messages, "max_tokens": 32_000} | fields
    options["extra_body"] = {"temperature": 0}
    if not streamed:
        return claude(gateway).messages.create(**options)
    with claude(gateway).messages.stream(**options) as stream:
        return stream.get_final_message()


@both_ways
def test_a_message_with_a_tool_and_its_result(gateway, streamed):
    tools = [CLAUDE_TIDE, {"type": "web_search_20250305", "name": "web_search"}]
    first = message(gateway, [user(cue("call"))], streamed, tools=tools)
    before, call, after = first.content
    assert (before.text, call.name, call.input, after.text) == (
        "So:",
        "tide",
        {"port": "Oslo"},
        "Wait.",
    )
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": cue("answer")}
    history = [user("Go."), {"role": "assistant", "content": first.content}]
    last = message(
        gateway, [*history, user([result, {"type": "text", "text": "And?"}])], streamed, tools=tools
    )
    assert (last.content[0].text, last.stop_reason) == ("High at noon.", "end_turn")


@both_ways
def test_a_message_with_thinking(gateway, streamed):
    thinking = {"type": "enabled", "budget_tokens": 2}
    thought, text = message(gateway, [user(cue("think"))], streamed, thinking=thinking).content
    assert (thought.thinking, bool(thought.signature), text.text[:4]) == ("Six se", True, "vens")


@both_ways
def test_why_a_message_stopped(gateway, streamed):
    def ending(filler="", **fields):
        found = message(gateway, [user(filler + cue("hello"))], streamed, **fields)
        return found.stop_reason, found.stop_sequence, found.usage.output_tokens

    assert ending(max_tokens=2) == ("max_tokens", None, 2)
    assert ending(stop_sequences=["never", "END"]) == ("stop_sequence", "END", 3)
    used = claude(gateway).messages.count_tokens(model="m", messages=[user(cue("hello"))])
    filler = "a" * (CONTEXT - used.input_tokens - 2)
    assert ending(filler) == ("model_context_window_exceeded", None, 2)


def test_claude_codes_changing_line_does_not_defeat_the_cache(gateway):
    def usage(mark, streamed):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={mark};", "Mind the tide. " * 20]
        system = [{"type": "text", "text": text} for text in texts]
        return message(gateway, [user("Hi")], streamed, system=system).usage

    first, second = usage("a1", False), usage("b2", True)
    assert second.cache_read_input_tokens >= 300 > first.cache_read_input_tokens
    assert len({u.input_tokens + u.cache_read_input_tokens for u in (first, second)}) == 1


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        (
            {"messages": [user([{"type": "document"}])]},
            400,
            "invalid_request",
            "messages[0].content[0]",
        ),
        (
            {"messages": [user("a" * CONTEXT)], "stream": True},
            400,
            "invalid_request",
            "prompt is too long",
        ),
        ({"model": "other"}, 404, "not_found", "alias, m"),
        (
            {"tools": [{"type": "bash_1", "name": "bash"}], "tool_choice": {"type": "any"}},
            *(400, "invalid_request", "no hosted tools"),
        ),
        (
            {"extra_headers": {"X-Api-Key": "wrong", "Authorization": "Bearer wrong"}},
            401,
            "authentication",
            "not right",
        ),
    ],
)
def test_errors_have_anthropics_shape(gateway, fields, status, kind, words):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        message(gateway, **{"messages": [user("Hi")], "max_tokens": 5} | fields)
    error = refusal.value
    assert (error.status_code, error.body["error"]["type"]) == (status, f"{kind}_error")
    assert words in error.body["error"]["message"]
    assert error.request_id


def test_a_thread_is_refused_so_that_the_sdk_sends_the_whole_conversation(gateway):
    reply = post(
        gateway, "/v1/messages", messages=[user("Hi")], max_tokens=1, thread={"type": "create"}
    )
    assert error_of(reply, 400)["details"] == {"error_code": "thread_unsupported_request"}


def test_a_message_outlives_its_worker_and_counts_against_its_key():
    body = {"model": "cheap", "messages": [user("Hi")], "max_tokens": 150}
    with Cluster() as cluster:
        (keys := cluster.folder / "keys.toml").write_text('[a]\nkey = "a"\nrequests_per_minute = 2')
        first, gateway = cluster.cheap_worker(), cluster.gateway("--keys-file", keys)
        gateway.await_workers(1)
        expected, deltas = claude(gateway, "a").messages.create(**body).content[0].text, []
        headers = {"x-api-key": "a", "authorization": ""}
        with gateway.http.stream(
            "POST", "/v1/messages", json=body | {"stream": True}, headers=headers
        ) as reply:
            for event in events(reply):
                deltas.append(event.get("delta", {}).get("text", ""))
                if len(deltas) == 10:
                    first.crash()
                    cluster.cheap_worker()
        assert "".join(deltas) == expected
        assert wait_for(lambda: gateway.metric("headrace_resumed_jobs_total")) == 1
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            claude(gateway, "a").messages.create(**body)
