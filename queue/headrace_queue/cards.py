"""The card with which a worker describes itself, rewritten four times a second."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace


class CardAdapter(Struct, frozen=True):
    """A LoRA adapter on one worker. While it loads, it has neither a fingerprint nor an error."""

    path: str
    order: str = ""  # the id of the order that added it, unless a flag did
    fingerprint: str = ""
    error: str | None = None


class Card(Struct):
    id: str
    model: str
    host: str = ""
    state: Literal["starting", "ready", "failed"] = "starting"
    phase: str = ""
    phase_seconds: dict[str, float] = {}
    error: str | None = None
    task: Literal["generate", "embed", "rerank"] = "generate"
    device: str = ""
    dtype: str = ""
    fingerprint: str = ""
    weights_fingerprint: str = ""  # all that a worker of the first release puts in its fingerprint
    weight_bytes: int = 0
    max_total_tokens: int = 0
    max_sequences: int = 0
    jobs: int = 0
    running: int = 0
    waiting: int = 0
    free_blocks: int = 0
    total_blocks: int = 0
    preemptions: int = 0
    output_tokens: int = 0
    written_s: float = 0.0  # by Redis's clock, which is the only one that all processes share
    aliases: list[str] = []  # other names by which clients may ask for its model
    cordoned: bool = False  # it finishes its jobs, takes no new ones, and will exit
    live_s: float = 0.0  # when it last held a job that was no batch line
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    adapters: dict[str, CardAdapter] = {}  # by name
    adapter_slots: int = 0

    @property
    def takes_jobs(self) -> bool:
        return self.state == "ready" and not self.cordoned

    @property
    def cache_used(self) -> float:
        return 1 - self.free_blocks / self.total_blocks if self.total_blocks else 0.0

    @property
    def served_adapters(self) -> dict[str, str]:
        """The fingerprints of those that are loaded, by name."""
        return {name: own.fingerprint for name, own in self.adapters.items() if own.fingerprint}

    def can_resume_for(self, other: "Card") -> bool:
        has_adapters = self.served_adapters.items() >= other.served_adapters.items()
        return self.fingerprint == other.fingerprint and has_adapters

    def for_adapter(self, name: str) -> "Card":
        """The same worker, as one that serves this adapter as its model."""
        own = self.adapters[name]
        card = replace(self, model=name, aliases=[], adapters={}, fingerprint=own.fingerprint)
        if own.error:
            card.state, card.error = "failed", own.error
        elif self.state == "ready" and not own.fingerprint:
            card.state = "starting"
        return card

    def expired(self, now_s: float) -> bool:
        return now_s - self.written_s > (300 if self.state == "failed" else 3)


def new_worker_id() -> str:
    return secrets.token_hex(6)


def load_bound(loads: list[int]) -> float:
    """A worker with more jobs than this leaves new ones to the others."""
    return 1.25 * sum(loads) / len(loads) + 2


def read_cards(stored: Mapping[bytes, bytes]) -> Iterator[Card]:
    for packed in stored.values():
        with suppress(msgspec.DecodeError):  # a later release's, perhaps
            yield msgspec.msgpack.decode(packed, type=Card)
