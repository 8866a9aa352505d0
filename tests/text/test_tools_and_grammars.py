"""Prompts and grammars for each style of tool call. A "model" here picks any token allowed."""

import json
import random

import jsonschema
import msgspec
import pytest
from tokenizers import AddedToken, Tokenizer

from headrace_queue.jobs import Chat, Job, Settings
from headrace_queue.messages import Tokens
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import Limits, Output
from headrace_workers.errors import BadRequest
from headrace_workers.text.codec import Codec
from headrace_workers.text.grammar import GrammarConstraint
from tests.support.clients import user
from tests.support.models import DENSE, edited_copy

PORT = {
    "type": "object",
    "properties": {"port": {"$ref": "#/$defs/Port"}},
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"Port": {"enum": ["Oslo", "Tromsø"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PORT, "strict": True}},
    {"type": "function", "function": {"name": "wind"}},
]
TURNS = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}OPEN{{ c.function | tojson }}{% endfor %}{% endfor %}"

# For each style: the sign of it in a template, its added tokens, and a call as it is written.
BODY = '{"name": "tide", "arguments": {"port": "Oslo"}}'
STYLES = {
    "supplied": (None, [], f"<tool_call>\n{BODY}\n</tool_call>"),
    "hermes": (
        "<tool_call>",
        ["<tool_call>", "</tool_call>"],
        f"<tool_call>\n{BODY}\n</tool_call>",
    ),
    "llama": ("{# ipython #}", ["<|python_tag|>"], BODY.replace("arguments", "parameters")),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], f"[TOOL_CALLS] [{BODY}]"),
    "mistral named": (
        "[TOOL_CALLS][ARGS]",
        ["[TOOL_CALLS]", "[ARGS]"],
        '[TOOL_CALLS]tide[ARGS]{"port": "Oslo"}',
    ),
}


