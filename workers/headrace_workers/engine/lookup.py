"""Guessing a sequence's next tokens from an earlier text that it seems to be repeating."""

from array import array
from collections.abc import Sequence

_MATCH_LENGTHS = (3, 6, 12, 24)  # the endings that are searched for
_MEMORY = 0.97  # what a hit or a miss still counts for, one token later
_DOUBT = 3.0  # so a match of three tokens has an even chance of going on
_PREDICTION_HITS = 12.0  # a prediction is trusted like a match of this length
_MISSES_TO_GIVE_UP = 2  # after one, the text may only have had a token replaced


class Lookup:
    """Keeps a place in one of `texts` abreast of `tokens`, which its owner appends to.

    It learns how often it is right whether or not its guesses are drafted.
    """

    def __init__(self, tokens: "array[int]", texts: "Sequence[array[int]]") -> None:
        """If the first text is not `tokens`, it is a prediction of those to come."""
        self._tokens, self._texts, self._read = tokens, texts, len(tokens)
        self.text = None if texts[0] is tokens else texts[0]
        self.place = 0  # of the guess at the next token
        self.streak = 0  # how many tokens before that place are known to match
        self.is_lost = self.text is None
        self._hits, self._misses, self._misses_in_a_row = _PREDICTION_HITS, 0.0, 0

    def follow(self) -> None:
        """Compare the new tokens with the guesses."""
        text, new = self.text, self._tokens[self._read :]
        self._read += len(new)
        if not text:
            return
        for token in new:
            is_hit = text[self.place] == token
            self._hits = _MEMORY * self._hits + is_hit
            self._misses = _MEMORY * self._misses + (not is_hit)
            self._misses_in_a_row = 0 if is_hit else self._misses_in_a_row + 1
            self.streak = self.streak + 1 if is_hit else 0
            self.is_lost = not is_hit or (self.is_lost and self.streak < _MATCH_LENGTHS[0])
            self.place += 1
            if self._misses_in_a_row == _MISSES_TO_GIVE_UP or self.place == len(text):
                self.text, self.is_lost = None, True
                return

    def search(self) -> None:
        """Move to the latest place that follows the longest ending of the tokens, if one does."""
        self.follow()
        longest, size = 0, self._tokens.itemsize
        for text in self._texts:
            haystack, end = text.tobytes(), (len(text) - 1) * size  # something must follow a match
            for length in _MATCH_LENGTHS:
                needle = self._tokens[-length:].tobytes()
                found = haystack.rfind(needle, 0, end)
                if found < 0 or found % size or len(needle) < length * size:
                    break
                end = found + len(needle)
                if length > longest:
                    longest, self.text, self.place = length, text, end // size
        if longest:
            self.streak, self.is_lost = longest, False
            self._hits, self._misses, self._misses_in_a_row = longest, 0.0, 0

    @property
    def chance(self) -> float:
        """That a guess is right, if those before it are."""
        chance = self._hits / (self._hits + self._misses + _DOUBT)
        return chance / 2 if self._misses_in_a_row else chance

    def guess(self, count: int) -> "array[int]":
        """A text that ends too soon is taken to repeat, as a loop in the tokens would."""
        assert self.text
        found = self.text[self.place : self.place + count]
        return (found * -(-count // len(found)))[:count]
