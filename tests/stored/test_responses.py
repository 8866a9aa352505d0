import asyncio
import json

import openai
import pytest

from headrace_gateway.generation import Usage
from headrace_gateway.responses.builder import ResponseBuilder, blank_response
from headrace_gateway.responses.tools import Toolset
from headrace_gateway.responses.translation import as_chat, input_items
from headrace_gateway.schema.responses import ResponseRequest
from headrace_queue.messages import CallDelta, Tokens
from tests.support.clients import error_of, sdk, user

SHORT = {"model": "cheap", "max_output_tokens": 16}


def test_a_conversation_is_the_same_job_as_chat(gateway):
    client = sdk(gateway)
    first = client.responses.create(input="One", instructions="Forgotten", **SHORT)
    with client.responses.stream(
        input="Two", previous_response_id=first.id, instructions="Be brief", **SHORT
    ) as stream:
        second = list(stream)[-1].response
    client.responses.delete(first.id)
    third = client.responses.create(input=[user("Three")], previous_response_id=second.id, **SHORT)

    said = [{"role": "assistant", "content": response.output_text} for response in (first, second)]
    messages = [user("One"), said[0], user("Two"), said[1], user("Three")]
    chat = client.chat.completions.create(model="cheap", messages=messages, max_tokens=16)
    assert (
        third.output_text
        == chat.choices[0].message.content
        == client.responses.retrieve(third.id).output_text
    )
    items = client.responses.input_items.list(third.id, order="asc", limit=2)
    assert [item.content[0].text for item in items] == [message["content"] for message in messages]


def test_an_unstored_response_cannot_be_continued(gateway):
    first = sdk(gateway).responses.create(input="One", store=False, **SHORT)
    with pytest.raises(openai.NotFoundError, match=first.id):
        sdk(gateway).responses.create(input="Two", previous_response_id=first.id, **SHORT)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "web_search",
        ),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type", "input_file"),
        ({"input": [{"type": "web_search_call", "id": "x"}]}, "input[0]", "item_reference"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            "input",
            "no earlier",
        ),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "no control"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "text.format",
            "enforced",
        ),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "context"),
    ],
)
def test_refusals_name_what_is_refused(gateway, fields, param, words):
    error = error_of(gateway.http.post("/v1/responses", json=SHORT | {"input": "Hi"} | fields), 400)
    assert (error["param"], words in error["message"]) == (param, True), error


def test_reasoning_text_and_calls_become_items_and_go_back_as_one_turn():
    offered = [{"type": "function", "name": name} for name in ("tide", "wind")]
    request = ResponseRequest(model="m", input="Hi", tools=offered)
    tools = Toolset(request.tools)
    builder = ResponseBuilder(blank_response(request), tools.callees)
    entries = [
        Tokens(reasoning="Hm"),
        Tokens(reasoning=".", text="Wait."),
        Tokens(calls=[CallDelta(0, "{", "a", "tide")]),
        Tokens(calls=[CallDelta(0, "}"), CallDelta(1, "{}", "b", "wind")], finish="tool_calls"),
    ]
    wire = (
        builder.opening(Usage())
        + b"".join(builder.chunk(0, e) for e in entries)
        + asyncio.run(builder.closing(Usage()))
    )
    sent = [json.loads(line[6:]) for line in wire.splitlines() if line.startswith(b"data: ")]
    output = sent[-1]["response"]["output"]
    assert [e["item"] for e in sent if e["type"] == "response.output_item.done"] == output
    assert [item["type"] for item in output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]

    again = ResponseRequest(model="m", input=[user("Hi"), *output])
    _, turn = as_chat(again, input_items(again), tools).messages
    calls = [(call.id, call.function.arguments) for call in turn.tool_calls]
    assert (turn.reasoning_content, turn.content, calls) == (
        "Hm.",
        "Wait.",
        [("a", "{}"), ("b", "{}")],
    )