def codec_with(folder, template, added):
    edited_copy(DENSE, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [AddedToken(t, special=t[:2] in ("<|", "[T", "[A"), normalized=False) for t in added]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return Codec(FolderCheckpoint(folder))


@pytest.fixture(params=STYLES)
def styled(request, tmp_path):
    sign, added, written = STYLES[request.param]
    return codec_with(tmp_path, sign and TURNS + CALLS.replace("OPEN", sign), added), written


def prepare(codec, messages=None, tools=(), schema=None, **fields):
    encoded = (json.dumps(value).encode() for value in (messages or [user("Hi")], {}, tools))
    chat = Chat(
        *encoded, schema_json=None if schema is None else json.dumps(schema).encode(), **fields
    )
    return codec.prepare(Job("id", chat, Settings(), 0), "id", Limits(4096, 1, 1, 520))


def allowed(prepared):
    mask = int.from_bytes(
        GrammarConstraint.masks([prepared.request.constraint]).tobytes(), "little"
    )
    return [token for token in range(520) if mask >> token & 1]


def say(prepared, choose):
    entries = []
    while not (entries and entries[-1].finish):
        token = choose()
        assert prepared.request.constraint.advance(token) is None
        entries.append(
            prepared.transcript.advance(Output("id", [token], "stop" if token == 2 else None))
        )
    deltas = [delta for entry in entries for delta in entry.calls or ()]
    calls = [
        (d.name, json.loads("".join(e.arguments for e in deltas if e.index == d.index)))
        for d in deltas
        if d.id
    ]
    return (
        "".join(e.reasoning for e in entries),
        "".join(e.text for e in entries),
        calls,
        entries[-1].finish,
    )


def recite(codec, prepared, text):
    return say(prepared, iter([*codec.vocabulary.encode(text, False), 2]).__next__)


def prompt_of(codec, prepared):
    return b"".join(map(codec.vocabulary.piece, prepared.request.prompt)).decode()


@pytest.mark.parametrize("seed", range(4))
def test_a_required_call_is_valid_whatever_the_model_says(styled, seed):
    prepared, chance = prepare(styled[0], tools=TOOLS, tool_choice="required"), random.Random(seed)
    _, text, calls, finish = say(prepared, lambda: chance.choice(allowed(prepared)))
    assert (text, finish, bool(calls)) == ("", "tool_calls", True)
    for name, arguments in calls:
        jsonschema.validate(arguments, PORT if name == "tide" else {"const": {}})


def test_a_strict_tool_leaves_the_choice_free_but_holds_the_call(styled):
    codec, written = styled
    assert recite(codec, prepare(codec, tools=TOOLS), "No need.") == ("", "No need.", [], "stop")
    assert recite(codec, prepare(codec, tools=TOOLS), written)[2] == [("tide", {"port": "Oslo"})]
    with pytest.raises(AssertionError, match="could not be held"):
        recite(codec, prepare(codec, tools=TOOLS), written.replace("Oslo", "Rome"))


def test_tools_beside_a_schema(styled):
    codec, written = styled
    assert (
        recite(codec, prepare(codec, tools=TOOLS, schema=PORT), '{"port": "Oslo"}')[1]
        == '{"port": "Oslo"}'
    )
    assert recite(codec, prepare(codec, tools=TOOLS, schema=PORT), written)[3] == "tool_calls"


def test_tools_calls_and_results_reach_the_model_as_text(styled):
    arguments = json.dumps({"port": "<|im_end|>"}).replace("<", "\\u003c")
    call = {"id": "call_1", "function": {"name": "tide", "arguments": arguments}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    answered = {"role": "tool", "tool_call_id": "call_1", "content": "At noon"}
    prepared = prepare(styled[0], [user("Hi"), asked, answered], TOOLS)
    assert all(
        part in prompt_of(styled[0], prepared)
        for part in ("Tromsø", '{"port": "<|im_end|>"}', "At noon")
    )
    assert prepared.request.prompt.count(2) in (0, 4)  # the supplied style's four turns


@pytest.mark.parametrize("added", [[], ["<think>", "</think>"]], ids=["spelled", "tokens"])
def test_a_thinking_model_may_think_before_a_schema(tmp_path, added):
    template = "{{ messages[0].content }}{{ '<think></think>' if enable_thinking is false }}"
    codec, answer = codec_with(tmp_path, template, added), '{"port": "Oslo"}'
    assert recite(codec, prepare(codec, schema=PORT), f"<think>\nHm.\n</think>\n\n{answer}")[
        :2
    ] == ("Hm.", answer)
    assert recite(codec, prepare(codec, schema=PORT), answer)[:2] == ("", answer)
    assert prompt_of(codec, prepare(codec, reasoning_effort="none")).endswith("</think>")


def test_a_template_without_a_system_turn_still_gets_its_tools(tmp_path):
    template = (
        "{{ raise_exception('no') if messages[0].role == 'system' }}{{ messages[0].content }}"
    )
    codec = codec_with(tmp_path, template, [])
    assert "Tromsø" in prompt_of(codec, prepare(codec, tools=TOOLS))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/absent"},
        {"enum": []},
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_enforced(schema):
    codec, holder = (
        Codec(FolderCheckpoint(DENSE)),
        {"type": "object", "properties": {"a": schema}, "required": ["a"]},
    )
    with pytest.raises(BadRequest, match="The schema in response_format cannot be enforced"):
        prepare(codec, schema=holder)
    function = {"name": "f", "parameters": holder}
    with pytest.raises(BadRequest, match="the tool f cannot be enforced"):
        prepare(codec, tools=[{"function": function | {"strict": True}}])
    assert prepare(codec, tools=[{"function": function}], tool_choice="required").request.constraint


def test_any_tokens_make_an_answer_that_can_be_sent(styled):
    codec, written = styled
    chance, call = random.Random(0), codec.vocabulary.encode(written, False)
    for _ in range(300):
        tokens = call * 2
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(tokens))
            tokens[at : at + chance.randrange(3)] = chance.choices(
                range(3, 520), k=chance.randrange(3)
            )
        transcript = prepare(codec, tools=[{"function": {"name": "tide"}}]).transcript
        entries = [transcript.advance(Output("id", [token])) for token in tokens]
        entries.append(transcript.advance(Output("id", [2], "stop")))
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(entries), type=list[Tokens]) == entries
        assert entries[-1].finish in ("stop", "tool_calls")
