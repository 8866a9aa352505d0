"""The residual stream."""

import torch

from headrace_kernels.elementwise.norm import Norm, add_norm


class Residual:
    """It is float32. An update waits for the next norm, whose kernel adds it in the same pass."""

    def __init__(self, embeddings: torch.Tensor) -> None:
        self._stream = embeddings.float()
        self._update: torch.Tensor | None = None

    def add(self, update: torch.Tensor) -> None:
        self._update = update if self._update is None else self._update + update

    def normed(self, norm: Norm) -> torch.Tensor:
        update, self._update = self._update, None
        return add_norm(self._stream, update, norm)

    def keep(self, rows: torch.Tensor) -> None:
        """Drop the other rows. No update may be waiting."""
        self._stream = self._stream.index_select(0, rows)
