"""The one description of a quantized matrix that every checkpoint format is turned into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch


class Kind(Enum):
    """How a code becomes a number, before its group's scale multiplies it."""

    INT4 = "int4"  # code - zero; 2- and 3-bit codes are widened to this
    INT8 = "int8"  # code - zero
    CODEBOOK = "codebook"  # one of 16 numbers
    FP8 = "fp8"  # the code is a float8_e4m3fn
    FP4 = "fp4"  # the code is an e2m1; groups are of 16 or 32, and scales fit an unsigned e5m3
    # The rest are for groups of 16 or 32, which are too small to spend a float32 on.
    AFFINE2 = "affine2"  # the code itself; its group's offset is added after scaling
    AFFINE4 = "affine4"
    AFFINE5 = "affine5"
    CENTRED3 = "centred3"  # code - 4
    CENTRED6 = "centred6"  # code - 32

    @property
    def bits(self) -> int:
        return 4 if self is Kind.CODEBOOK else int(self.value[-1])

    @property
    def has_offsets(self) -> bool:
        return self in (Kind.AFFINE2, Kind.AFFINE4, Kind.AFFINE5)

    @property
    def is_centred(self) -> bool:
        return self in (Kind.CENTRED3, Kind.CENTRED6)

    @property
    def in_bit_planes(self) -> bool:
        return self.has_offsets or self.is_centred


_FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclass(frozen=True)
class Quantized:
    """An [outputs, inputs] matrix with one byte for each code. `packing` makes it small."""

    kind: Kind
    codes: torch.Tensor  # uint8 [outputs, inputs]
    scales: torch.Tensor  # float32 [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups]; 0 unless the kind is INT4 or INT8
    groups: torch.Tensor  # int64 [inputs]: the group of each input, in any order
    codebook: tuple[float, ...] = ()
    output_scales: torch.Tensor | None = None  # float32 [outputs, 1]; FP4's second level of scales
    offsets: torch.Tensor | None = None  # float32 [outputs, groups], if the kind has them

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_symmetric_int8(self) -> bool:
        """With one scale for each output, as integer tensor cores need."""
        is_int8 = self.kind is Kind.INT8 and self.scales.shape[1] == 1
        return is_int8 and bool((self.zeros == 128).all())

    def dense(self) -> torch.Tensor:
        """The matrix in float32."""
        if self.kind is Kind.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.kind in (Kind.CODEBOOK, Kind.FP4):
            values = self.scales.new_tensor(self.codebook or _FP4_VALUES)[self.codes.int()]
        elif self.kind.is_centred:
            values = self.codes.float() - 2 ** (self.kind.bits - 1)
        else:
            values = self.codes.float() - self.zeros[:, self.groups]
        values *= self.scales[:, self.groups]
        if self.offsets is not None:
            values += self.offsets[:, self.groups]
        return values if self.output_scales is None else values.mul_(self.output_scales)

    def __getitem__(self, outputs: torch.Tensor) -> "Quantized":
        return replace(self, **{name: own[outputs] for name, own in self._by_output().items()})

    def columns(self, inputs: torch.Tensor) -> "Quantized":
        """Only these inputs, with the scales of the groups that they are in."""
        kept, groups = self.groups[inputs].unique(return_inverse=True)
        return replace(
            self,
            codes=self.codes[:, inputs],
            scales=self.scales[:, kept],
            zeros=self.zeros[:, kept],
            groups=groups,
            offsets=None if self.offsets is None else self.offsets[:, kept],
        )

    def times(self, factors: torch.Tensor) -> "Quantized":
        """With each output multiplied by its factor, of [outputs, 1]."""
        offsets = None if self.offsets is None else self.offsets * factors
        return replace(self, scales=self.scales * factors, offsets=offsets)

    def stacks_with(self, other: "Quantized") -> bool:
        return (
            (self.kind, self.codebook) == (other.kind, other.codebook)
            and self.scales.shape[1] == other.scales.shape[1]
            and torch.equal(self.groups, other.groups)
        )

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        """One matrix with the outputs of all, which must each `stacks_with` the first."""
        fields = [part._by_output() for part in parts]
        joined: dict[str, Any] = {name: torch.cat([f[name] for f in fields]) for name in fields[0]}
        return replace(parts[0], **joined)

    def _by_output(self) -> dict[str, Any]:
        """The fields that have a row for each output."""
        names = "codes", "scales", "zeros", "output_scales", "offsets"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


Matrix = Quantized | torch.Tensor


def as_dense(matrix: Matrix) -> torch.Tensor:
    return matrix.dense() if isinstance(matrix, Quantized) else matrix
