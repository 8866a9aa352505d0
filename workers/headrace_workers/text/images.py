"""Images' places in a conversation, and then in its prompt."""

import secrets
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from headrace_workers.errors import BadRequest
from headrace_workers.images.interface import Pixels, PlacedImage
from headrace_workers.text.turns import Message


@dataclass(frozen=True)
class ImageTexts:
    """How one job's images are written. The first two are as in `Processor`.

    While turns are rearranged, each content is a string, with a mark for each image.
    """

    placeholder: str
    written: str
    expansions: Sequence[str]  # one for each image
    mark: str = field(default_factory=lambda: secrets.token_hex(16))

    def marked(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._as_text(message["content"])} for message in messages]

    def in_parts(self, messages: list[Message], roles: Collection[str]) -> list[Message]:
        """The template lays out the images of these roles. Others stay marks in their text."""
        return [
            message | {"content": list(self._parts(message["content"]))}
            if message["role"] in roles and self.mark in message["content"]
            else message
            for message in messages
        ]

    def expanded(self, prompt: str) -> str:
        first, *later = prompt.replace(self.mark, self.written).split(self.placeholder)
        _check_count(len(later), len(self.expansions), "images")
        return first + "".join(map(str.__add__, self.expansions, later))

    def _as_text(self, content: str | list[dict[str, str]]) -> str:
        if isinstance(content, str):
            return content
        return "".join(self.mark if part["type"] == "image" else part["text"] for part in content)

    def _parts(self, text: str) -> Iterator[dict[str, Any]]:
        for index, piece in enumerate(text.split(self.mark)):
            if index:
                yield {"type": "image"}
            if piece:
                yield {"type": "text", "text": piece}


def place(images: Sequence[Pixels], ids: Sequence[int], token: int) -> tuple[PlacedImage, ...]:
    positions = [position for position, found in enumerate(ids) if found == token]
    _check_count(len(positions), sum(image.tokens for image in images), "image tokens")
    left = iter(positions)
    return tuple(PlacedImage(image, array("i", islice(left, image.tokens))) for image in images)


def _check_count(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise BadRequest(
            f"The messages have {wanted} {what}, but the model's chat template wrote {found}. Put "
            "the images in a user's turn, or start the worker with another --chat-template.",
            "messages",
        )
