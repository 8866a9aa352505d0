"""The order of a step's rows, and the hints that decode attention takes from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace_kernels.attention import hints
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.engine.plan import Chunk

Row = tuple[Chunk, int]
"""A decode, and how many of its rows come before this one."""


@dataclass(frozen=True, slots=True)
class StepShape:
    """All that a forward pass's launches depend on."""

    rows: int
    max_decodes: int
    has_prefill: bool
    has_shared_prefix: bool = False
    has_drafts: bool = False  # only if the model has recurrent layers, which need to know


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A step's chunks in the order of their rows: long decodes, other decodes, prefills."""

    decodes: Sequence[Chunk] = ()
    rows: Sequence[Row] = ()  # of the decodes
    prefills: Sequence[Chunk] = ()
    long_decodes: int = 0
    prefixes: Sequence[hints.SharedPrefix] = ()
    has_drafts: bool = False

    @classmethod
    def of(cls, chunks: Sequence[Chunk], layout: CacheLayout) -> "Arrangement":
        """Attention takes each of a decode's rows as a decode of its own."""
        prefills = [chunk for chunk in chunks if not chunk.is_decode]
        decodes = [chunk for chunk in chunks if chunk.is_decode] if prefills else chunks
        rows = [(chunk, drafts) for chunk in decodes for drafts in range(1 + chunk.drafts)]
        groups = [
            [chunk.tables[group] for chunk, _ in rows]
            for group, window in enumerate(layout.windows)
            if window is None
        ]
        prefixes = hints.shared_prefixes(groups, [chunk.start for chunk, _ in rows])
        own_tokens = [chunk.end for chunk, _ in rows]
        for prefix in prefixes:
            for row in prefix.members:
                own_tokens[row] -= prefix.tokens

        usual = hints.usual_length(own_tokens)
        long = [row for row, tokens in enumerate(own_tokens) if tokens > usual]
        if long:
            order = long + [row for row, tokens in enumerate(own_tokens) if tokens <= usual]
            rows, moved = [rows[row] for row in order], {old: n for n, old in enumerate(order)}
            decodes = [chunk for chunk, drafts in rows if not drafts]
            prefixes = [p._replace(members=[moved[row] for row in p.members]) for p in prefixes]
        has_drafts = layout.state_blocks > 0 and len(rows) > len(decodes)
        return cls(decodes, rows, prefills, len(long), prefixes, has_drafts)

    @property
    def chunks(self) -> list[Chunk]:
        return [*self.decodes, *self.prefills]

    @property
    def shape(self) -> StepShape:
        rows = len(self.rows) + sum(chunk.rows for chunk in self.prefills)
        has_prefill, has_prefix = bool(self.prefills), bool(self.prefixes)
        return StepShape(rows, len(self.rows), has_prefill, has_prefix, self.has_drafts)
