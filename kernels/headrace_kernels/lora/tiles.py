"""Which rows of a step have which adapter. `lora.cuh` is the kernels' view of the same."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

SMALL_TILE_ROWS, LARGE_TILE_ROWS = 8, 32
MAX_SMALL_STEP_ROWS = 256  # beyond this, large tiles pay by reading the weights less often


@dataclass(frozen=True)
class AdapterTiles:
    """A tile is an adapter's slot and then some rows that have it. What is unused is -1.

    Rows of the base model are in no tile. The size of `words` depends only on the number of rows
    and of slots, so a CUDA graph can be replayed.
    """

    words: torch.Tensor  # int32, from `tile_words`
    rows: int  # of the step

    @property
    def tile_rows(self) -> int:
        return _tile_rows(self.rows)

    def __len__(self) -> int:
        return len(self.words) // (1 + self.tile_rows)

    def rows_by_slot(self) -> dict[int, list[int]]:
        """This waits for the device."""
        found = defaultdict[int, list[int]](list)
        for slot, *rows in self.words.view(len(self), -1).tolist():
            if slot >= 0:
                found[slot] += [row for row in rows if row >= 0]
        return found


def tile_words(runs: Iterable[tuple[int | None, int]], rows: int, slots: int) -> "array[int]":
    """`runs` has each sequence's slot, if any, and its number of rows. Padding may follow them."""
    rows_by_slot = defaultdict[int, list[int]](list)
    first = 0
    for slot, count in runs:
        if slot is not None:
            rows_by_slot[slot] += range(first, first + count)
        first += count

    size, unused, words = _tile_rows(rows), array("i", [-1]), array("i")
    for slot, own_rows in rows_by_slot.items():
        for start in range(0, len(own_rows), size):
            words.append(slot)
            words.extend(own_rows[start : start + size])
        words += unused * (-len(own_rows) % size)
    return words + unused * (tile_word_count(rows, slots) - len(words))


def tile_word_count(rows: int, slots: int) -> int:
    """At worst, each slot's last tile has one row."""
    size, used_slots = _tile_rows(rows), min(slots, rows)
    return (used_slots + (rows - used_slots) // size) * (1 + size)


def _tile_rows(rows: int) -> int:
    return SMALL_TILE_ROWS if rows <= MAX_SMALL_STEP_ROWS else LARGE_TILE_ROWS
