"""The names under which a sequence's prefixes are cached."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import repeat
from typing import NamedTuple, cast

from headrace_workers.cache.specs import BLOCK_TOKENS


class BlockName(NamedTuple):
    digest: bytes  # of the salt, and every token and image up to the block's end
    group: int


class SnapshotName(NamedTuple):
    digest: bytes  # of the salt, and the whole blocks before it
    tail: bytes  # the tokens and images after those


class Prefixes:
    """Chained hashes of a list of tokens, which its owner may append to.

    All images have the same token, so `images` gives each one's first position and its digest.
    """

    def __init__(
        self, tokens: "array[int]", salt: bytes = b"", images: Sequence[tuple[int, bytes]] = ()
    ) -> None:
        self.tokens, self._images = tokens, images
        self._digests = [blake2b(salt, digest_size=16, person=b"salt").digest()]

    def digest(self, blocks: int) -> bytes:
        """Stands for the first `blocks` blocks."""
        while len(self._digests) <= blocks:
            end = len(self._digests) * BLOCK_TOKENS
            content = self._digests[-1] + self._content(end - BLOCK_TOKENS, end)
            self._digests.append(blake2b(content, digest_size=16).digest())
        return self._digests[blocks]

    def block_name(self, index: int, group: int) -> BlockName:
        return BlockName(self.digest(index + 1), group)

    def block_names(self, first: int, end: int, group: int) -> Iterator[BlockName]:
        """Plain tuples, which equal the names and are several times quicker to make."""
        self.digest(end)
        return cast(Iterator[BlockName], zip(self._digests[first + 1 : end + 1], repeat(group)))

    def snapshot_name(self, position: int) -> SnapshotName:
        blocks = position // BLOCK_TOKENS
        return SnapshotName(self.digest(blocks), self._content(blocks * BLOCK_TOKENS, position))

    def _content(self, start: int, end: int) -> bytes:
        content = self.tokens[start:end].tobytes()
        for first, digest in self._images:
            if start <= first < end:
                content += bytes([first - start]) + digest
        return content
