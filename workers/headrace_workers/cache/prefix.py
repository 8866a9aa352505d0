"""The names under which a sequence's prefixes are cached."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

from headrace_workers.cache.specs import BLOCK_TOKENS


class BlockName(NamedTuple):
    digest: bytes  # of the salt, and every token up to the block's end
    group: int


class SnapshotName(NamedTuple):
    digest: bytes  # of the salt, and the whole blocks before it
    tail: bytes  # the tokens after those


class Prefixes:
    """Chained hashes of a list of tokens, which its owner may append to."""

    def __init__(self, tokens: "array[int]", salt: bytes = b"") -> None:
        self.tokens = tokens
        self._digests = [blake2b(salt, digest_size=16, person=b"salt").digest()]

    def digest(self, blocks: int) -> bytes:
        """Stands for the first `blocks` blocks."""
        while len(self._digests) <= blocks:
            end = len(self._digests) * BLOCK_TOKENS
            content = self._digests[-1] + self.tokens[end - BLOCK_TOKENS : end].tobytes()
            self._digests.append(blake2b(content, digest_size=16).digest())
        return self._digests[blocks]

    def block_name(self, index: int, group: int) -> BlockName:
        return BlockName(self.digest(index + 1), group)

    def snapshot_name(self, position: int) -> SnapshotName:
        blocks = position // BLOCK_TOKENS
        tail = self.tokens[blocks * BLOCK_TOKENS : position]
        return SnapshotName(self.digest(blocks), tail.tobytes())
