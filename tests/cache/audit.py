"""A model that checks every cache entry that a real one would read."""

from types import SimpleNamespace

from msgspec.structs import replace

from harness.cheap_worker import VOCAB, fold, letter
from headrace_workers.cache.layout import CacheLayout
from headrace_workers.cache.specs import BLOCK_TOKENS, Paged, Recurrent
from headrace_workers.engine.core import BatchingEngine
from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import Results

FULL, WINDOW, STATE = Paged(1, 32), Paged(1, 32, window=20), Recurrent(3000)
LAYOUTS = {
    name: CacheLayout.of(specs, itemsize=2)
    for name, specs in {
        "plain": [FULL],
        "window": [WINDOW],
        "window of one": [Paged(1, 32, window=1), FULL],
        "window and plain": [WINDOW, WINDOW, FULL],
        "hybrid": [STATE, FULL],
        "hybrid with a window": [STATE, WINDOW, FULL],
        "recurrent": [STATE],
    }.items()
}


class AuditingRunner:
    """Each entry holds the salt and the checksum of the tokens so far.

    A request's seed stands in for its salt, which a plan does not carry.
    """

    def __init__(self, layout, blocks, row_s):
        self._layout, self._row_s, self.seconds = layout, row_s, 0
        self._blocks = [[None] * BLOCK_TOKENS for _ in range(blocks)]
        self._tokens, self._seeds = {}, {}

    def launch(self, plan):
        for sources, targets in plan.copies:
            assert not set(sources) & set(targets)
            for source, target in zip(sources, targets, strict=True):
                self._blocks[target] = self._blocks[source][:]
        for admission in plan.admissions:
            self._tokens[admission.slot] = list(admission.tokens)
            self._seeds[admission.slot] = admission.sampling.seed

        # As in a real layer, all rows are stored before any is read.
        chunks = [self._caught_up(chunk) for chunk in plan.chunks]
        checksums = {chunk.slot: self._store(chunk) for chunk in chunks}
        results = Results({}, seconds=1 + self._row_s * sum(chunk.rows for chunk in chunks))
        self.seconds += results.seconds
        for chunk in chunks:
            self._check(chunk, checksums[chunk.slot])
            if chunk.draws:
                drawn = list(map(letter, checksums[chunk.slot][-1 - chunk.drafts :]))
                wrong = (n for n, draft in enumerate(chunk.guess or ()) if draft != drawn[n])
                results.tokens[chunk.slot] = drawn[: 1 + next(wrong, chunk.drafts)]
                self._tokens[chunk.slot] += results.tokens[chunk.slot]
        return SimpleNamespace(draw=lambda masks: None, wait=lambda: results)

    def _caught_up(self, chunk):
        """With its true positions, and a guess that is just its drafts."""
        lag = 0 if chunk.tokens else len(self._tokens[chunk.slot]) - 1 - chunk.start
        assert 0 <= lag <= chunk.slack
        drafts = chunk.guess and chunk.guess[lag : lag + chunk.drafts]
        return replace(chunk, start=chunk.start + lag, end=chunk.end + lag, guess=drafts)

    def _store(self, chunk):
        tokens, checksums = self._tokens[chunk.slot][: chunk.end - chunk.drafts], [0]
        assert list(chunk.tokens) in (tokens[chunk.start :], [])
        for token in (*tokens, *(chunk.guess or ())):
            checksums.append(fold(checksums[-1], token))
        for group in range(len(self._layout.windows)):
            for position in range(chunk.start, chunk.end):
                block, entry = self._find(chunk, group, position, checksums)
                block[position % BLOCK_TOKENS] = entry
        return checksums

    def _check(self, chunk, checksums):
        for group, window in enumerate(self._layout.windows):
            for position in range(max(0, chunk.start - window + 1) if window else 0, chunk.end):
                block, entry = self._find(chunk, group, position, checksums)
                assert block[position % BLOCK_TOKENS] == entry
        states = chunk.tables[-1] if self._layout.state_blocks else ()
        assert len(states) == self._layout.state_blocks
        for index, block in enumerate(states):
            # A state can go on from after any row of its last decode.
            owner, held = (index, self._seeds[chunk.slot]), self._blocks[block][0]
            assert not chunk.start or (held[0] == owner and checksums[chunk.start] in held[1])
            self._blocks[block] = [(owner, checksums[-1 - chunk.drafts :])] * BLOCK_TOKENS

    def _find(self, chunk, group, position, checksums):
        block = chunk.tables[group][position // BLOCK_TOKENS]
        assert block >= 0
        return self._blocks[block], (group, self._seeds[chunk.slot], checksums[position + 1])


def audited_engine(
    kind="plain", blocks=64, slots=8, step_tokens=64, context=1024, drafts=0, row_s=0
):
    layout = LAYOUTS[kind]
    limits = Limits(context, slots, step_tokens, VOCAB, layout.state_blocks > 0, max_drafts=drafts)
    return BatchingEngine(AuditingRunner(layout, blocks, row_s), limits, layout, blocks)
