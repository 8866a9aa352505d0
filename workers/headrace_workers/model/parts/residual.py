"""The residual stream, and what else belongs to a step's rows as they pass through the layers."""

from dataclasses import dataclass

import torch

from headrace_kernels.elementwise.norm import Norm, Update, add_norm, add_norm_quantized
from headrace_kernels.elementwise.quantize_rows import QuantizedRows, Rounding
from headrace_kernels.lora.tiles import AdapterTiles


class Residual:
    """It is float32. An update waits for the next norm, whose kernel adds it in the same pass."""

    def __init__(self, stream: torch.Tensor) -> None:
        self._stream = stream.float()
        self._update: Update | None = None

    def __len__(self) -> int:
        return len(self._stream)

    def add(self, values: torch.Tensor, norm: Norm | None = None, scale: float = 1.0) -> None:
        """`values` may be [rows, parts, width], and the parts are then summed before the norm."""
        if self._update:
            self.settled()
        self._update = Update(values, norm, scale)

    def rescale(self, factor: float) -> None:
        """Multiplies the whole stream. An update must be waiting."""
        assert self._update
        self._update = self._update._replace(residual_scale=factor)

    def normed(self, norm: Norm | None) -> torch.Tensor:
        update, self._update = self._update, None
        return add_norm(self._stream, update, norm)

    def normed_quantized(self, norm: Norm, rounding: Rounding) -> QuantizedRows:
        update, self._update = self._update, None
        return add_norm_quantized(self._stream, update, norm, rounding)

    def settled(self) -> torch.Tensor:
        """The stream itself, in the dtype of the update that is waiting."""
        return self.normed(None)

    def keep(self, rows: torch.Tensor) -> None:
        """Drop the other rows. No update may be waiting."""
        self._stream = self._stream.index_select(0, rows)


class Normed:
    """A part's input: the residual's norm, as a `Pending`. Use it before the residual changes."""

    def __init__(self, residual: Residual, norm: Norm) -> None:
        self._residual, self._norm = residual, norm
        self._halves: torch.Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self._norm.weight.dtype

    def __len__(self) -> int:
        return len(self._residual)

    def halves(self) -> torch.Tensor:
        if self._halves is None:
            self._halves = self._residual.normed(self._norm)
        return self._halves

    def quantized(self, rounding: Rounding) -> QuantizedRows:
        return self._residual.normed_quantized(self._norm, rounding)


@dataclass
class Rows:
    residual: Residual
    positions: torch.Tensor  # negative for padding
    adapters: AdapterTiles | None
    layer_embeddings: torch.Tensor | None = None  # [rows, layers, size]

    def keep(self, rows: torch.Tensor) -> None:
        assert self.adapters is None, "their tiles name the rows of the whole step"
        self.residual.keep(rows)
        self.positions = self.positions.index_select(0, rows)
        if self.layer_embeddings is not None:
            self.layer_embeddings = self.layer_embeddings.index_select(0, rows)
