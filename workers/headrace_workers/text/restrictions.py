"""Request options that rule tokens out: min_tokens, allowed and bad tokens, a thinking budget."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headrace_queue.jobs import Settings
from headrace_workers.engine.interface import MAX_DRAFTS
from headrace_workers.text.prompts import ReadPrompt
from headrace_workers.text.vocabulary import Vocabulary

Mask = NDArray[np.uint32]
"""Bit i is set if token i may come next."""


class Restriction(Protocol):
    """Drafts are tried on a shallow copy, so `advance` must change nothing in place."""

    @property
    def binds(self) -> bool:
        """Whether it may rule anything out among the tokens of the next two steps."""

    def mask(self) -> Mask | None: ...

    def advance(self, token: int) -> None: ...


def mask_of(tokens: Iterable[int], size: int) -> Mask:
    """For a vocabulary of `size` tokens."""
    bits = np.zeros(-(-size // 32) * 32, bool)
    bits[[token for token in tokens if token < size]] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


class AllowedTokens:
    binds = True

    def __init__(self, tokens: Iterable[int], size: int) -> None:
        self._mask = mask_of(tokens, size)

    def mask(self) -> Mask:
        return self._mask

    def advance(self, token: int) -> None:
        pass


class MinTokens:
    def __init__(self, count: int, end_tokens: Iterable[int], size: int) -> None:
        self._left, self._mask = count, ~mask_of(end_tokens, size)

    @property
    def binds(self) -> bool:
        return self._left > 0

    def mask(self) -> Mask | None:
        return self._mask if self.binds else None

    def advance(self, token: int) -> None:
        self._left -= 1


class BadWords:
    """A word's last token is ruled out once all the others have come."""

    binds = True

    def __init__(self, words: Sequence[Sequence[int]], size: int) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)  # by each start of a word
        for word in words:
            for length in range(len(word)):
                self._endings.setdefault(tuple(word[:length]), set())
            self._endings[tuple(word[:-1])].update(word[-1:])
        self._begun: list[tuple[int, ...]] = []
        self._size, self._usual = size, ~mask_of(self._endings[()], size)

    def mask(self) -> Mask:
        banned = [token for start in self._begun for token in self._endings[start]]
        return self._usual & ~mask_of(banned, self._size) if banned else self._usual

    def advance(self, token: int) -> None:
        longer = ((*start, token) for start in [(), *self._begun])
        self._begun = [start for start in longer if start in self._endings]


class ThinkingBudget:
    """Once so many tokens are out, reasoning that is still open is closed for the model."""

    def __init__(self, tokens: int, read: ReadPrompt, vocabulary: Vocabulary, size: int) -> None:
        assert read.format
        assert read.format.reasoning
        opening, closing = read.format.reasoning
        self._left, self._size, self._piece = tokens, size, vocabulary.piece
        self._opening, self._closing = opening.encode(), closing.encode()
        self._open, self._over = read.expected.thinking == "begun", False
        self._text = b""  # all of it until the opening, and then only its end

        ending = vocabulary.encode_marker(read.format.end_of_reasoning())
        self._script = [mask_of([token], size) for token in ending]
        reopening = vocabulary.encode_marker(opening)
        if ending[-1:] == reopening[:1]:  # the next channel must be another
            self._script.append(~mask_of(reopening[1:2], size))
        self._closing_it = False

    @property
    def binds(self) -> bool:
        return not self._over and self._left < 2 * (1 + MAX_DRAFTS)

    def mask(self) -> Mask | None:
        return self._script[0] if self._open and self._left <= 0 and not self._over else None

    def advance(self, token: int) -> None:
        if self._over:
            return
        mask = self.mask()
        self._left -= 1
        if mask is not None and token < self._size and mask[token // 32] >> token % 32 & 1:
            self._script = self._script[1:]
            self._closing_it, self._over = True, not self._script
        if self._closing_it:
            return
        text = self._text + self._piece(token)
        if self._open:
            self._over = self._closing in text
            self._text = text[-len(self._closing) :]
        else:
            self._text = text.lstrip()
            self._open = self._text.startswith(self._opening)
            self._over = not (self._open or self._opening.startswith(self._text))


def restrictions_of(
    settings: Settings,
    read: ReadPrompt,
    end_tokens: frozenset[int],
    vocabulary: Vocabulary,
    size: int,
) -> Iterator[Restriction]:
    """In order of precedence."""
    if settings.thinking_budget is not None and read.expected.thinking != "no":
        yield ThinkingBudget(settings.thinking_budget, read, vocabulary, size)
    if settings.allowed_token_ids:
        yield AllowedTokens(settings.allowed_token_ids, size)
    if settings.bad_words:
        spellings = [lead + word.lstrip() for word in settings.bad_words for lead in ("", " ")]
        yield BadWords([vocabulary.encode(spelling, False) for spelling in spellings], size)
    if settings.min_tokens and end_tokens:
        yield MinTokens(settings.min_tokens, end_tokens, size)
