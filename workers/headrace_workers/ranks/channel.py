"""Python objects between the ranks' hosts, over a gloo group. No device is involved."""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_LENGTH_BYTES = 8
_HEAD_BYTES = 16 << 10  # a small plan takes one broadcast, where torch's own way takes two


class Channel:
    """One thread of each rank uses it, and all make their calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._head = bytearray(_LENGTH_BYTES + _HEAD_BYTES)

    def send(self, message: object) -> None:
        """From rank 0 to all the others."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        head = len(data).to_bytes(_LENGTH_BYTES) + data[:_HEAD_BYTES]
        self._head[: len(head)] = head
        self._broadcast(self._head)
        if len(data) > _HEAD_BYTES:
            self._broadcast(bytearray(data[_HEAD_BYTES:]))

    def receive(self) -> Any:
        """Sleeps until rank 0 sends, however long that takes."""
        self._broadcast(self._head)
        length = int.from_bytes(self._head[:_LENGTH_BYTES])
        data = self._head[_LENGTH_BYTES : _LENGTH_BYTES + length]
        if length > _HEAD_BYTES:
            rest = bytearray(length - _HEAD_BYTES)
            self._broadcast(rest)
            data += rest
        return pickle.loads(data)

    def gather(self, own: T) -> list[T]:
        """Every rank's, in their order."""
        gathered = [own] * self._group.size()
        dist.all_gather_object(gathered, own, self._group)
        return gathered

    def _broadcast(self, buffer: bytearray) -> None:
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._group)
