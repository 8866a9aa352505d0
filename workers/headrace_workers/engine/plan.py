"""What the scheduler hands the runner, and what comes back: plain data, in terms of slots.

A slot is a running sequence's row in the sampler's state. Nothing here refers to a sequence or
changes once it is made, so a plan can be printed, compared and pickled.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec import Struct

from headrace_workers.cache.manager import BlockCopy
from headrace_workers.engine.interface import Logprobs, Sampling
from headrace_workers.images.interface import PlacedImage

DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
"""The sizes to which a step of decodes is padded."""


class Admission(NamedTuple):
    """A sequence that is new to its slot."""

    slot: int
    sampling: Sampling
    tokens: "array[int]"  # all that are known, for the penalties
    prompt_length: int
    end_tokens: tuple[int, ...] = ()


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive positions of one sequence, to be computed in one step.

    A decode's rows are its sequence's latest token and then any drafts. If that token is still
    unread, so is the number of drafts that were accepted before it. The chunk then gives the
    earliest positions that it could have, and the device moves it on by up to `slack`.

    Hundreds are made for each step, so they are kept out of the garbage collector's way.
    """

    slot: int
    start: int
    end: int
    tokens: "array[int]"  # from `start` on, but for drafts; empty if it is an unread draw
    tables: "tuple[array[int], ...]"  # in the order of the cache's layout
    draws: bool = False  # a token after its last known one, and one after each draft
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    scored: "array[int] | None" = None  # the tokens that follow its rows, to report logprobs for
    slack: int = 0
    adapter_slot: int | None = None
    drafts: int = 0
    guess: "array[int] | None" = None  # tokens from `start + 1` on; without it, the head drafts
    rotary_offset: int = 0  # from a position to its row of RoPE's table, but for `images`
    images: tuple[PlacedImage, ...] = ()  # those of which it computes any part

    @property
    def rows(self) -> int:
        return self.end - self.start

    @property
    def is_decode(self) -> bool:
        return self.end - self.start - self.drafts == 1


@dataclass(frozen=True, slots=True)
class Plan:
    chunks: tuple[Chunk, ...]
    admissions: tuple[Admission, ...] = ()
    copies: tuple[BlockCopy, ...] = ()  # to run in order, before the forward pass


class Masks(NamedTuple):
    """For each of `slots`, an equal run of words in which bit i is set if token i may be drawn.

    A slot is listed once for each of its draws.
    """

    slots: tuple[int, ...] = ()
    words: "array[int]" = array("i")


@dataclass(slots=True)
class Results:
    """What a step made, by slot and in order of position."""

    tokens: dict[int, list[int]]  # negative where the logits were not numbers
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    scores: dict[int, list[Logprobs]] = field(default_factory=dict)  # of `Chunk.scored`
    seconds: float = 0.0  # that the device spent


class Step(Protocol):
    def drafts(self) -> dict[int, list[int]]:
        """By slot. This waits for the drafters, but not for the forward pass."""

    def draw(self, masks: Masks) -> None:
        """Queue the sampler."""

    def wait(self) -> Results: ...


class Runner(Protocol):
    def launch(self, plan: Plan) -> Step:
        """Queue a forward pass."""
