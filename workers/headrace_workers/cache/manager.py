"""What the scheduler asks of the cache: how much of a prompt is there, and is there room.

A recurrent state cannot be rewound, so a hybrid model reuses a prefix only where a snapshot was
taken. A snapshot holds what a sequence cannot share: its states, and its last block in each paged
group if that is partly filled. So one can be taken at any position.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, takewhile, zip_longest
from typing import NamedTuple

from headrace_workers.cache.layout import CacheLayout, first_visible_block, window_blocks
from headrace_workers.cache.pool import BlockPool
from headrace_workers.cache.prefix import BlockName, Prefixes, SnapshotName
from headrace_workers.cache.specs import BLOCK_TOKENS, blocks_for

FREED = -1  # in a block table, a block that lies behind the window
_LEAST_SNAPSHOT_GAIN = BLOCK_TOKENS  # tokens; recomputing fewer is cheaper than a snapshot


class BlockCopy(NamedTuple):
    sources: tuple[int, ...]
    targets: tuple[int, ...]


class Hit(NamedTuple):
    tokens: int  # how many can be skipped
    paged_tokens: int  # how many could be, if the model had no recurrent state


@dataclass(slots=True)
class Allocation:
    """A running sequence's blocks. A table is replaced and never changed, so plans can share it."""

    prefixes: Prefixes
    tables: "tuple[array[int], ...]"
    named_blocks: int
    snapshot_points: list[int]  # ascending: where a chunk must end, so that a snapshot can be taken
    snapshots: list[SnapshotName] = field(default_factory=list)  # that it took or started from
    duplicates: list[tuple[int, int]] = field(default_factory=list)  # (group, index), to be shared

    @property
    def blocks(self) -> int:
        return sum(len(table) - table.count(FREED) for table in self.tables)


def _run_length(before: int, is_cached: bool) -> int:
    return before + 1 if is_cached else 0


