"""GGUF's quantized types. A row of a matrix is a run of blocks, each with codes and their scales.

A block of 32 weights is one group. In a block of 256, each group has a small integer, which is
multiplied by the block's float16 to make its scale. Those products are taken here, once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.formats.layer import Reading, StoredLayer
from headrace_workers.checkpoint.store import Blocks

Bytes = torch.Tensor  # uint8 [outputs, blocks, bytes of one field]

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_VALUES_AT_ONCE = 1 << 26  # bounds the memory that decoding needs beside its result


class _Decoded(NamedTuple):
    """Each is [outputs, blocks, weights or groups of a block]."""

    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor | None = None


def _fields(packed: Bytes, bits: int, run: int) -> torch.Tensor:
    """For each `run` of bytes: the lowest field of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    fields: torch.Tensor = packed.unflatten(2, (-1, 1, run)) >> shifts[:, None] & 2**bits - 1
    return fields.flatten(2)


def _half(pair: Bytes) -> torch.Tensor:
    return pair.contiguous().view(torch.float16).float()


def _q4_0(scale: Bytes, codes: Bytes) -> _Decoded:
    return _Decoded(_fields(codes, 4, 16), _half(scale))


def _q4_1(scale: Bytes, offset: Bytes, codes: Bytes) -> _Decoded:
    return _Decoded(_fields(codes, 4, 16), _half(scale), _half(offset))


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> _Decoded:
    return _Decoded(
        _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale), -16 * _half(scale)
    )


def _q5_1(scale: Bytes, offset: Bytes, high: Bytes, low: Bytes) -> _Decoded:
    return _q5_0(scale, high, low)._replace(offsets=_half(offset))


def _q8_0(scale: Bytes, signed: Bytes) -> _Decoded:
    return _Decoded(signed ^ 0x80, _half(scale))


def _q2_k(factors: Bytes, codes: Bytes, scale: Bytes, minimum: Bytes) -> _Decoded:
    scales, offsets = _half(scale) * (factors & 15), -_half(minimum) * (factors >> 4)
    return _Decoded(_fields(codes, 2, 32), scales, offsets)


def _q3_k(high: Bytes, low: Bytes, factors: Bytes, scale: Bytes) -> _Decoded:
    factors = _fields(factors[..., :8], 4, 8) | _fields(factors[..., 8:], 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return _Decoded(codes, _half(scale) * (factors - 32.0))


def _q4_k(scale: Bytes, minimum: Bytes, factors: Bytes, codes: Bytes) -> _Decoded:
    """The factors have six bits. Those of the last four groups are in two pieces."""
    of_scales, of_minimums, pieces = factors.split(4, 2)
    of_scales = torch.cat([of_scales & 63, pieces & 15 | of_scales >> 6 << 4], 2)
    of_minimums = torch.cat([of_minimums & 63, pieces >> 4 | of_minimums >> 6 << 4], 2)
    return _Decoded(_fields(codes, 4, 32), _half(scale) * of_scales, -_half(minimum) * of_minimums)


def _q5_k(scale: Bytes, minimum: Bytes, factors: Bytes, high: Bytes, low: Bytes) -> _Decoded:
    decoded = _q4_k(scale, minimum, factors, low)
    return decoded._replace(codes=decoded.codes | _fields(high, 1, 32) << 4)


def _q6_k(low: Bytes, high: Bytes, factors: Bytes, scale: Bytes) -> _Decoded:
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _Decoded(codes, _half(scale) * factors.view(torch.int8))


def _iq4_xs(scale: Bytes, high: Bytes, low: Bytes, codes: Bytes) -> _Decoded:
    factors = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return _Decoded(_fields(codes, 4, 16), _half(scale) * (factors - 32.0))


def _mxfp4(exponent: Bytes, codes: Bytes) -> _Decoded:
    return _Decoded(_fields(codes, 4, 16), torch.exp2(exponent - 127.0))


@dataclass(frozen=True)
class BlockType:
    kind: Kind
    weights: int  # in one block
    group: int
    decode: Callable[..., _Decoded]
    sizes: tuple[int, ...]  # in bytes, of the fields that `decode` takes
    zero: int = 0

    def quantized(self, rows: torch.Tensor, groups: torch.Tensor) -> Quantized:
        decoded = self.decode(*rows.unflatten(1, (-1, sum(self.sizes))).split(self.sizes, 2))
        scales = decoded.scales.flatten(1)
        return Quantized(
            self.kind,
            decoded.codes.flatten(1),
            scales,
            torch.full_like(scales, self.zero, dtype=torch.uint8),
            groups,
            codebook=_IQ4_VALUES if self.kind is Kind.CODEBOOK else (),
            output_scales=scales.new_ones(len(rows), 1) if self.kind is Kind.FP4 else None,
            offsets=None if decoded.offsets is None else decoded.offsets.flatten(1),
        )


BLOCK_TYPES = {
    "Q8_0": BlockType(Kind.INT8, 32, 32, _q8_0, (2, 32), zero=128),
    "Q4_0": BlockType(Kind.INT4, 32, 32, _q4_0, (2, 16), zero=8),
    "Q4_1": BlockType(Kind.AFFINE4, 32, 32, _q4_1, (2, 2, 16)),
    "Q5_0": BlockType(Kind.AFFINE5, 32, 32, _q5_0, (2, 4, 16)),
    "Q5_1": BlockType(Kind.AFFINE5, 32, 32, _q5_1, (2, 2, 4, 16)),
    "Q2_K": BlockType(Kind.AFFINE2, 256, 16, _q2_k, (16, 64, 2, 2)),
    "Q3_K": BlockType(Kind.CENTRED3, 256, 16, _q3_k, (32, 64, 12, 2)),
    "Q4_K": BlockType(Kind.AFFINE4, 256, 32, _q4_k, (2, 2, 12, 128)),
    "Q5_K": BlockType(Kind.AFFINE5, 256, 32, _q5_k, (2, 2, 12, 32, 128)),
    "Q6_K": BlockType(Kind.CENTRED6, 256, 16, _q6_k, (128, 64, 16, 2)),
    "IQ4_NL": BlockType(Kind.CODEBOOK, 32, 32, _q4_0, (2, 16)),
    "IQ4_XS": BlockType(Kind.CODEBOOK, 256, 32, _iq4_xs, (2, 2, 4, 128)),
    "MXFP4": BlockType(Kind.FP4, 32, 32, _mxfp4, (1, 16)),
}


def examine(layer: StoredLayer, blocks: Blocks) -> Reading:
    layer.expect("weight", (torch.uint8,), layer.outputs, layer.inputs)
    own = BLOCK_TYPES[blocks.type]

    def read() -> Quantized:
        groups = layer.consecutive_groups(own.group)
        runs = layer.load("weight").split(max(_VALUES_AT_ONCE // layer.inputs, 1))
        weight = Quantized.stack([own.quantized(rows, groups) for rows in runs])
        if blocks.columns is None:
            return weight
        columns = blocks.columns.to(layer.device)
        moved = columns[:: own.group] // own.group
        return replace(
            weight,
            codes=weight.codes[:, columns],
            scales=weight.scales[:, moved],
            offsets=None if weight.offsets is None else weight.offsets[:, moved],
        )

    block = 1, own.weights if blocks.columns is None else layer.inputs
    return Reading("gguf", blocks.type, own.kind, layer.inputs // own.group, read, own.group, block)
