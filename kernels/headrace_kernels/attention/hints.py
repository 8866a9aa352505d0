"""Finding what lets decode attention go faster: shared prefixes, and unusually long contexts."""

from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from headrace_kernels.attention.paged import BLOCK_TOKENS
from headrace_kernels.batch import MAX_PREFIXES, TILE_ROWS

MIN_SHARING_DECODES = 8
_MIN_SHARED_TOKENS = 12_288  # over all rows: fewer do not repay a launch
_MIN_SAVING = 1024  # of one prefix
_MAX_BRANCHINGS = 3  # deeper trees would cost the host more than they save
_LONGEST_UNSPLIT = 1024  # an estimate of where splitting a context further repays merging it

Tables = Sequence["array[int]"]


class SharedPrefix(NamedTuple):
    members: Sequence[int]  # the decodes whose contexts start with it
    tokens: int  # a multiple of TILE_ROWS

    @property
    def saving(self) -> int:
        """In tokens that need not be read."""
        return self.tokens * (len(self.members) - 1)


def usual_length(lengths: Sequence[int]) -> float:
    """A decode with a longer context than this is shared out among the other rows' blocks."""
    return max(2 * sum(lengths) / max(len(lengths), 1), _LONGEST_UNSPLIT)


def shared_prefixes(groups: Sequence[Tables], positions: Sequence[int]) -> list[SharedPrefix]:
    """The cached prefixes that are worth reading once. A decode is a member of one at most.

    `groups` has the decodes' block tables, for each cache group that has no window.
    """
    if len(positions) < MIN_SHARING_DECODES or not groups:
        return []
    if len({table[0] for table in groups[0]}) == len(positions):
        return []

    def common(members: Sequence[int]) -> tuple[SharedPrefix, int]:
        """The prefix that all these share, and the block at which they part."""
        blocks = min(_common_blocks([tables[row] for row in members]) for tables in groups)
        tokens = min(blocks * BLOCK_TOKENS, *(positions[row] for row in members))
        return SharedPrefix(members, tokens // TILE_ROWS * TILE_ROWS), blocks

    def best(members: Sequence[int], branchings: int) -> list[SharedPrefix]:
        """The prefix that all these share, or their branches' longer ones if those save more."""
        trunk, blocks = common(members)
        if branchings:
            branches = _branches(groups[0], members, blocks)
            longer = [prefix for branch in branches for prefix in best(branch, branchings - 1)]
        else:
            bulk, _ = common(_without_outliers(groups[0], members))
            longer = [bulk] if bulk.saving >= _MIN_SAVING else []
        if sum(prefix.saving for prefix in longer) > trunk.saving:
            return longer
        return [trunk] if trunk.saving >= _MIN_SAVING else []

    found = best(range(len(positions)), _MAX_BRANCHINGS)
    found = sorted(found, key=lambda prefix: prefix.saving, reverse=True)[:MAX_PREFIXES]
    shared_tokens = sum(prefix.tokens * len(prefix.members) for prefix in found)
    return found if shared_tokens >= _MIN_SHARED_TOKENS else []


def prefix_words(prefixes: Sequence[SharedPrefix], rows: int) -> "array[int]":
    """`Batch.prefixes`, as `batch.cuh` lays it out."""
    heads, tokens, members = array("i"), array("i", [0]) * rows, array("i")
    for prefix in prefixes:
        heads.extend((len(members), len(prefix.members)))
        members.extend(prefix.members)
        for row in prefix.members:
            tokens[row] = prefix.tokens
    return heads + array("i", [0]) * (2 * MAX_PREFIXES - len(heads)) + tokens + members


def _branches(tables: Tables, members: Sequence[int], block: int) -> list[list[int]]:
    """The sets of two or more members that have that block in common."""
    branches = defaultdict(list)
    for row in members:
        if block < len(tables[row]):
            branches[tables[row][block]].append(row)
    return [branch for branch in branches.values() if len(branch) > 1]


def _without_outliers(tables: Tables, members: Sequence[int]) -> list[int]:
    """Those that start as the middle half do. Sorting puts those that part early at the ends."""
    ordered, quarter = sorted(tables[row] for row in members), len(members) // 4
    middle = ordered[quarter : len(ordered) - quarter]
    start = middle[0][: _common_blocks(middle)]
    return [row for row in members if tables[row][: len(start)] == start]


def _common_blocks(tables: Tables) -> int:
    lowest, highest = min(tables), max(tables)  # what these two share, all share
    return bisect(range(len(lowest)), False, key=lambda i: lowest[: i + 1] != highest[: i + 1])
