"""Where a step's rows belong. `runtime/batch.cuh` is the kernels' view of the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace_kernels.lora.tiles import AdapterTiles

TILE_ROWS = 64
MAX_PREFIXES = 16


class Counts(NamedTuple):
    decodes: int  # rows: each a sequence's latest token, or one of the drafts that follow it
    runs: int  # the sequences that those rows belong to
    prefills: int  # the other sequences
    tiles: int
    # The last two are hints that make decode attention faster.
    prefixes: int = 0  # that several decodes have in common
    long_decodes: int = 0  # how many of the first rows have far longer contexts than the rest


@dataclass(frozen=True)
class Batch:
    """A step's rows are first the decodes, then the prefills, then padding.

    Whatever differs from step to step is in the int32 tensors, so a CUDA graph can be replayed.
    Each cache group has a batch of its own, and these differ only in `tables`.
    """

    counts: torch.Tensor  # a `Counts`
    positions: torch.Tensor  # [rows]: the place in its sequence, or -1 for padding
    runs: torch.Tensor  # (first row, rows) for each sequence that decodes
    prefills: torch.Tensor  # the same for each prefill
    tiles: torch.Tensor  # (first row, rows, prefill) for each run of up to TILE_ROWS of a prefill
    tables: torch.Tensor  # [rows]: where its sequence's block table starts in `blocks`
    blocks: torch.Tensor  # every block table, one after another
    max_decodes: int
    has_prefill: bool
    prefixes: torch.Tensor | None = None  # which decodes share a prefix, if any may
    # [rows]: of RoPE's table, if not `positions`. In a step with images it may be [3, rows].
    rotary_positions: torch.Tensor | None = None
    has_drafts: bool = False  # a run may have several rows
    lookahead: torch.Tensor | None = None  # [rows]: how many later tokens are of the row's image
    adapters: AdapterTiles | None = None  # if any row has one

    @property
    def rows(self) -> int:
        return len(self.positions)

    def sequences(self) -> Iterator[tuple[slice, int, torch.Tensor]]:
        """Each one's rows, first position and block table. This waits for the device."""
        counts = Counts(*self.counts.tolist())
        positions, tables = self.positions.tolist(), self.tables.tolist()
        spans = torch.cat([self.runs[: 2 * counts.runs], self.prefills[: 2 * counts.prefills]])
        for row, count in spans.view(-1, 2).tolist():
            yield slice(row, row + count), positions[row], self.blocks[tables[row] :]


def tiles_of(prefill: int, first_row: int, rows: int) -> Iterator[int]:
    """One prefill's part of `Batch.tiles`."""
    for done in range(0, rows, TILE_ROWS):
        yield from (first_row + done, min(TILE_ROWS, rows - done), prefill)
