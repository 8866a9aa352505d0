"""A family's codec around a byte-level tokenizer, and answers as a gateway would read them."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer

from headrace_gateway.events import in_order
from headrace_queue.jobs import Chat, Job, Settings
from headrace_queue.messages import CallDelta, Tokens
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import Limits, Output
from headrace_workers.text.codec import Codec
from headrace_workers.text.constraint import TokenConstraint
from tests.support.clients import user
from tests.support.models import DENSE

LIMITS = Limits(1 << 14, 1, 1, 600)


@cache
def codec_of(family, template=None):
    tokenizer = Tokenizer.from_file(str(DENSE / "tokenizer.json"))
    special = [*family.ends.split(), *family.special.split(), *filter(None, [family.bos])]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.plain.split()])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save(str(folder / "tokenizer.json"))
        named = {"eos_token": special[0], "bos_token": family.bos}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        (folder / "chat_template.jinja").write_text(template or family.template)
        return Codec(FolderCheckpoint(folder))


def tool(name, schema=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def holding(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def prepare(codec, messages=None, tools=(), schema=None, delivered=(), settings=None, **fields):
    encoded = (json.dumps(value).encode() for value in (messages or [user("Hi")], {}, tools))
    chat = Chat(*encoded, schema_json=schema and json.dumps(schema).encode(), **fields)
    job = Job("id", chat, settings or Settings(), 0, delivered=list(delivered))
    return codec.prepare(job, "id", LIMITS)


def prompt_of(codec, prepared):
    return b"".join(map(codec.vocabulary.piece, prepared.request.prompt)).decode()


def tokens_of(codec, text):
    """With the end token."""
    vocabulary = codec.vocabulary
    return [*vocabulary.encode(text, False), vocabulary.id_of(vocabulary.named["eos_token"])]


def split(items, cuts):
    return [items[a:b] for a, b in pairwise([0, *sorted(cuts), len(items)])]


def allowed(prepared):
    mask = np.frombuffer(TokenConstraint.masks([prepared.constraint], [[]]), np.uint8)
    return np.unpackbits(mask, bitorder="little").nonzero()[0].tolist()


def advance(prepared, tokens):
    """The entry for these tokens, as it comes off the wire."""
    for token in tokens if prepared.constraint else ():
        objection = prepared.constraint.advance(token)
        assert objection is None, objection
    finish = "stop" if prepared.request.end_tokens & set(tokens) else None
    entry = prepared.transcript.advance(Output("id", tokens, finish))
    return msgspec.msgpack.decode(msgspec.msgpack.encode(entry), type=Tokens)


def say(prepared, choose):
    entries = []
    while not (entries and entries[-1].finish):
        entries.append(advance(prepared, [choose()]))
    return gathered(entries)


def recite(codec, prepared, text):
    return say(prepared, iter(tokens_of(codec, text)).__next__)


@dataclass
class Said:
    content: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""
    finish: str | None = field(default=None, compare=False)


def gathered(entries):
    said, calls = Said(finish=entries[-1].finish), []
    for event in (event for entry in entries for event in in_order(entry)):
        if not isinstance(event, CallDelta):
            part = "reasoning" if event.is_reasoning else "content"
            setattr(said, part, getattr(said, part) + event.text)
        elif event.id:
            calls.append([event.name, event.arguments])
        else:
            calls[event.index][1] += event.arguments
    said.calls = [(name, _parsed(arguments)) for name, arguments in calls]
    return said


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
