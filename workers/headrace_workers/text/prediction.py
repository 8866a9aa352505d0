"""How much of a request's prediction appeared in its answer, for OpenAI's usage."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_NGRAM = 3  # fewer tokens in a row match by chance
_TOKEN_BITS = 63 // _NGRAM


def accepted_and_rejected(prediction: Sequence[int], answer: Sequence[int]) -> tuple[int, int]:
    """A function of the tokens alone, so it is the same on any worker, whatever was drafted.

    Either text may repeat what the other holds once, so the smaller count is taken.
    """
    if not answer:
        return 0, len(prediction)
    predicted, answered = _ngrams(prediction), _ngrams(answer)
    accepted = min(_tokens_within(predicted, answered), _tokens_within(answered, predicted))
    return accepted, len(prediction) - accepted


def _ngrams(tokens: Sequence[int]) -> NDArray[np.int64]:
    """The n-gram that ends at each token, packed into an integer. Zeros pad the text's start."""
    places = 1 << _TOKEN_BITS * np.arange(_NGRAM)
    return np.convolve(np.array(tokens) + 1, places)[: len(tokens)]


def _tokens_within(ngrams: NDArray[np.int64], others: NDArray[np.int64]) -> int:
    """How many tokens are part of an n-gram that is among the others."""
    others = np.sort(others)  # several times faster than np.isin, on a long prediction
    is_among = others.take(others.searchsorted(ngrams), mode="clip") == ngrams
    covering = np.convolve(is_among, np.ones(_NGRAM))[_NGRAM - 1 :]
    return int(np.count_nonzero(covering))
