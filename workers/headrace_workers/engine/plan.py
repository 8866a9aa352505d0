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


class Admission(NamedTuple):
    """A sequence that is new to its slot."""

    slot: int
    sampling: Sampling
    tokens: "array[int]"  # all that are known, for the penalties
    prompt_length: int


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive positions of one sequence, to be computed in one step.

    Hundreds are made for each step, so they are kept out of the garbage collector's way.
    """

    slot: int
    start: int
    end: int
    tokens: "array[int]"  # from `start` on; empty if it is the slot's last draw, still unread
    tables: "tuple[array[int], ...]"  # in the order of the cache's layout
    draws: int = 0  # a token is drawn after each of this many rows, at the chunk's end
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    scored: "array[int] | None" = None  # the tokens that follow its rows, to report logprobs for

    @property
    def rows(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class Plan:
    chunks: tuple[Chunk, ...]
    admissions: tuple[Admission, ...] = ()
    copies: tuple[BlockCopy, ...] = ()  # to run in order, before the forward pass


class Masks(NamedTuple):
    """For each of `slots`, an equal run of words in which bit i is set if token i may be drawn."""

    slots: tuple[int, ...] = ()
    words: "array[int]" = array("i")


@dataclass(slots=True)
class Results:
    """What a step made, by slot and in order of position."""

    tokens: dict[int, list[int]]  # negative where the logits were not numbers
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    scores: dict[int, list[Logprobs]] = field(default_factory=dict)  # of `Chunk.scored`


class Step(Protocol):
    def draw(self, masks: Masks) -> None:
        """Queue the sampler."""

    def wait(self) -> Results: ...


class Runner(Protocol):
    def launch(self, plan: Plan) -> Step:
        """Queue a forward pass."""
