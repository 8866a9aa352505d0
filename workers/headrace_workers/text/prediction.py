"""How much of a request's prediction appeared in its answer, for OpenAI's usage."""

from array import array
from collections.abc import Sequence

from headrace_workers.engine.lookup import MATCH_LENGTHS, Lookup


class PredictionTally:
    """A function of the tokens alone, so it is the same on any worker, whatever was drafted."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._answer = array("i")
        self._lookup = Lookup(self._answer, [array("i", prediction)])
        self._appeared = bytearray(len(prediction))

    def add(self, token: int) -> None:
        lookup = self._lookup
        self._answer.append(token)
        lookup.follow()
        if lookup.is_lost:
            lookup.search()
        matched = min(lookup.streak, MATCH_LENGTHS[-1])
        self._appeared[lookup.place - matched : lookup.place] = b"\1" * matched

    @property
    def accepted_and_rejected(self) -> tuple[int, int]:
        return self._appeared.count(1), self._appeared.count(0)
