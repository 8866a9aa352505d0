"""How the grouped gemms divide their work."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace_kernels.runtime import HOPPER_SHARED_BYTES, Gpu, round_up


@dataclass(frozen=True)
class MmaTiling:
    """For `expert_gemm.cu`."""

    rows: int
    warps: int
    splits: int  # warps that divide the inputs of the same outputs
    m_tiles: int  # of 16 outputs, for a warp
    depth: int  # how many tiles ahead a warp fetches
    resident: int  # blocks that must fit on a multiprocessor together

    kernel = "expert_gemm"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def block_m_tiles(self) -> int:
        return self.warps // self.splits * self.m_tiles

    @property
    def constants(self) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "WARPS": self.warps,
            "SPLITS": self.splits,
            "M_TILES": self.m_tiles,
            "DEPTH": self.depth,
            "RESIDENT": self.resident,
        }


@dataclass(frozen=True)
class WgmmaTiling:
    """For `expert_gemm_hopper.cu`."""

    rows: int
    warpgroups: int
    depth: int
    resident: int

    kernel = "expert_gemm_hopper"

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def block_m_tiles(self) -> int:
        return 4 * self.warpgroups

    @property
    def constants(self) -> dict[str, int]:
        stage, rest = 128 * self.rows, 8 * self.rows + 2048
        stages = min(8, (HOPPER_SHARED_BYTES // self.resident - rest - 1024) // stage)
        results = 2 * self.rows * (16 * self.block_m_tiles + 8)
        return {
            "ROWS": self.rows,
            "WARPGROUPS": self.warpgroups,
            "DEPTH": self.depth,
            "RESIDENT": self.resident,
            "STAGES": stages,
            "SHARED_BYTES": round_up(max(stages * stage, results), 1024) + rest,
        }


@dataclass(frozen=True)
class W8A8Tiling(WgmmaTiling):
    warpgroups: int = 2
    depth: int = 1
    resident: int = 2

    kernel = "expert_gemm_w8a8_hopper"


Tiling = MmaTiling | WgmmaTiling


class Shape(NamedTuple):
    """Of one expert's matrix."""

    tiles: int  # of 64 inputs
    bits: int


def tile_rows(tokens: int, pairs_an_expert: float, is_hopper: bool) -> int:
    """Tiles should hold most experts' pairs whole, since each tile reads its expert's weights."""
    if tokens <= 2:
        return 1
    sizes = every_tile_rows(is_hopper)[1:]
    return next((rows for rows in sizes if 1.6 * pairs_an_expert <= rows), sizes[-1])


def every_tile_rows(is_hopper: bool) -> tuple[int, ...]:
    return (1, 8, 16, 32, 64, 128) if is_hopper else (1, 8, 16, 32, 64)


def choose_tiling(rows: int, shape: Shape, gpu: Gpu) -> Tiling:
    """Fitted on an H100 for 4-bit weights. Wider ones keep as many bytes in flight."""
    words = shape.bits // 4  # that hold eight weights
    if gpu.is_hopper and rows >= 32:
        depth = 4 if words == 1 and rows < 128 else 2
        return WgmmaTiling(rows, 1 if rows == 32 else 2, depth, _resident_wgmma_blocks(rows, words))
    is_short = shape.tiles <= 8
    if rows == 1 and not is_short:  # few blocks run, so all the weights are fetched in one trip
        return MmaTiling(1, 8, 8, 1, max(6 // words, 1), 3)
    if rows <= 16:
        m_tiles = 2 if rows == 16 or (rows == 8 and is_short) else 1
        in_flight = 8 if gpu.is_hopper else 4  # tiles for a warp; other cards would spill with 8
        depth = max(in_flight // (m_tiles * words), 1)
        return MmaTiling(
            rows, 4, 1, m_tiles, depth, 4 if rows < 16 else 3 if gpu.capability < 100 else 2
        )
    if rows == 64 and gpu.capability >= 100:  # where two m-tiles would spill
        return MmaTiling(rows, 8, 1, 1, 1, 1)
    return MmaTiling(rows, 4, 1, 2, 2 if words == 1 and rows == 32 else 1, 1)


def _resident_wgmma_blocks(rows: int, words: int) -> int:
    return 4 if rows == 32 else 1 if rows == 128 and words > 1 else 2
