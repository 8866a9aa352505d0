import json

import pytest

from harness.cheap_worker import expected_text, expected_tokens
from headrace_gateway import limits
from headrace_gateway.offload import INLINE_BYTES
from headrace_gateway.schema import replies
from tests.pool.support import PROMPT, complete, open_request
from tests.support.clients import error_of, sdk, user


def chat(gateway, **fields):
    body = {"model": "cheap", "messages": [user("Hi")], "max_tokens": 2} | fields
    return gateway.http.post("/v1/chat/completions", json=body)


def test_replies_fit_their_description(gateway):
    replies.ChatCompletion.model_validate(chat(gateway, n=2).json(), strict=True)
    replies.TextCompletion.model_validate(complete(gateway).json(), strict=True)
    replies.ErrorReply.model_validate(chat(gateway, n=0).json(), strict=True)


def test_token_ids_are_returned_even_while_text_is_held(gateway):
    stop = expected_text(PROMPT, 3) + "!"
    options = {
        "model": "cheap",
        "prompt": PROMPT,
        "max_tokens": 6,
        "stop": stop,
        "extra_body": {"return_token_ids": True},
    }
    whole = sdk(gateway).completions.create(**options).choices[0]
    chunks = [chunk.choices[0] for chunk in sdk(gateway).completions.create(stream=True, **options)]
    assert whole.token_ids == [i for c in chunks for i in c.token_ids] == expected_tokens(PROMPT, 6)
    assert whole.text == "".join(c.text for c in chunks) == expected_text(PROMPT, 6)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": limits.CHOICES + 1}, "n"),
        ({"n": True}, "n"),
        ({"n": 128, "messages": [user("a" * 600_000)]}, "n"),
        ({"cache_salt": "x" * (limits.NAME_CHARACTERS + 1)}, "cache_salt"),
        ({"best_of": 3}, "best_of"),
        ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
        ({"stop": ["x", 5]}, "stop[1]"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"guided_regex": "a("}, "guided_regex"),
        (
            {"guided_regex": "a", "structured_outputs": {"choice": ["a"]}},
            "structured_outputs.choice",
        ),
        ({"guided_json": "[1]"}, "guided_json"),
        ({"guided_choice": ["a" * 40_000] * 2}, "guided_choice"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"bad_words": [" "]}, "bad_words[0]"),
        ({"bad_words": ["a"] * (limits.BAD_WORDS + 1)}, "bad_words"),
        ({"stop_token_ids": [512]}, "stop_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens"),
        (
            {"messages": [user([{"type": "input_audio", "input_audio": {}}])]},
            "messages[0].content[0].type",
        ),
        ({"messages": [user("a"), {"role": "user"}]}, "messages[1]"),
    ],
)
def test_a_mistake_names_its_field(gateway, fields, param):
    error = error_of(chat(gateway, **fields), 400)
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    "prompt",
    ["", [], [[]], [-1], [512], ["a", 1], ["a"] * (limits.PROMPTS + 1)],
    ids=lambda p: str(p)[:12],
)
def test_bad_prompts(gateway, prompt):
    assert error_of(complete(gateway, prompt=prompt), 400)["param"].startswith("prompt")


def test_harmless_values_of_refused_fields_are_accepted(gateway):
    assert chat(
        gateway, use_beam_search=False, modalities=["text"], best_of=1, length_penalty=1
    ).is_success


@pytest.mark.parametrize(
    "value",
    ["NaN", "1e999", '"\\ud800"', "[" * 70 + "]" * 70, "[" * 10**5, "9" * 5000],
    ids=lambda v: v[:8],
)
def test_json_that_would_trouble_something_later(gateway, value):
    content = json.dumps({"model": "cheap", "prompt": "a", "extra": 0}).replace("0", value)
    assert gateway.http.post("/v1/completions", content=content).status_code == 400


def test_a_body_that_is_too_large(gateway):
    unannounced = (b" " * (1 << 20) for _ in range((limits.BODY_BYTES >> 20) + 1))
    assert (
        error_of(gateway.http.post("/v1/completions", content=unannounced), 413)["code"]
        == "too_large"
    )
    with open_request(gateway, 1) as raw:
        raw.recv(4096)
        raw.sendall(
            b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer key\r\n"
            b"Content-Length: 99999999\r\n\r\n"
        )
        assert any(b" 413 " in raw.recv(4096) for _ in range(2))


def test_cors_is_off_unless_asked_for(cluster, gateway):
    asking = {
        "Origin": "https://app.example",
        "Access-Control-Request-Method": "POST",
        "Authorization": "",
    }
    opened = cluster.gateway("--cors-origins", "https://app.example")
    closed_reply, open_reply = (
        g.http.options("/v1/completions", headers=asking) for g in (gateway, opened)
    )
    assert "access-control-allow-origin" not in closed_reply.headers
    assert open_reply.headers["access-control-allow-origin"] == "https://app.example"


@pytest.mark.parametrize(("route", "field"), [("embeddings", "input"), ("completions", "prompt")])
@pytest.mark.parametrize("item", ["Hello", [9]])
def test_too_many_inputs(gateway, route, field, item):
    reply = gateway.http.post(f"/v1/{route}", json={"model": "cheap", field: [item] * 3000})
    assert f"Invalid {field}: List should have at most 2048" in error_of(reply, 400)["message"]


def test_a_large_body_is_answered_as_a_small_one_is(gateway):
    padding = "x" * 2 * INLINE_BYTES
    small, large = (chat(gateway, user=text).json()["choices"] for text in ("", padding))
    assert small == large
    assert chat(gateway, n=0).json() == chat(gateway, n=0, user=padding).json()
