"""All that limits a request's next token, as one mask for the sampler."""

import os
import re
from array import array
from collections.abc import Sequence
from copy import copy
from itertools import accumulate, takewhile
from typing import Self

import numpy as np
from llguidance import LLExecutor, LLMatcher

from headrace_workers.text.grammar import Grammar
from headrace_workers.text.restrictions import Mask, Restriction

MASK_THREADS = min(8, os.cpu_count() or 1)
_NO_ROLLBACK = re.compile(r"\b(stop|max_tokens)\s*=")  # llguidance cannot step back over these


class TokenConstraint:
    """The engine's `Constraint`. A restriction gives way where it would leave no token."""

    _threads = LLExecutor(MASK_THREADS)

    def __init__(
        self,
        vocab_size: int,
        grammar: Grammar | None,
        matcher: LLMatcher | None,
        restrictions: Sequence[Restriction],
        delivered: list[int],
    ) -> None:
        """`matcher` is at the grammar's start, and is copied."""
        self.grammar, self.failed = grammar, False
        self.takes_drafts = not (grammar and _NO_ROLLBACK.search(grammar.lark))
        self._vocab_size, self._restrictions = vocab_size, restrictions
        self._matcher = matcher.deep_copy() if matcher else None
        if self._matcher:
            self._matcher.consume_tokens(delivered)
            self._matcher.compute_bitmask()  # the first is too slow for the engine's thread
        for restriction in restrictions:
            for token in delivered:
                restriction.advance(token)

    @property
    def binds(self) -> bool:
        return self._matcher is not None or any(r.binds for r in self._restrictions)

    @classmethod
    def masks(cls, constraints: Sequence[Self], drafts: Sequence[list[int]]) -> "array[int]":
        vocab_size = constraints[0]._vocab_size
        words = -(-vocab_size // 32)
        *first_rows, count = accumulate((1 + len(own) for own in drafts), initial=0)
        masks = array("i", [-1]) * (words * count)
        each = list(zip(constraints, first_rows, drafts, strict=True))
        target = masks.buffer_info()[0], 4 * words, count
        # A model may have more logits than tokens, and such a draft would break a matcher for good.
        matchers = [
            (c._matcher, row, list(takewhile(vocab_size.__gt__, own)))
            for c, row, own in each
            if c._matcher
        ]
        plain = [(matcher, row) for matcher, row, own in matchers if not own]
        if plain:
            cls._threads.unsafe_compute_mask_ptr(plain, *target)
        drafted = [(matcher, row, own) for matcher, row, own in matchers if own]
        if drafted:
            cls._threads.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
        rows = np.frombuffer(masks, np.uint32).reshape(count, words)
        for constraint, row, own in each:
            if constraint._restrictions:
                constraint._restrict(rows[row:], own)
        return masks

    def advance(self, token: int) -> str | None:
        for restriction in self._restrictions:
            restriction.advance(token)
        if self._matcher is None or self._matcher.consume_token(token):
            return None
        self.failed = True
        return f"The answer could not be held to its schema: {self._matcher.get_error()[:300]}"

    def _restrict(self, rows: Mask, drafts: list[int]) -> None:
        restrictions = [copy(r) for r in self._restrictions] if drafts else self._restrictions
        for allowed, draft in zip(rows, [*drafts, None], strict=False):
            for restriction in restrictions:
                mask = restriction.mask()
                if mask is not None and (allowed & mask).any():
                    allowed &= mask
                if draft is not None:
                    restriction.advance(draft)
