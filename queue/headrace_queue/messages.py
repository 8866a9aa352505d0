"""What travels over pub/sub."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct

_decode_alternatives = msgspec.msgpack.Decoder(list[tuple[bytes, float]]).decode


class Logprob(Struct, array_like=True, gc=False):
    """The alternatives stay packed until they are shown. As millions of objects, they would stall
    a gateway each time that it collected or freed them."""

    token: bytes
    logprob: float | None  # None for the first token of an echoed prompt
    packed_top: Raw
    characters: int | None = None  # that the token takes up in the text, if not all of its own

    @classmethod
    def of(cls, token: bytes, logprob: float | None, top: list[tuple[bytes, float]]) -> "Logprob":
        return cls(token, logprob, Raw(msgspec.msgpack.encode(top)))

    @property
    def top(self) -> list[tuple[bytes, float]]:
        return _decode_alternatives(self.packed_top)


class CallDelta(Struct, array_like=True):
    """The next part of a tool call. The first has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None
    text_before: int = 0  # how many characters of its entry's text the model wrote before it


class Candidate(Struct, array_like=True, gc=False):
    """A token that stands at one position of a prompt, or that was likely to."""

    id: int
    token: bytes
    logprob: float
    rank: int


class Extras(Struct, omit_defaults=True):
    """What few entries have. It is kept apart, so that the others stay small."""

    stop: str | None = None  # the stop string that ended the answer
    prompt_logprobs: list[Raw] = []  # a packed list of Candidate for each token but the first
    prompt_ids: list[int] = []
    prompt_length: int = 0
    context_length: int = 0
    prediction: tuple[int, int] | None = None  # its tokens that appeared, and those that did not
    reasoning_tokens: int | None = None  # among the entry's ids, if only some are


class _Entry(Struct, array_like=True):
    """News of one attempt. The worker's end of the queue fills in these three."""

    job: str = ""
    attempt: int = 0
    number: int = 0


class Alive(_Entry, tag=0):
    """Its number is that of the entry to come, and is not used up."""

    steps: int = 0  # that the engine has finished with this attempt in it, and no token made


class Accepted(_Entry, tag=1):
    prompt_tokens: int = 0
    fingerprint: str = ""


class Tokens(_Entry, tag=2):
    """The finish, and any text that was held back, travel with the last id."""

    ids: list[int] = []
    text: str = ""
    finish: Literal["stop", "length", "tool_calls"] | None = None
    cached_tokens: int = 0
    logprobs: list[Logprob] | None = None
    reasoning: str = ""
    calls: list[CallDelta] | None = None
    vectors: list[bytes] | None = None  # embeddings, as little-endian float32
    partial: bool = False  # a piece of a long echo, which counts only once the rest has come
    extras: Extras | None = None


class Refused(_Entry, tag=3):
    status: int = 400
    message: str = ""
    code: str | None = None
    param: str | None = None


class HandedBack(_Entry, tag=4):
    crashed: bool = False


Entry = Alive | Accepted | Tokens | Refused | HandedBack


class Report(Struct, array_like=True, tag=0):
    worker: str
    entries: list[Entry]
    wants_receipt: bool = False


class Ping(Struct, array_like=True, tag=1):
    """A gateway's message to itself. Once it is back, all that was sent before it has been read."""

    sent_s: float


class Drop(Struct, array_like=True, tag=0):
    members: list[str]


class Drain(Struct, array_like=True, tag=1):
    pass


class Receipt(Struct, array_like=True, tag=2):
    """This gateway has read the report that asked for a receipt."""

    gateway: str


class Cordon(Struct, array_like=True, tag=3):
    """Take nothing new, finish the jobs in hand, and exit."""
