"""Reading calls and reasoning as each family writes them."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_gateway.generation import Usage
from headrace_queue.messages import Tokens
from headrace_workers.text.answer import Expectation
from headrace_workers.text.answer_parser import AnswerParser
from headrace_workers.text.formats import FORMATS
from headrace_workers.text.formats.hermes import Supplied
from tests.support import families as f
from tests.text.support import (
    Said,
    advance,
    codec_of,
    gathered,
    holding,
    prepare,
    split,
    tokens_of,
    tool,
)

each_family = pytest.mark.parametrize("family", f.FAMILIES, ids=lambda family: family.name)

TYPES = {
    "q": {"type": "string"},
    "n": {"type": "integer"},
    "on": {"type": "boolean"},
    "ids": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"$ref": "#/$defs/Size"},
}
SCHEMAS = {
    "tide": {"properties": TYPES, "$defs": {"Size": {"type": ["number", "string"]}}},
    "tide_x": {},
    "wind": {},
}
WIND, OSLO = ("wind", {}), ("tide", {"q": "Oslo"})


def parse(family, pieces, cut_short=False, schemas=SCHEMAS, **expected):
    format = codec_of(family).profiles["default"].format
    tools = {name: format.parameter_types(schema, False) for name, schema in schemas.items()}
    expected = {"thinking": "maybe" if family.thought else "no"} | expected
    parser = AnswerParser(format, Expectation(tools=tools, **expected), "job")
    results = [*map(parser.feed, pieces), parser.finish(cut_short)]
    return gathered([Tokens(text=r.content, reasoning=r.reasoning, calls=r.calls) for r in results])


def check(family, text, said, **options):
    """Whole, in characters, and cut in two at every place."""
    for pieces in [text, *(split(text, [cut]) for cut in range(len(text) + 1))]:
        assert parse(family, pieces, **options) == said, pieces


AWKWARD = [*"{}[]<>\"'\\/,:=`\n\t é🦀", "null", "12", "true", "</", "<tool", "[TOOL", "tide", "<|"]
strings = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=6).map("".join)
keys = st.from_regex(r"[a-z_][a-z0-9_]{0,4}", fullmatch=True)
values = st.recursive(
    strings | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
prose = st.sampled_from(["", "Let me see.", "Is 1 < 2 {or} [not]?\n\nIt's “so”, `a`."])
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def schema_of(arguments):
    types = JSON_TYPES | {dict: "object", type(None): ["string", "null"]}
    return holding(**{key: {"type": types[type(value)]} for key, value in arguments.items()})


def call_ids(entries):
    return [call.id for entry in entries for call in entry.calls or () if call.id]


def test_every_format_has_a_family_to_test_it():
    assert {family.format for family in f.FAMILIES} == {kind.name for kind in (*FORMATS, Supplied)}


def reasoning_tokens(entries):
    usage = Usage()
    for entry in entries:
        usage.add_output(entry)
    return usage.reasoning_tokens


@each_family
@settings(max_examples=30)
@given(
    st.lists(st.dictionaries(keys, values, max_size=4), min_size=1, max_size=3),
    prose,
    prose,
    st.integers(),
)
def test_random_calls_parse_back_however_they_are_cut_and_resumed(
    family, given, thought, remark, seed
):
    chance, codec = random.Random(seed), codec_of(family)
    calls = list(zip(("tide", "tide_x", "a.b-c"), given[: family.most_calls], strict=False))
    schemas = {name: schema_of(arguments) for name, arguments in calls}
    thought = thought if family.thought else ""
    text = (thought and family.thought.format(thought)) + (remark and family.remark.format(remark))
    text += family.write(calls)
    expected = Said(remark, calls, thought)

    def cut(items, *places):
        return split(items, [*places, *chance.choices(range(len(items)), k=chance.randrange(20))])

    assert parse(family, cut(text), schemas=schemas) == expected

    tools, tokens, entries = [tool(*pair) for pair in schemas.items()], tokens_of(codec, text), []
    prepared = prepare(codec, tools=tools)
    undisturbed = advance(prepare(codec, tools=tools), tokens)
    change = chance.randrange(1, len(undisturbed.ids))  # so that every example has one
    for piece in cut(tokens, change):
        delivered = [token for entry in entries for token in entry.ids]
        if len(delivered) == change or chance.random() < 0.2:  # another worker has only the ids
            prepared = prepare(codec, tools=tools, delivered=delivered)
        entries.append(advance(prepared, piece))
        if entries[-1].finish:
            break
    said = gathered(entries)
    assert (said, said.finish) == (expected, "tool_calls")
    assert call_ids(entries) == call_ids([undisturbed])
    assert reasoning_tokens(entries) == reasoning_tokens([undisturbed]) <= len(thought.encode())


@each_family
def test_any_text_is_read_the_same_however_it_is_cut(family):
    chance = random.Random(0)
    call = family.thought.format("Hm.") + family.write([("tide", {"q": "a", "ids": [1]})])
    for _ in range(150):
        fragments = split(call * 2, [chance.randrange(2 * len(call)) for _ in range(6)])
        text = "".join(
            chance.choice([part, part, "", *chance.sample(AWKWARD, 1)]) for part in fragments
        )
        assert parse(family, text) == parse(family, [text]), text


@each_family
def test_arguments_stream_before_their_call_is_whole(family):
    text = family.write([("tide", {"ids": ["one"], "q": "a long text"})])
    said = parse(family, [text[: text.index(" text")]], cut_short=True)
    assert [(name, arguments.replace(" ", "")) for name, arguments in said.calls] == [
        ("tide", '{"ids":["one"],"q":"along')
    ]


@each_family
def test_a_call_to_a_tool_that_was_not_offered_stays_text(family):
    text = family.write([("moon", {"q": "Oslo"})])
    said = parse(family, text)
    assert said == Said('{"q": "Oslo"}' if family is f.HARMONY else text)


@pytest.mark.parametrize(
    "family", [x for x in f.FAMILIES if x is not f.HARMONY], ids=lambda x: x.name
)
def test_slips_that_every_family_makes(family):
    call, plain = family.write([OSLO]), '{"name": "tide", "arguments": {"q": "Oslo"}}'
    check(family, plain, Said(calls=[OSLO]))
    for quoted in (f"Write `{call}` there.", f"So:\n```xml\n{call}\n```", f'It said "{call}".'):
        check(family, quoted, Said(quoted))
    check(family, f"> {call}", Said(f"> {call}"))
    check(family, f"See {plain}", Said(f"See {plain}"))
    check(family, f"```\nx\n```\nNow.\n{call}", Said("```\nx\n```\nNow.", [OSLO]))
    check(family, f"```\nunclosed\n{call}", Said("```\nunclosed", [OSLO]))
    check(family, family.write([OSLO, WIND]), Said(calls=[OSLO]), parallel_calls=False)
    if family.thought:
        opening = family.thought.partition("{}")[0]
        check(family, f"{opening}Hm.\n{call}", Said("", [OSLO], "Hm."))
        check(family, family.thought.format(f"Try {call}") + "No.", Said("No.", [], f"Try {call}"))
        check(family, f"{opening}{call}", Said(reasoning=call), cut_short=True)


def hermes(arguments, end="}"):
    return f'<tool_call>\n{{"name": "tide", "arguments": {arguments}{end}\n</tool_call>'


def xml(**spelled):
    return f.QWEN_XML.write([("tide", spelled)])


def tide(**arguments):
    return Said(calls=[("tide", arguments)])


def text(content):
    return content, Said(content)


CASES = [
    (f.QWEN3, hermes('{"q": "Oslo"}', "") + f.QWEN3.write([WIND]), Said(calls=[OSLO, WIND])),
    (f.QWEN3, hermes('{"q": "Oslo"', ""), Said(calls=[OSLO])),
    (f.QWEN3, hermes('{"q": "Oslo"}', "}}"), Said(calls=[OSLO])),
    (f.QWEN3, hermes('{"ids": [1, 2}'), tide(ids=[1, 2])),
    (f.QWEN3, hermes("{'q': 'it\\'s', on: True, \"n\": 1,}"), tide(q="it's", on=True, n=1)),
    (f.QWEN3, hermes('{"q": "a\nb \\d"}'), tide(q="a\nb \\d")),
    (f.QWEN3, hermes('{"q": "}\\"</tool_call>"}'), tide(q='}"</tool_call>')),
    (f.QWEN3, hermes(json.dumps('{"q": "Oslo"}')), Said(calls=[OSLO])),
    (f.QWEN3, '<tool_call>{"arguments": {"q": "Oslo"}, "name": "tide"}', Said(calls=[OSLO])),
    (f.QWEN3, '<tool_call>{"name": "wind"}</tool_call>', Said(calls=[WIND])),
    (f.QWEN3, f"I see <b>.\n\n{f.QWEN3.write([WIND])}\nDone.", Said("I see <b>.Done.", [WIND])),
    (f.QWEN3, *text(" Use <tool_call> tags, or <tool_c")),
    (f.QWEN3, *text('{"name": "wind", "arguments": {}} would do it.')),
    (f.QWEN3, *text('{"name": "wind", "description": "A tool."}')),
    (f.QWEN3, *text(" No <think> here")),
    (f.QWEN3, "<think>\nHm, </t.\n</think>\n\nYes. ", Said("Yes. ", [], "Hm, </t.")),
    (f.QWEN3, "<think>Hm, cut sho", Said(reasoning="Hm, cut sho")),
    (f.LLAMA, *text('{"name": "Ada", "born": 1815} is JSON')),
    (
        f.MISTRAL,
        '[TOOL_CALLS]tide[ARGS]{"q": "Oslo"[TOOL_CALLS]wind[ARGS]{}',
        Said(calls=[OSLO, WIND]),
    ),
    (f.MISTRAL, '[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"q": "Oslo"}', Said(calls=[OSLO])),
    (
        f.QWEN_XML,
        xml(q="14", n="14", on="True", note="None"),
        tide(q="14", n=14, on=True, note=None),
    ),
    (f.QWEN_XML, xml(note="none", size="1.5", other="[1]"), tide(note="none", size=1.5, other=[1])),
    (f.QWEN_XML, xml(size="1.5 m", n="many", ids="['a']"), tide(size="1.5 m", n="many", ids=["a"])),
    (f.QWEN_XML, xml(q="\n  a</parameter> b\n"), tide(q="\n  a</parameter> b\n")),
    (f.QWEN_XML, xml(q="Oslo").replace("<tool_call>", "So:"), Said("So:", [OSLO])),
    (f.QWEN_XML, xml(q="Oslo").replace("\n</parameter>", ""), Said(calls=[OSLO])),
    (f.QWEN_XML, xml(q="Oslo").replace("</function>\n</tool_call>", ""), Said(calls=[OSLO])),
    (f.GLM, f.GLM.write([OSLO, WIND]).replace("\n", ""), Said(calls=[OSLO, WIND])),
    (f.GLM, *text("tide is a tool.")),
    (
        f.HARMONY,
        ' to=functions.tide<|channel|>commentary json<|message|>{"q": "Oslo"}',
        Said(calls=[OSLO]),
    ),
    (f.HARMONY, "<|channel|>analysis to=functions.wind code<|message|>{}", Said(calls=[WIND])),
    (
        f.HARMONY,
        f.HARMONY.thought.format("Hm.") + "<|channel|>final<|message|>Yes.",
        Said("Yes.", [], "Hm."),
    ),
    (f.HARMONY, *text("No channel.")),
    (f.GEMMA4, f.GEMMA4.write([OSLO]).replace("}", ""), Said(calls=[OSLO])),
    (f.GEMMA4, '<|tool_call>call:tide{<|"|>q<|"|>:"Oslo"}<tool_call|>', Said(calls=[OSLO])),
]


@pytest.mark.parametrize(("family", "written", "said"), CASES, ids=range(len(CASES)))
def test_what_is_read(family, written, said):
    check(family, written, said)


def test_a_marker_within_a_guided_answer_is_text():
    written = json.dumps({"a": 1}) + f.QWEN3.write([WIND])
    check(f.QWEN3, written, Said(written), guided=True)


def test_under_a_grammar_only_what_the_grammar_held_is_a_call():
    for written in (xml(q="Oslo").removeprefix("<tool_call>\n"), '{"name": "wind"}'):
        check(f.QWEN_XML, written, Said(written), constrained=True)


def test_text_that_keeps_looking_like_calls_is_read_to_its_end():
    written = "<tool_call><function=tide><parameter=q>" * 3000
    said = parse(f.GLM, ["<think>", written, "</think>No."])
    assert said == Said("No.", [], written)
    assert parse(f.QWEN_XML, ["`", written, "</parameter></function>`"]).calls == []
