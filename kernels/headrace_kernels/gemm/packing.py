"""Repacking a quantized matrix, once, into one of the layouts that `tile.cuh` names."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_kernels.runtime import ceil_div, round_up

OUTPUT_MULTIPLE = 64  # the most that a block of the gemm kernel owns

# The order of an octet's codes in memory, chosen so that decoding yields neighbours as a pair.
_CODE_ORDER = {
    Kind.INT4: [0, 2, 4, 6, 1, 3, 5, 7],
    Kind.FP4: [0, 2, 4, 6, 1, 3, 5, 7],
    Kind.CODEBOOK: [0, 1, 2, 3, 4, 5, 6, 7],
    Kind.INT8: [0, 2, 1, 3, 4, 6, 5, 7],
    Kind.FP8: [0, 2, 1, 3, 4, 6, 5, 7],
}


@dataclass(frozen=True)
class Packed:
    kind: Kind
    dtype: torch.dtype  # of the activations that it is packed for
    codes: torch.Tensor
    scales: torch.Tensor | None  # bit planes keep theirs among the codes
    order: torch.Tensor | None  # the input that each packed column takes; -1 is padding
    outputs: int
    inputs: int
    padded_inputs: int
    constants: dict[str, int | str]  # for tile.cuh

    @property
    def m_tiles(self) -> int:
        """Tiles of 16 outputs."""
        return self.codes.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.codes, self.scales, self.order) if t is not None)


def pack(weight: Quantized, dtype: torch.dtype) -> Packed:
    """Any shape and grouping will do: inputs are sorted by group, and groups are padded."""
    outputs, inputs = weight.shape
    kind = weight.kind
    group, columns = _columns(kind, weight.groups)
    padded_inputs = round_up(int(columns.max()) + 1, 64)
    in_order = torch.arange(inputs, device=columns.device)

    codes, order = weight.codes, None
    if padded_inputs != inputs or not torch.equal(columns, in_order):
        order = columns.new_full((padded_inputs,), -1).index_put_((columns,), in_order).int()
        codes = codes[:, order.clamp(min=0)]  # padding meets zeros, so any code will do

    spare_outputs = round_up(outputs, OUTPUT_MULTIPLE) - outputs
    spare_groups = ceil_div(padded_inputs, group) - weight.scales.shape[1]
    codes, padding = pad(codes, (0, 0, 0, spare_outputs)), (0, spare_groups, 0, spare_outputs)
    if kind.in_bit_planes:
        lines, constants = _half_scales(weight, padding, group, dtype)
        codes, scales = torch.cat([*_bit_planes(codes, kind.bits), lines], 2), None
    else:
        pack_scales = _byte_scales if kind is Kind.FP4 else _word_scales
        scales, constants = pack_scales(weight, padding, group, dtype)
        codes = _tiles(codes, kind)
    return Packed(
        kind=kind,
        dtype=dtype,
        codes=codes,
        scales=scales,
        order=order,
        outputs=outputs,
        inputs=inputs,
        padded_inputs=padded_inputs,
        constants={"INPUTS": padded_inputs, **constants},
    )


def _word_scales(
    weight: Quantized, padding: tuple[int, ...], group: int, dtype: torch.dtype
) -> tuple[torch.Tensor, dict[str, int | str]]:
    words = (weight.scales.contiguous().view(torch.int32) + 0x80) & ~0xFF | weight.zeros.int()
    table = torch.tensor(weight.codebook or [0.0], dtype=dtype).view(torch.uint16).tolist()
    return pad(words, padding).unflatten(0, (-1, 2, 8)).permute(0, 3, 2, 1).contiguous(), {
        "KIND": weight.kind.name,
        "GROUP": group,
        "HALF_SCALES": torch.equal(weight.scales.to(dtype).float(), weight.scales),
        "TABLE": ",".join(map(str, table)),
    }


def _byte_scales(
    weight: Quantized, padding: tuple[int, ...], group: int, dtype: torch.dtype
) -> tuple[torch.Tensor, dict[str, int | str]]:
    """A power of two moves each output's largest scale to the top of float16's range."""
    assert weight.output_scales is not None
    largest = weight.scales.amax(1, keepdim=True)
    unit = (largest.clamp(min=2**-100).view(torch.int32) & 0x7F80_0000).view(torch.float32) / 2**15
    tops = ((weight.scales / unit).half().view(torch.int16) >> 7).byte()
    m_tile, lower, g, tile, chunk, half = range(6)
    tops = pad(tops, padding)
    tops = tops.view(len(tops) // 16, 2, 8, -1, 2, 32 // group)
    tops = tops.permute(m_tile, tile, g, half, chunk, lower).flatten(1)

    outputs = weight.output_scales * unit * 2**14 * (largest > 0)  # decoding leaves 2^-14 to undo
    outputs = pad(outputs, (0, 0, *padding[2:])).view(-1, 2, 8).mT.flatten(1)
    return torch.cat([outputs.view(torch.int32), tops.view(torch.int32)], 1), {"FP4_GROUP": group}


def _half_scales(
    weight: Quantized, padding: tuple[int, ...], group: int, dtype: torch.dtype
) -> tuple[torch.Tensor, dict[str, int | str]]:
    """[m-tiles, tiles, words]. Centred codes leave small offsets, which lose little as halves."""
    kind, fields = weight.kind, [weight.scales]
    if weight.offsets is not None:
        fields.append(weight.offsets + 2 ** (kind.bits - 1) * weight.scales)
    halves = torch.stack([pad(field.to(dtype), padding) for field in fields], 2)
    m_tile, lower, g, tile, chunk, half, field = range(7)
    halves = halves.view(len(halves) // 16, 2, 8, -1, 2, 32 // group, len(fields))
    words = halves.permute(m_tile, tile, g, half, chunk, lower, field).flatten(2).view(torch.int32)
    return words, bit_plane_constants(kind, group)


def bit_plane_constants(kind: Kind, group: int) -> dict[str, int | str]:
    return {
        "CODE_BITS": kind.bits,
        "GROUP": group,
        "OFFSETS": kind.has_offsets,
        "TILE_LINES": _tile_lines(kind, group),
    }


def _tile_lines(kind: Kind, group: int) -> int:
    """A line of 128 bytes has one bit for each weight of a tile."""
    scale_lines, rest = divmod(32 if kind.has_offsets else 16, group)
    if rest or group < 16:
        raise ValueError(f"{kind.value} weights cannot have groups of {group}")
    return kind.bits + scale_lines


def _bit_planes(codes: torch.Tensor, bits: int) -> Iterator[torch.Tensor]:
    """Each as [m-tiles, tiles, words]."""
    m_tile, lower, g, tile, chunk, t, pair, side = range(8)
    codes = codes.view(len(codes) // 16, 2, 8, -1, 2, 4, 4, 2)
    codes = codes.permute(m_tile, tile, g, t, chunk, lower, pair, side).flatten(2)
    for width in (width for width in (4, 2, 1) if bits & width):
        fields = codes.unflatten(2, (-1, 2, 8 // width, 2))  # word, byte of a half, field, side
        plane = torch.zeros_like(fields[..., 0, :])
        for index, field in enumerate(fields.unbind(-2)):
            plane |= (field & 2**width - 1) << width * index
        yield plane.mT.flatten(2).view(torch.int32)
        codes = codes >> width


def padded_group(kind: Kind, sizes: torch.Tensor) -> int:
    """The one size to which groups of these sizes are padded."""
    multiple = 16 if kind is Kind.FP4 or kind.in_bit_planes else 32
    spans_tiles = len(sizes) == 1 and multiple == 32
    return round_up(int(sizes.max()), 64 if spans_tiles else multiple)


def _columns(kind: Kind, groups: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The size of a padded group, and the packed column of each input."""
    sizes = torch.bincount(groups)
    group = padded_group(kind, sizes)
    sorted_place = groups.argsort(stable=True).argsort()
    starts = sizes.cumsum(0) - sizes
    return group, groups * group + sorted_place - starts[groups]


