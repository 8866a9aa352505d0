"""The one description of a quantized matrix that every checkpoint format is turned into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch


class Kind(Enum):
    """How a code becomes a number, before its group's scale multiplies it."""

    INT4 = "int4"  # code - zero; 2- and 3-bit codes are widened to this
    INT8 = "int8"  # code - zero
    CODEBOOK = "codebook"  # one of 16 numbers
    FP8 = "fp8"  # the code is a float8_e4m3fn

    @property
    def bits(self) -> int:
        return 8 if self in (Kind.INT8, Kind.FP8) else 4


@dataclass(frozen=True)
class Quantized:
    """An [outputs, inputs] matrix with one byte for each code. `packing` makes it small."""

    kind: Kind
    codes: torch.Tensor  # uint8 [outputs, inputs]
    scales: torch.Tensor  # float32 [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups]; 0 unless the kind is an integer
    groups: torch.Tensor  # int64 [inputs]: the group of each input, in any order
    codebook: tuple[float, ...] = ()

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dense(self) -> torch.Tensor:
        """The matrix in float32."""
        if self.kind is Kind.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.kind is Kind.CODEBOOK:
            values = self.scales.new_tensor(self.codebook)[self.codes.int()]
        else:
            values = self.codes.float() - self.zeros[:, self.groups]
        return values * self.scales[:, self.groups]

    def __getitem__(self, outputs: torch.Tensor) -> "Quantized":
        return replace(
            self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=self.zeros[outputs]
        )

    def stacks_with(self, other: "Quantized") -> bool:
        return (
            (self.kind, self.codebook) == (other.kind, other.codebook)
            and self.scales.shape[1] == other.scales.shape[1]
            and torch.equal(self.groups, other.groups)
        )

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        """One matrix with the outputs of all, which must each `stacks_with` the first."""
        return replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=torch.cat([part.zeros for part in parts]),
        )
