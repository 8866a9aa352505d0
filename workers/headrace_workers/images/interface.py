"""An image as the engine knows it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class NoImages:
    reason: str = "its checkpoint is of text alone"  # for clients, after the word "because"

    def __str__(self) -> str:
        return f"none, because {self.reason}"


@dataclass(frozen=True, slots=True)
class Pixels:
    """An image that is ready for its tower, which makes an embedding for each cell of a grid."""

    digest: bytes
    rows: int
    columns: int
    # By the tower's names for them. "pixel_values" is still in bytes, a quarter of its final size.
    inputs: Mapping[str, "np.ndarray"] = field(repr=False, compare=False)
    decoded_pixels: int = 0  # of its file, before any shrinking

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.inputs.values())


@dataclass(frozen=True, slots=True)
class PlacedImage:
    pixels: Pixels
    positions: Sequence[int]  # in its prompt, of each cell; Mistral has a token between two rows

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def end(self) -> int:
        return self.positions[-1] + 1

    @property
    def axes_offset(self) -> int:
        """With three axes, text resumes after the grid's longer side. This is how far it moves."""
        return max(self.pixels.rows, self.pixels.columns) - self.pixels.tokens

    def cells_within(self, start: int, end: int) -> slice:
        """The cells that lie at these positions of the prompt."""
        return slice(bisect_left(self.positions, start), bisect_left(self.positions, end))
