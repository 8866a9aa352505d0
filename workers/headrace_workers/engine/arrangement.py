"""The order of a step's rows, and the hints that decode attention takes from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace_kernels.attention import hints
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.engine.plan import Chunk

_LONG_CONTEXT = 2048  # below it, a decode's rows find each other's keys in the L2 cache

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
    has_adapters: bool = False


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
        rows = [(chunk, row) for chunk in decodes for row in range(1 + chunk.drafts)]
        prefixes = _shared_prefixes(decodes, rows, layout)
        own_tokens = [chunk.end for chunk, _ in rows]
        for prefix in prefixes:
            for row in prefix.members:
                own_tokens[row] -= prefix.tokens

        usual = hints.usual_length(own_tokens)
        long = [row for row, tokens in enumerate(own_tokens) if tokens > usual]
        if long:
            order = long + [row for row, tokens in enumerate(own_tokens) if tokens <= usual]
            rows, moved = [rows[row] for row in order], {old: n for n, old in enumerate(order)}
            decodes = [chunk for chunk, row in rows if not row]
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
        adapted = any(chunk.adapter_slot is not None for chunk in self.chunks)
        return StepShape(rows, len(self.rows), has_prefill, has_prefix, self.has_drafts, adapted)


def _shared_prefixes(
    decodes: Sequence[Chunk], rows: Sequence[Row], layout: CacheLayout
) -> list[hints.SharedPrefix]:
    """The rows of one decode share all its context, which is worth reading once if it is long."""
    groups = [group for group, window in enumerate(layout.windows) if window is None]
    if not groups:
        return []
    start_apart = len({chunk.tables[groups[0]][0] for chunk in decodes}) == len(decodes)
    if start_apart and not any(chunk.drafts and chunk.start >= _LONG_CONTEXT for chunk in decodes):
        return []
    tables = [[chunk.tables[group] for chunk, _ in rows] for group in groups]
    return hints.shared_prefixes(tables, [chunk.start for chunk, _ in rows])
