"""A supervisor's word that it will start a model when a request waits for it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct


class Offer(Struct):
    id: str
    model: str
    host: str = ""
    aliases: list[str] = []
    worker: str | None = None  # that runs the model now
    error: str | None = None  # why it could not start, until it may be tried again
    written_s: float = 0.0  # by Redis's clock
    note: str = ""  # what comes before a worker, such as a download, or how the last try ended
    adapters: list[str] = []  # the names of those that its flags give

    def expired(self, now_s: float) -> bool:
        return now_s - self.written_s > 3


def read_offers(stored: Mapping[bytes, bytes]) -> Iterator[Offer]:
    for packed in stored.values():
        with suppress(msgspec.DecodeError):  # a later release's, perhaps
            yield msgspec.msgpack.decode(packed, type=Offer)
