"""A step's chunks as int32 tensors: one buffer, filled by one copy, at fixed addresses."""

from array import array
from dataclasses import dataclass, replace
from operator import sub

import torch

from headrace_kernels.attention import hints
from headrace_kernels.batch import MAX_PREFIXES, Batch, Counts, tiles_of
from headrace_kernels.lora.tiles import AdapterTiles, tile_word_count, tile_words
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.engine.arrangement import Arrangement, StepShape
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.sampler import Sampler
from headrace_workers.engine.transfer import pinned, upload
from headrace_workers.model.interface import StepInputs


@dataclass(frozen=True)
class StepView:
    """The buffer's sections for one shape of step."""

    tokens: torch.Tensor  # places in the sampler's `token_ids`, as the host may not know them yet
    first_rows: torch.Tensor  # the slot of a chunk's first row, and else the number of slots
    batches: list[Batch]  # one for each block table

    def inputs(
        self, token_ids: torch.Tensor, wanted_rows: torch.Tensor | None = None
    ) -> StepInputs:
        return StepInputs(token_ids.index_select(0, self.tokens), self.batches, wanted_rows)

    def advance(self, moves: torch.Tensor) -> None:
        """Adds to the positions of the first rows."""
        batch = self.batches[0]
        batch.positions[: len(moves)].add_(moves)
        if batch.rotary_positions is not None:
            batch.rotary_positions[: len(moves)].add_(moves)


class Staging:
    """The buffer is [counts | tokens | positions | runs | prefills | tiles | prefixes | rotary |
    first rows | adapters | tables... | blocks].

    `rotary` is empty unless a chunk may have a rotary offset, `first rows` unless the model has a
    draft head, and `adapters` unless a row of the step has one.
    """

    def __init__(
        self, limits: Limits, layout: CacheLayout, max_rows: int, device: torch.device
    ) -> None:
        self._limits, self._tables = limits, layout.tables
        self._has_offsets = bool(limits.long_from or limits.has_image_axes)
        max_blocks = limits.max_sequences * layout.blocks_to_keep(limits.max_total_tokens)
        largest = StepShape(max_rows, max_rows, has_prefill=True, has_adapters=True)
        size = sum(self._sizes(largest)) + max_blocks
        self._words = torch.zeros(size, dtype=torch.int32, device=device)
        self._views: dict[StepShape, StepView] = {}  # of decode steps, which are few and frequent

    def view(self, shape: StepShape) -> StepView:
        if shape in self._views:
            return self._views[shape]
        sizes = self._sizes(shape)
        sections = self._words.split([*sizes, len(self._words) - sum(sizes)])
        counts, tokens, positions, runs, prefills, tiles, prefixes, *rest = sections
        rotary, first_rows, adapters, *tables, blocks = rest
        batch = Batch(
            counts,
            positions,
            runs,
            prefills,
            tiles,
            tables[0],
            blocks,
            shape.max_decodes,
            shape.has_prefill,
            prefixes if shape.has_shared_prefix else None,
            rotary if self._has_offsets else None,
            shape.has_drafts,
            adapters=AdapterTiles(adapters, shape.rows) if shape.has_adapters else None,
        )
        view = StepView(tokens, first_rows, [replace(batch, tables=own) for own in tables])
        if not shape.has_prefill:
            self._views[shape] = view
        return view

    def fill(self, step: Arrangement, shape: StepShape, sampler: Sampler) -> None:
        """`shape` may be larger than the step's own, and the rest is then padding."""
        rows, slots = step.rows, self._limits.max_sequences
        tokens = sampler.places_of(rows)
        positions = array("i", [chunk.start + drafts for chunk, drafts in rows])
        starts = [row for row, (_, drafts) in enumerate(rows) if not drafts]
        runs = array("i", [0]) * (2 * len(starts))
        runs[::2] = array("i", starts)
        runs[1::2] = array("i", map(sub, [*starts[1:], len(rows)], starts))
        prefills, tiles = array("i"), array("i")
        for number, chunk in enumerate(step.prefills):
            prefills.extend((len(tokens), chunk.rows))
            tiles.extend(tiles_of(number, len(tokens), chunk.rows))
            tokens += chunk.tokens
            positions.extend(range(chunk.start, chunk.end))
        positions += array("i", [-1]) * (shape.rows - len(positions))

        rotary, first_rows, adapters = array("i"), array("i"), array("i")
        if self._has_offsets:
            rotary.extend(chunk.rotary_offset + chunk.start + drafts for chunk, drafts in rows)
            for chunk in step.prefills:
                offset = chunk.rotary_offset
                rotary.extend(range(offset + chunk.start, offset + chunk.end))
        if self._limits.has_draft_head:
            first_rows = array("i", [slots]) * shape.rows
            for row, chunk in zip([*starts, *prefills[::2]], step.chunks, strict=True):
                first_rows[row] = chunk.slot
        if shape.has_adapters:
            adapter_runs = [(chunk.adapter_slot, chunk.rows) for chunk in step.chunks]
            adapters = tile_words(adapter_runs, shape.rows, self._limits.adapter_slots)

        tables, blocks = [array("i") for _ in range(self._tables)], array("i")
        for index, table_starts in enumerate(tables):
            for chunk, drafts in rows:
                if drafts:
                    table_starts.append(table_starts[-1])
                else:
                    table_starts.append(len(blocks))
                    blocks += chunk.tables[index]
            for chunk in step.prefills:
                table_starts += array("i", [len(blocks)]) * chunk.rows
                blocks += chunk.tables[index]

        prefixes = hints.prefix_words(step.prefixes, shape.rows)
        counts = Counts(
            len(rows),
            len(starts),
            len(step.prefills),
            len(tiles) // 3,
            len(step.prefixes),
            step.long_decodes,
        )
        words = array("i")
        sections = array("i", counts), tokens, positions, runs, prefills, tiles, prefixes, rotary
        sizes = self._sizes(shape)
        for section, size in zip((*sections, first_rows, adapters, *tables), sizes, strict=True):
            words += section + array("i", [0]) * (size - len(section))
        words += blocks
        self._words[: len(words)].copy_(pinned(words, self._words.device), non_blocking=True)

        if any(chunk.slack for chunk in step.decodes):
            lags = array("i", [sampler.lag_index(chunk) for chunk, _ in rows])
            moves = sampler.accepted.index_select(0, upload(lags, self._words.device))
            self.view(shape).advance(moves)

    def _sizes(self, shape: StepShape) -> list[int]:
        """Of each section but the last. Prefills and tiles number at most half the rows."""
        rows = shape.rows
        return [
            len(Counts._fields),
            rows,
            rows,
            2 * min(rows, self._limits.max_sequences),
            rows // 2 * 2,
            rows // 2 * 3,
            2 * MAX_PREFIXES + 2 * rows,
            rows if self._has_offsets else 0,
            rows if self._limits.has_draft_head else 0,
            tile_word_count(rows, self._limits.adapter_slots) if shape.has_adapters else 0,
            *[rows] * self._tables,
        ]
