"""What chat and text completions share: a heading, a list of choices, and usage."""

import secrets
from typing import Any

from headrace_gateway.errors import ApiError
from headrace_gateway.generation import Order, Usage
from headrace_gateway.reply import encode
from headrace_gateway.schema.common import Chosen
from headrace_queue.messages import Tokens


def token_text(token: bytes) -> str:
    """As OpenAI spells a token that is only part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


class Choices:
    """A Presenter and a Streamer. Subclasses say what one choice holds."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: Chosen, order: Order) -> None:
        self._with_ids, self._with_usage = (
            request.return_token_ids,
            request.stream_options.include_usage,
        )
        self._heading = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": order.created,
            "model": order.model,
        }
        self._chunk_start = (
            b"data: " + encode(self._heading | {"object": self.chunk_object})[:-1] + b',"choices":['
        )
        self._chunk_end = b'],"usage":null}\n\n' if self._with_usage else b"]}\n\n"

    def content(self, index: int, entry: Tokens, streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    async def whole(self, choices: list[Tokens], usage: Usage) -> object:
        listed = [self._choice(index, entry, streamed=False) for index, entry in enumerate(choices)]
        return self._heading | {
            "object": self.whole_object,
            "choices": listed,
            "usage": usage.body(),
        }

    def opening(self) -> bytes:
        return b""

    def chunk(self, index: int, entry: Tokens) -> bytes:
        news = entry.text or entry.finish or entry.logprobs or entry.reasoning or entry.calls
        if news or self._with_ids:
            return self.event(self._choice(index, entry, streamed=True))
        return b""

    async def closing(self, usage: Usage) -> bytes:
        last = b'%b],"usage":%b}\n\n' % (self._chunk_start, encode(usage.body()))
        return (last if self._with_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error.body)

    def event(self, choice: dict[str, Any]) -> bytes:
        return self._chunk_start + encode(choice) + self._chunk_end

    def _choice(self, index: int, entry: Tokens, streamed: bool) -> dict[str, Any]:
        choice = self.content(index, entry, streamed)
        choice["index"], choice["finish_reason"] = index, entry.finish
        if self._with_ids:
            choice["token_ids"] = entry.ids
        return choice