class CacheManager:
    """Its copies must run in order, after every earlier step and before the next."""

    def __init__(self, layout: CacheLayout, blocks: int, step_tokens: int) -> None:
        self.layout, self._step_tokens = layout, step_tokens
        self._has_windows = any(layout.windows)
        self._pool = BlockPool[BlockName | SnapshotName](blocks, self._on_evicted)
        self._snapshots_after: Counter[bytes] = Counter()  # spares a search of every position
        self._copies: list[BlockCopy] = []

    @property
    def total_blocks(self) -> int:
        return self._pool.total

    @property
    def free_blocks(self) -> int:
        return self._pool.free

    def take_copies(self) -> tuple[BlockCopy, ...]:
        copies, self._copies = self._copies, []
        return tuple(copies)

    def find(self, prefixes: Prefixes, limit: int) -> Hit:
        """The longest cached prefix of at most `limit` tokens."""
        end, runs = self._cached_runs(prefixes, limit // BLOCK_TOKENS)

        def is_paged_in(position: int) -> bool:
            index = position // BLOCK_TOKENS
            return all(index - run[index] <= first_visible_block(w, position) for w, run in runs)

        boundaries = range(end * BLOCK_TOKENS, -1, -BLOCK_TOKENS)
        paged_tokens = next(filter(is_paged_in, boundaries))
        if not self.layout.state_blocks:
            return Hit(paged_tokens, paged_tokens)
        snapshots = self._snapshot_positions(prefixes, boundaries, limit)
        return Hit(next(filter(is_paged_in, snapshots), 0), paged_tokens)

    def snapshot_is_due(self, prefixes: Prefixes, hit: Hit, limit: int, other: Allocation) -> bool:
        """Whether `other` is about to take a snapshot that would give a better hit."""
        return any(
            hit.tokens + _LEAST_SNAPSHOT_GAIN <= point <= limit
            and prefixes.snapshot_name(point) == other.prefixes.snapshot_name(point)
            for point in other.snapshot_points
        )

    def admit(
        self, prefixes: Prefixes, hit: Hit, wanted: int, reusable_tokens: int
    ) -> Allocation | None:
        """Blocks for a sequence of `wanted` tokens that starts from a hit, if there is room.

        `reusable_tokens` is how many of its tokens a later request is likely to start with.
        """
        layout, pool = self.layout, self._pool
        tables = [self._hit_table(prefixes, hit, group) for group in range(len(layout.windows))]
        shared = [block for table in tables for block in table if block != FREED]
        missing = self._missing(tables, hit.tokens, wanted)
        if pool.count_unheld(shared) + sum(missing) + layout.state_blocks > pool.free:
            return None
        pool.hold(shared)

        # The snapshot is taken out first, so that allocating the rest cannot evict it.
        restores = bool(layout.state_blocks and hit.tokens)
        snapshot = pool.take_bundle(prefixes.snapshot_name(hit.tokens)) if restores else ()
        has_tails = len(snapshot) > layout.state_blocks
        fresh = [pool.allocate(count - has_tails) for count in missing]
        private = (
            self._restore(prefixes, hit, snapshot)
            if restores
            else pool.allocate(layout.state_blocks)
        )

        states, tails = private[: layout.state_blocks], private[layout.state_blocks :]
        for group, table in enumerate(tables):
            table.extend([*tails[group : group + 1], *fresh[group]])
        allocation = Allocation(
            prefixes, tuple(tables), hit.tokens // BLOCK_TOKENS, snapshot_points=[]
        )
        if layout.state_blocks:
            allocation.tables += (array("i", states),)
            # Where this prompt leaves a cached one, a third is likely to leave it too.
            places = {hit.paged_tokens, reusable_tokens}
            allocation.snapshot_points = sorted(
                p for p in places if p >= hit.tokens + _LEAST_SNAPSHOT_GAIN
            )
            allocation.snapshots.append(prefixes.snapshot_name(hit.tokens))
        return allocation

    def grow(self, allocation: Allocation, computed: int, wanted: int) -> bool:
        """Get ready for the sequence's next chunk. False if there is no room."""
        has_upkeep = self._has_windows or allocation.duplicates or allocation.snapshot_points
        if not has_upkeep and wanted <= len(allocation.tables[0]) * BLOCK_TOKENS:
            return True  # as for most decodes
        if allocation.duplicates:
            self._share_duplicates(allocation)
        if self._has_windows:
            self._free_behind_windows(allocation, computed)
        if not self.extend(allocation, computed, wanted):
            return False
        if allocation.snapshot_points and allocation.snapshot_points[0] == computed:
            self._take_snapshot(allocation, allocation.snapshot_points.pop(0))
        return True

    def extend(self, allocation: Allocation, computed: int, wanted: int) -> bool:
        """Only add the blocks that `wanted` tokens need. False if there is no room."""
        missing = self._missing(allocation.tables, computed, wanted)
        if any(missing):
            if sum(missing) > self._pool.free:
                return False
            tables = list(allocation.tables)
            for group, count in enumerate(missing):
                tables[group] = tables[group] + array("i", self._pool.allocate(count))
            allocation.tables = tuple(tables)
        return True

    def publish(self, allocation: Allocation, computed: int) -> None:
        """Let other sequences find the blocks that are full once `computed` tokens are.

        Those tokens need only be planned. That is safe even within a step, as each layer stores all
        its keys and values before any row attends. A block is named only for tokens that the
        host has read, so never for a draft.
        """
        if computed // BLOCK_TOKENS == allocation.named_blocks:
            return
        prefixes = allocation.prefixes
        full = min(computed, len(prefixes.tokens)) // BLOCK_TOKENS
        for index in range(allocation.named_blocks, full):
            for group in range(len(self.layout.windows)):
                block = allocation.tables[group][index]
                name = prefixes.block_name(index, group)
                if block != FREED and not self._pool.name(block, name):
                    allocation.duplicates.append((group, index))
            allocation.named_blocks = index + 1

    def release(self, allocation: Allocation, computed: int) -> None:
        """The sequence's own state becomes a snapshot, which costs no copy."""
        self.publish(allocation, computed)
        self._share_duplicates(allocation)
        private = self._private_blocks(allocation, computed)
        if self._lacks_snapshot(allocation.prefixes, computed):
            self._keep_snapshot(private, allocation.prefixes.snapshot_name(computed))
        else:
            self._pool.release(private)
        # An ending is evicted before the prefix that it needs.
        for name in reversed(allocation.snapshots):
            self._pool.refresh(name)
        paged, gone = allocation.tables[: len(self.layout.windows)], {FREED, *private}
        blocks = list(chain.from_iterable(zip_longest(*reversed(paged), fillvalue=FREED)))
        self._pool.release([block for block in reversed(blocks) if block not in gone])

    def _cached_runs(
        self, prefixes: Prefixes, blocks: int
    ) -> tuple[int, list[tuple[int, list[int]]]]:
        """How many of the first blocks every group without a window has. Then for each of the
        others its window, and a list of how many blocks in a row are cached just before each."""
        windows, is_cached, runs = self.layout.windows, self._pool.__contains__, []
        for group, window in enumerate(windows):
            if not window:
                blocks = len(list(takewhile(is_cached, prefixes.block_names(0, blocks, group))))
        for group, window in enumerate(windows):
            if window:
                found = map(is_cached, prefixes.block_names(0, blocks, group))
                runs.append((window, list(accumulate(found, _run_length, initial=0))))
        return blocks, runs

    def _snapshot_positions(
        self, prefixes: Prefixes, boundaries: Iterable[int], limit: int
    ) -> Iterator[int]:
        for boundary in boundaries:
            if prefixes.digest(boundary // BLOCK_TOKENS) in self._snapshots_after:
                for position in reversed(range(boundary, min(boundary + BLOCK_TOKENS, limit + 1))):
                    if prefixes.snapshot_name(position) in self._pool:
                        yield position

    def _hit_table(self, prefixes: Prefixes, hit: Hit, group: int) -> "array[int]":
        first = first_visible_block(self.layout.windows[group], hit.tokens)
        names = prefixes.block_names(first, hit.tokens // BLOCK_TOKENS, group)
        return array("i", [FREED] * first + [self._pool.block_named(name) for name in names])

    def _missing(self, tables: "Sequence[array[int]]", computed: int, wanted: int) -> list[int]:
        """The blocks that each paged group lacks. One with a window takes them as it slides."""
        missing = []
        for table, window in zip(tables, self.layout.windows, strict=False):
            reach = blocks_for(wanted)
            if window:
                most_held = window_blocks(window, self._step_tokens)
                reach = min(reach, first_visible_block(window, computed) + most_held)
            missing.append(max(0, reach - len(table)))  # rejected drafts may have left more
        return missing

    def _share_duplicates(self, allocation: Allocation) -> None:
        """Swap blocks that were computed again for the cached ones, once their step is launched.

        A hybrid recomputes any cached prefix that has no snapshot.
        """
        tables = [table[:] for table in allocation.tables]
        for group, index in allocation.duplicates:
            name, own = allocation.prefixes.block_name(index, group), tables[group][index]
            if not self._pool.name(own, name):  # unless the other has been evicted meanwhile
                tables[group][index] = self._pool.block_named(name)
                self._pool.hold([tables[group][index]])
                self._pool.release([own])
        allocation.tables, allocation.duplicates = tuple(tables), []

    def _free_behind_windows(self, allocation: Allocation, computed: int) -> None:
        tables = list(allocation.tables)
        for group, window in enumerate(self.layout.windows):
            table, first = tables[group], first_visible_block(window, computed)
            if first and table[first - 1] != FREED:
                self._pool.release(block for block in table[:first] if block != FREED)
                tables[group] = array("i", [FREED]) * first + table[first:]
        allocation.tables = tuple(tables)

    def _private_blocks(self, allocation: Allocation, position: int) -> Sequence[int]:
        """What a snapshot at `position` holds."""
        if not self.layout.state_blocks:
            return ()
        *paged, states = allocation.tables
        index, filled = divmod(position, BLOCK_TOKENS)
        return (*states, *(table[index] for table in paged if filled))

    def _lacks_snapshot(self, prefixes: Prefixes, position: int) -> bool:
        return (
            self.layout.state_blocks > 0
            and _LEAST_SNAPSHOT_GAIN <= position <= len(prefixes.tokens)
            and prefixes.snapshot_name(position) not in self._pool
        )

    def _take_snapshot(self, allocation: Allocation, position: int) -> None:
        sources = self._private_blocks(allocation, position)
        if self._lacks_snapshot(allocation.prefixes, position) and len(sources) <= self._pool.free:
            allocation.snapshots.append(allocation.prefixes.snapshot_name(position))
            self._keep_snapshot(self._copy(sources), allocation.snapshots[-1])

    def _restore(self, prefixes: Prefixes, hit: Hit, snapshot: Sequence[int]) -> Sequence[int]:
        """A copy of the snapshot, or if there is no room for both, the snapshot itself."""
        if len(snapshot) > self._pool.free:
            return snapshot
        copy = self._copy(snapshot)
        self._keep_snapshot(snapshot, prefixes.snapshot_name(hit.tokens))
        return copy

    def _copy(self, sources: Sequence[int]) -> Sequence[int]:
        targets = tuple(self._pool.allocate(len(sources)))
        self._copies.append(BlockCopy(tuple(sources), targets))
        return targets

    def _keep_snapshot(self, blocks: Sequence[int], name: SnapshotName) -> None:
        self._pool.cache_bundle(blocks, name)
        self._snapshots_after[name.digest] += 1

    def _on_evicted(self, name: BlockName | SnapshotName) -> None:
        if isinstance(name, SnapshotName):
            self._snapshots_after[name.digest] -= 1
            if not self._snapshots_after[name.digest]:
                del self._snapshots_after[name.digest]
