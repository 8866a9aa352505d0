"""Who holds which block, and which blocks can be used again. Integers only."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Name = TypeVar("Name", bound=Hashable)


class BlockPool(Generic[Name]):
    """Blocks with reference counts, and names by which their contents can be found again.

    A name stands for one block, which several may hold, or for a bundle of blocks, which nobody
    holds. Named blocks that nobody holds count as free. Nameless ones are taken first, and then the
    name that was used longest ago is evicted. `forgotten` hears of each name that ends.
    """

    def __init__(self, total: int, forgotten: Callable[[Name], None] = lambda name: None) -> None:
        self.total = total
        self.free = total  # counts the cached blocks that nobody holds
        self._forgotten = forgotten
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))
        self._named: dict[Name, Sequence[int]] = {}
        self._names: dict[int, Name] = {}  # of single blocks
        self._evictable: OrderedDict[Name, None] = OrderedDict()

    def __contains__(self, name: Name) -> bool:
        return name in self._named

    def block_named(self, name: Name) -> int:
        return self._named[name][0]

    def name(self, block: int, name: Name) -> bool:
        """Lets others find a held block that has no name yet. False if the name is taken."""
        if name in self._named:
            return False
        self._names[block] = name
        self._named[name] = (block,)
        return True

    def count_unheld(self, blocks: Iterable[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        """Become one more holder of named blocks."""
        for block in blocks:
            if not self._holders[block]:
                del self._evictable[self._names[block]]
                self.free -= 1
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        """There must be that many free."""
        while len(self._blank) < count:
            self._blank += self._forget(next(iter(self._evictable)))
        blocks = [self._blank.pop() for _ in range(count)]
        self._seize(blocks)
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """They will be evicted in this order."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            self.free += 1
            if block in self._names:
                self._evictable[self._names[block]] = None
            else:
                self._blank.append(block)

    def cache_bundle(self, blocks: Sequence[int], name: Name) -> None:
        """Release nameless blocks that have one holder, and keep them together under a new name."""
        for block in blocks:
            self._holders[block] = 0
        self.free += len(blocks)
        self._named[name] = blocks
        self._evictable[name] = None

    def take_bundle(self, name: Name) -> Sequence[int]:
        """Hold a bundle's blocks. Its name ends."""
        blocks = self._forget(name)
        self._seize(blocks)
        return blocks

    def refresh(self, name: Name) -> None:
        if name in self._evictable:
            self._evictable.move_to_end(name)

    def _seize(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._holders[block] = 1
        self.free -= len(blocks)

    def _forget(self, name: Name) -> Sequence[int]:
        del self._evictable[name]
        blocks = self._named.pop(name)
        self._names.pop(blocks[0], None)
        self._forgotten(name)
        return blocks