def _tiles(codes: torch.Tensor, kind: Kind) -> torch.Tensor:
    octets = codes.unflatten(1, (-1, 8))[..., _CODE_ORDER[kind]]
    if kind.bits == 4:
        octets = octets[..., 0::2] | octets[..., 1::2] << 4
    words: torch.Tensor = octets.contiguous().view(torch.int32)
    m_tile, lower, g, tile, chunk, t, word = range(7)
    words = words.view(len(codes) // 16, 2, 8, -1, 2, 4, kind.bits // 4)
    if kind.bits == 4:
        return words.permute(m_tile, tile, g, t, chunk, lower, word).contiguous()
    return words.permute(m_tile, tile, chunk, g, t, lower, word).contiguous()


def packed_bytes(kind: Kind, outputs: int, inputs: int, groups: int) -> int:
    """The size that `pack` will give a matrix whose groups are of one size, but for the last."""
    if kind is Kind.FP4:
        return round_up(outputs, OUTPUT_MULTIPLE) * (round_up(inputs, 64) // 2 + groups + 4)
    if kind.in_bit_planes:
        lines = _tile_lines(kind, inputs // groups)
        return round_up(outputs, OUTPUT_MULTIPLE) * round_up(inputs, 64) * lines // 8
    padded_inputs = round_up(max(inputs, 32 * groups), 64)
    return round_up(outputs, OUTPUT_MULTIPLE) * (padded_inputs * kind.bits // 8 + 4 * groups)
