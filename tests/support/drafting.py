"""Speculation that ignores the clock, with drafters whose quality a test chooses."""

import random
from array import array
from contextlib import contextmanager

import pytest

from headrace_workers.engine import sequence
from headrace_workers.engine.speculation import Speculator

ACCURACIES = {"right": 1.0, "wrong": 0.0, "mixed": 0.7}


@contextmanager
def drafting(continuation=None, accuracy=1.0, seed=0, depth=None):
    """Each step drafts to `depth`, or to a random one.

    `continuation(tokens, count)` knows what truly follows, and takes the place of lookup.
    """
    chance = random.Random(seed)

    class Oracle:
        text, is_lost = True, False

        def __init__(self, tokens, texts):
            self._tokens = tokens

        def follow(self):
            self.chance = chance.choice([0.5, 0.99, 0.99])  # so a draft head gets its turns

        def guess(self, count):
            truth = [*continuation(list(self._tokens), count), *[7] * count][:count]
            return array("i", [token ^ (chance.random() >= accuracy) for token in truth])

    def any_depth(self, offers, chunks, budget):
        deepest = depth or chance.choice([0, 1, 2, 3, 7, 15])
        while len(chunks) + sum(min(deepest, len(offer.chances)) for offer in offers) > budget:
            deepest -= 1
        return deepest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Speculator, "_best_depth", any_depth)
        if continuation:
            patch.setattr(sequence, "Lookup", Oracle)
        yield
