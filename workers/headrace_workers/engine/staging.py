"""A step's plan as int32 tensors: one buffer, filled by one copy, at fixed addresses."""

from array import array
from bisect import bisect
from dataclasses import dataclass

import torch

from headrace_kernels.paged import BLOCK_TOKENS, SPAN_ROWS, Batch
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.scheduler import Chunk
from headrace_workers.engine.transfer import pinned

FEWEST_SHARING = 8
_LEAST_SAVED_TOKENS = 12_288
_LONGEST_UNSHARED = 1024  # an estimate of where sharing a context out repays merging its parts


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a forward pass's launches depend on."""

    rows: int
    most_singles: int
    has_spans: bool
    has_common: bool = False


def in_row_order(plan: list[Chunk]) -> tuple[list[Chunk], int]:
    """Chunks of one token come first, led by those whose context is long. Counts the latter."""
    singles = [chunk for chunk in plan if chunk.end - chunk.start == 1]
    spans = [chunk for chunk in plan if chunk.end - chunk.start > 1]
    mean = sum(chunk.end for chunk in singles) / max(len(singles), 1)
    most_usual = max(2 * mean, _LONGEST_UNSHARED)
    long = [chunk for chunk in singles if chunk.end > most_usual]
    usual = [chunk for chunk in singles if chunk.end <= most_usual]
    return long + usual + spans, len(long)


def common_tokens(plan: list[Chunk]) -> int:
    """The cache that all chunks of one token share, if reading it once is worth a launch."""
    singles = [chunk for chunk in plan if chunk.end - chunk.start == 1]
    if len(singles) < FEWEST_SHARING:
        return 0
    if singles[0].sequence.blocks[0] != singles[-1].sequence.blocks[0]:  # the usual case, cheaply
        return 0
    tables = [chunk.sequence.blocks for chunk in singles]
    lowest, highest = min(tables), max(tables)  # what these two share, all share
    blocks = bisect(range(len(lowest)), False, key=lambda i: lowest[: i + 1] != highest[: i + 1])
    tokens = min(blocks * BLOCK_TOKENS, *(chunk.start for chunk in singles))
    tokens -= tokens % SPAN_ROWS
    return tokens if tokens * len(singles) >= _LEAST_SAVED_TOKENS else 0


class Staging:
    """The layout is [counts | tokens | positions | tables | spans | blocks].

    The four in the middle take `rows` words each. A token id of `vocab + slot` stands for the
    token that this slot drew last, which the host may not have seen yet.
    """

    def __init__(self, limits: Limits, most_rows: int, device: torch.device) -> None:
        most_blocks = limits.max_sequences * -(-limits.max_total_tokens // BLOCK_TOKENS)
        self._words = torch.zeros(4 + 4 * most_rows + most_blocks, dtype=torch.int32, device=device)
        self._vocab = limits.vocab_size

    def view(self, shape: Shape) -> tuple[torch.Tensor, Batch]:
        """The token ids and the batch, as `fill` will have left them."""
        sizes = [4, *[shape.rows] * 4]
        counts, tokens, *rest = self._words.split([*sizes, len(self._words) - sum(sizes)])
        positions, tables, spans, blocks = rest
        return tokens, Batch(
            counts,
            positions,
            tables,
            spans,
            blocks,
            shape.most_singles,
            shape.has_spans,
            shape.has_common,
        )

    def fill(self, plan: list[Chunk], shape: Shape, common: int = 0, long_rows: int = 0) -> None:
        """`plan` is `in_row_order`."""
        tokens, positions, tables, spans, blocks = (array("i") for _ in range(5))
        singles = 0
        for chunk in plan:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            if end - start == 1:
                singles += 1
                known = start < len(sequence.tokens)
                tokens.append(sequence.tokens[start] if known else self._vocab + sequence.slot)
                positions.append(start)
                tables.append(len(blocks))
            else:
                for done in range(0, end - start, SPAN_ROWS):
                    spans.extend((len(tokens) + done, min(SPAN_ROWS, end - start - done)))
                tokens += sequence.tokens[start:end]
                positions.extend(range(start, end))
                tables += array("i", [len(blocks)]) * (end - start)
            blocks += sequence.blocks

        words = array("i", [singles, len(spans) // 2, common, long_rows])
        for part, filler in ((tokens, 0), (positions, -1), (tables, 0), (spans, 0)):
            words += part + array("i", [filler]) * (shape.rows - len(part))
        words += blocks
        self._words[: len(words)].copy_(pinned(words, self._words.device), non_blocking=True)
