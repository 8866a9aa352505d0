"""Who holds which block of the KV cache, and which blocks can be used again. Integers only."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 16


class BlockPool:
    """A full block may be named by a hash of all tokens up to its end, and then be shared.

    A block that nobody holds keeps its name until it is needed for something else. Nameless
    blocks are taken first, then those released longest ago.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._names: dict[int, bytes] = {}
        self._named: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for name in names:
            if (block := self._named.get(name)) is None:
                break
            found.append(block)
        return found

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """Hold the `shared` blocks and `fresh` others, or nothing if there are too few."""
        if fresh + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def name(self, block: int, name: bytes) -> None:
        if block not in self._names and name not in self._named:
            self._names[block], self._named[name] = name, block

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # an ending is evicted before the prefix that it needs
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        del self._named[self._names.pop(block)]
        return block
