"""The product for many rows on Hopper: how to divide the work, and the launch."""

from dataclasses import dataclass
from functools import cache

import torch

from headrace_kernels.packing import Packed
from headrace_kernels.runtime import Card, blocks_for, round_up
from headrace_kernels.tensor_map import tensor_map

FEWEST_ROWS, MOST_ROWS = 9, 3072

_ROW_BLOCKS_A_SWEEP = 16
_MULTIPROCESSOR_SHARED_BYTES = 226 << 10


@dataclass(frozen=True)
class Division:
    """How `cuda/product_hopper.cu` divides its work."""

    rows: int
    teams: int
    splits: int
    slice: int = 2
    resident: int = 1  # blocks that fit a multiprocessor together


def suits(card: Card, weight: Packed, rows: int, out: torch.Tensor) -> bool:
    aligned = not (weight.outputs % 4 or out.stride(0) % 4 or out.data_ptr() % 8)
    return (
        card.is_hopper
        and weight.constants["KIND"] == "INT4"
        and aligned
        and FEWEST_ROWS <= rows <= MOST_ROWS
    )


def product_hopper(
    card: Card, x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    rows, inputs = x.shape
    tiles, groups = inputs // 64, weight.scales.shape[1]
    _compile_ahead(card, x.dtype, weight.bands, tiles, **weight.constants)
    division = divide(rows, weight.bands, tiles, card.multiprocessors)
    constants = constants_of(division, int(weight.constants["GROUP"]))
    bands, slice_groups = 4 * division.teams, constants["SLICE_GROUPS"]
    maps = (
        tensor_map(
            x, ((64, 1, 64), (rows, inputs, division.rows), (tiles, 64, division.slice)), True
        ),
        tensor_map(
            weight.codes,
            ((32, 1, 32), (4 * tiles, 32, 4 * division.slice), (weight.bands, 128 * tiles, bands)),
            True,
        ),
        tensor_map(
            weight.scales,
            ((16, 1, 16), (groups, 16, slice_groups), (weight.bands, 16 * groups, bands)),
            False,
        ),
    )
    kernel = card.kernel("product_hopper", x.dtype, **weight.constants, **constants)
    row_blocks = blocks_for(rows, division.rows)
    sweeps = blocks_for(row_blocks, _ROW_BLOCKS_A_SWEEP)
    grid = (
        division.splits,
        blocks_for(row_blocks, sweeps),
        sweeps * blocks_for(weight.bands, bands),
    )
    kernel(grid, 128 * division.teams, *maps, out, bias, rows, weight.outputs, out.stride(0))


@cache
def _compile_ahead(
    card: Card, dtype: torch.dtype, bands: int, tiles: int, **packing: int | str
) -> None:
    """Compiling a division when a step first needs it would stall every stream."""
    divisions, group = every_division(bands, tiles, card.multiprocessors), int(packing["GROUP"])
    choices = [{**packing, **constants_of(division, group)} for division in divisions]
    card.compile_ahead("product_hopper", dtype, choices)


def every_division(bands: int, tiles: int, multiprocessors: int) -> set[Division]:
    row_counts = (16, 32, 64, *range(128, MOST_ROWS + 1, 128))
    return {divide(rows, bands, tiles, multiprocessors) for rows in row_counts}


@cache
def constants_of(division: Division, group: int) -> dict[str, int]:
    inputs, bands = 64 * division.slice, 4 * division.teams
    aligned = inputs % group == 0 or group % inputs == 0
    slice_groups = blocks_for(inputs, group) + (not aligned)
    stage = round_up(2 * inputs * division.rows + bands * (8 * inputs + 64 * slice_groups), 1024)
    stages = min(8, (_MULTIPROCESSOR_SHARED_BYTES // division.resident - 3072) // stage)
    sums = 4 * division.rows * (16 * bands + 4)
    return {
        "ROWS": division.rows,
        "TEAMS": division.teams,
        "SPLITS": division.splits,
        "SLICE": division.slice,
        "RESIDENT": division.resident,
        "SLICE_GROUPS": slice_groups,
        "STAGES": stages,
        "SHARED_BYTES": round_up(max(stages * stage, sums), 1024) + 2048,
    }


@cache
def divide(rows: int, bands: int, tiles: int, multiprocessors: int) -> Division:
    """The constants were fitted on an H100, inside whole steps."""
    choices = [splits for splits in range(1, 8) if splits == 1 or tiles >= 4 * splits]
    if rows <= 64:
        # Memory sets the pace. Half a block's room is left for the next kernel to fetch ahead in.
        room, block_rows = 1.5 * multiprocessors, next(n for n in (16, 32, 64) if rows <= n)
        teams = 1 if rows <= 32 and tiles <= 128 and bands / 2 <= room else 2
        splits = max(s for s in choices if s == 1 or s * blocks_for(bands, 4 * teams) <= room)
        return Division(block_rows, teams, splits, slice=4 if rows <= 32 else 2, resident=2)

    def cost(division: Division) -> float:
        """In the time that one team takes over one tile."""
        teams, splits = division.teams, division.splits
        blocks = blocks_for(rows, 128) * blocks_for(bands, 4 * teams) * splits
        ending = 10 + 6 * teams if splits == 1 else 15 * teams + 2 * splits
        usable = int(multiprocessors * (1 if splits <= 2 else 0.85))  # large clusters leave gaps
        return blocks_for(blocks, usable) * (tiles / splits * (teams + 0.65) + ending)

    return min(
        (Division(128, teams, splits) for teams in (2, 3, 4) for splits in choices), key=cost
    )
