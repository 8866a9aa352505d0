"""Finding what lets decode attention go faster: the last two of `batch.Counts`."""

from array import array
from bisect import bisect
from collections.abc import Sequence

from headrace_kernels.attention.paged import BLOCK_TOKENS
from headrace_kernels.batch import TILE_ROWS

MIN_SHARING_DECODES = 8
_MIN_SAVED_TOKENS = 12_288
_LONGEST_UNSPLIT = 1024  # an estimate of where splitting a context further repays merging it


def usual_length(lengths: Sequence[int]) -> float:
    """A decode with a longer context than this is shared out among the other rows' blocks."""
    return max(2 * sum(lengths) / max(len(lengths), 1), _LONGEST_UNSPLIT)


def shared_tokens(tables: "Sequence[array[int]]", positions: Sequence[int]) -> int:
    """The cached tokens that all these decodes share, if reading them once is worth a launch."""
    if len(tables) < MIN_SHARING_DECODES or tables[0][0] != tables[-1][0]:
        return 0
    lowest, highest = min(tables), max(tables)  # what these two share, all share
    blocks = bisect(range(len(lowest)), False, key=lambda i: lowest[: i + 1] != highest[: i + 1])
    tokens = min(blocks * BLOCK_TOKENS, *positions) // TILE_ROWS * TILE_ROWS
    return tokens if tokens * len(tables) >= _MIN_SAVED_TOKENS else 0
