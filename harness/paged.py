"""Batches for kernels, without an engine."""

from collections.abc import Sequence

import torch

from headrace_kernels.attention.hints import SharedPrefix, prefix_words
from headrace_kernels.attention.paged import BLOCK_TOKENS
from headrace_kernels.batch import Batch, Counts, tiles_of
from headrace_kernels.runtime import ceil_div


def scattered_batch(
    sequences: list[tuple[int, int]],
    padding: int = 0,
    long_decodes: int = 0,
    prefixes: Sequence[SharedPrefix] = (),
    table_blocks: int | None = None,
    runs: int | None = None,
) -> Batch:
    """A batch of (cached tokens, new rows), decodes first, with its blocks in random places.

    A table has `table_blocks` blocks, or else as many as its tokens need. The first `runs`
    sequences decode, or else those with one row.
    """
    runs = sum(rows == 1 for _, rows in sequences) if runs is None else runs
    positions, tables, spans, tiles, listed = [], [], [], [], 0
    for number, (cached, rows) in enumerate(sequences):
        if number >= runs:
            tiles += tiles_of(number - runs, len(positions), rows)
        spans += [len(positions), rows]
        positions += range(cached, cached + rows)
        tables += [listed] * rows
        listed += table_blocks or ceil_div(cached + rows, BLOCK_TOKENS)
    decodes, prefills = sum(rows for _, rows in sequences[:runs]), len(sequences) - runs
    counts = Counts(decodes, runs, prefills, len(tiles) // 3, len(prefixes), long_decodes)
    positions, tables = positions + [-1] * padding, tables + [0] * padding
    lists = counts, positions, spans[: 2 * runs], spans[2 * runs :], tiles, tables
    words = torch.tensor(prefix_words(prefixes, len(positions)), dtype=torch.int32)
    return Batch(
        *(torch.tensor(values, dtype=torch.int32) for values in lists),
        blocks=torch.randperm(listed).int(),
        max_decodes=decodes + padding,
        has_prefill=prefills > 0,
        prefixes=words if prefixes else None,
        has_drafts=decodes > runs,
    )
