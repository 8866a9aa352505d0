"""A gated delta net's state, and where it lies in the pool. `state.cuh` is the other half.

One sequence's state in one layer is a run of float32 words:

    for each head   the matrix [key dimension, value dimension]
                    the ring: RING entries of (key, update, log2 of the decay since the last fold)
                    how many tokens the matrix holds, as an int32, padded to four words
    history         the convolution's last inputs, [position % history, channels]

Writing the matrix back at every token would double decoding's memory traffic. So a decode only adds
its rows to the ring, and first folds the ring into the matrix if they would not fit. A prefill
folds everything.

Only earlier steps' tokens are ever folded. So the next step may start after any of a decode's rows,
and that is all it takes to reject a draft.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from headrace_kernels.runtime import ceil_div

RING = 8  # also the most rows that one sequence can decode in a step
HEAD_DIMS = (32, 64, 128)
MAX_CONV_WIDTH = 8


@dataclass(frozen=True)
class DeltaHeads:
    keys: int  # heads of queries, and of keys
    values: int
    dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return (2 * self.keys + self.values) * self.dim

    @property
    def head_words(self) -> int:
        return self.dim * self.dim + RING * (2 * self.dim + 4) + 4

    @property
    def history(self) -> int:
        return self.conv_width - 1 + RING

    @property
    def state_words(self) -> int:
        return self.values * self.head_words + self.history * self.channels


@dataclass(frozen=True)
class State:
    """Views of one state's words."""

    matrices: torch.Tensor  # [heads, dim, dim]
    rings: torch.Tensor  # [heads, RING, entry]
    folded_tokens: torch.Tensor  # int32 [heads], all equal
    history: torch.Tensor  # [history, channels]

    def pending(self, position: int) -> int:
        """How many entries of the ring are in use, when `position` is the next token."""
        return position - int(self.folded_tokens[0]) if position else 0

    def folded(self, position: int) -> torch.Tensor:
        """The true matrices before the token at `position`."""
        if position == 0:
            return torch.zeros_like(self.matrices)
        dim, pending = self.matrices.shape[1], self.pending(position)
        if not pending:
            return self.matrices.clone()
        keys, updates, decays, _ = self.rings[:, :pending].split([dim, dim, 1, 3], dim=-1)
        total = decays[:, -1:]
        return torch.baddbmm(
            total.exp2() * self.matrices, keys.mT, (total - decays).exp2() * updates
        )


@dataclass(frozen=True)
class StateCache:
    """Every sequence's state in one layer.

    A sequence's states in all layers make one run of words, which fills the blocks of its table
    plane by plane. This layer's part starts at `first_word`.
    """

    pool: torch.Tensor  # float32 [planes, blocks, words in a slice]
    first_word: int

    @contextmanager
    def opened(self, table: torch.Tensor, heads: DeltaHeads) -> Iterator[State]:
        """A copy of one sequence's state, which is written back at the end."""
        planes, _, slice_words = self.pool.shape
        first, skipped = divmod(self.first_word, slice_words)
        count = ceil_div(skipped + heads.state_words, slice_words)
        slices = torch.arange(first, first + count, device=table.device)
        where = slices % planes, table[slices // planes]

        copy = self.pool[where]
        words = copy.view(-1)[skipped : skipped + heads.state_words]
        of_heads = words[: heads.values * heads.head_words].view(heads.values, -1)
        yield State(
            of_heads[:, : heads.dim**2].unflatten(1, (heads.dim, heads.dim)),
            of_heads[:, heads.dim**2 : -4].unflatten(1, (RING, -1)),
            of_heads[:, -4].view(torch.int32),
            words[of_heads.numel() :].view(heads.history, -1),
        )
        self.pool[where] = copy
