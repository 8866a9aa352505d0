"""Every kernel compiles for every kind of card, and keeps its values in registers there.

Local memory can cost several times the speed, and no test of the numbers would notice.
"""

from itertools import product

import pytest
import torch

from headrace_kernels.attention.attend import (
    MAX_SPLITS,
    decode_tiling,
    hopper_constants,
    prefix_constants,
)
from headrace_kernels.attention.paged import Heads
from headrace_kernels.elementwise.quantize_rows import Rounding
from headrace_kernels.experts.route import Rule, route_constants
from headrace_kernels.experts.tiling import (
    MmaTiling,
    Shape,
    W8A8Tiling,
    WgmmaTiling,
    choose_tiling,
    every_tile_rows,
)
from headrace_kernels.gemm import gemm_w8a8_hopper as w8a8_hopper
from headrace_kernels.gemm.gemm import (
    DENSE_TILINGS,
    MANY_WAVES_TILING,
    NARROW_TILING,
    ONE_WAVE_TILING,
    STAGED_TILING,
    packed_tiling,
)
from headrace_kernels.gemm.gemm_hopper import constants_of, every_tiling
from headrace_kernels.gemm.packing import bit_plane_constants
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.gemm.w8a8 import FP8_CAPABILITY
from headrace_kernels.lora.lora import MAX_RANK, TILINGS, expand_constants, shrink_constants
from headrace_kernels.recurrent.delta_net import decode_constants, state_constants
from headrace_kernels.recurrent.state import DeltaHeads
from headrace_kernels.runtime import Gpu
from headrace_kernels.runtime.compiler import Variant, sources
from headrace_kernels.runtime.resources import resources_of

TARGETS = {"sm_75": 75, "sm_80": 80, "sm_86": 86, "sm_89": 89, "sm_90a": 90, "sm_120": 120}
ATTENTION = [Heads(32, 8, 64), Heads(32, 8, 128), Heads(24, 4, 256)]
WIDE_ATTENTION = [Heads(32, 4, 512), Heads(20, 1, 576, latent=512)]
ROTARY = {
    "ROTARY_PAIRS": 32,
    "SPAN": 32,
    "KV_PARTS": 2,
    "WARP_HEADS": 2,
    "AXIS_1_PAIRS": 11,
    "AXIS_2_PAIRS": 10,
    "NORMS_VALUES": 1,
}
RULES = [
    Rule(512, 10, shared=True, gates_shared=True),
    Rule(256, 8, sigmoid=True, groups=8, top_groups=4, shared=True),
]
LORA = [(rows, *sizes) for rows in TILINGS for sizes in ((16, True), (MAX_RANK, False))]
DELTA = DeltaHeads(16, 48, 128, 4)
STATE = state_constants(DELTA, 16, 16384)


def paged(heads):
    sizes = {"HEADS": heads.queries, "KV_HEADS": heads.kv, "HEAD_DIM": heads.dim}
    return sizes | {
        "BLOCK_STRIDE": heads.kv * 32 * heads.dim,
        "LATENT": heads.latent,
        "CAPPED": 0,
        "SINKS": heads.dim == 64,
    }


def packed(kind, group=128):
    if kind is Kind.FP4:
        return {"INPUTS": 4096, "FP4_GROUP": 16}
    if kind.in_bit_planes:
        group = 32 if kind in (Kind.AFFINE4, Kind.AFFINE5) else 16
        return {"INPUTS": 4096} | bit_plane_constants(kind, group)
    table = ",".join(map(str, range(16)))
    return {"KIND": kind.name, "INPUTS": 4096, "GROUP": group, "TABLE": table}


def gemms(capability):
    gpu = Gpu(capability, 132)
    # Of the kinds in bit planes, those of Q4_K_M stand for the rest, which saves minutes.
    kinds = [kind for kind in Kind if not kind.in_bit_planes]
    kinds += [Kind.AFFINE4, Kind.CENTRED6] if capability in (75, 90) else []
    for kind, group in [(kind, 128) for kind in kinds] + [(Kind.INT4, 32)]:
        for rows, m_tiles in [(1, 256), *product((16, 32, 64), (64, 256))]:
            tiling = packed_tiling(gpu, rows, m_tiles, 4096, kind)
            yield packed(kind, group) | tiling.constants
        if capability == 90 and kind is Kind.INT4:
            for tiling in (STAGED_TILING, ONE_WAVE_TILING, MANY_WAVES_TILING):
                yield packed(kind, group) | {"INPUTS": 17408} | tiling.constants
    if capability >= 90:
        for tiling in (*DENSE_TILINGS, NARROW_TILING):
            yield {"DENSE": 1, "INPUTS": 5120} | tiling.constants
    for rows, rounding in zip((1, 16, 32), roundings(capability), strict=False):
        tiling = packed_tiling(gpu, rows, 256, 4096, Kind.FP8)
        yield rounding | {"INPUTS": 4096} | tiling.constants


def roundings(capability):
    in_fp8 = [Rounding(), Rounding(block=128)] * (capability >= FP8_CAPABILITY)
    return [rounding.constants for rounding in (Rounding(torch.int8), *in_fp8)]


def w8a8_expert_gemms():
    for rows, gated, kind in product((64, 128), (0, 1), (Kind.FP8, Kind.INT8)):
        weights = packed(kind, 128 if kind is Kind.FP8 else 4096) | {
            "INT8_CODES": kind is Kind.INT8
        }
        ends = {"GATED": gated, "FUNCTION": "SILU", "CLAMPED": 0, "EXPERT_M_TILES": 64}
        yield weights | W8A8Tiling(rows).constants | ends


def hopper_gemms():
    int4 = packed(Kind.INT4) | {"HALF_SCALES": 1}
    for layout in (int4, packed(Kind.AFFINE4), packed(Kind.CENTRED6) | {"FLOAT_OUT": 1}):
        for tiling in every_tiling(256, 64, 132, layout.get("TILE_LINES", 4)):
            yield layout | constants_of(tiling, **layout)


def expert_gemms(capability, family):
    """The two gemms differ only at their ends, so they take turns."""
    formats = [
        (4, packed(Kind.INT4) | {"HALF_SCALES": 0}),
        (4, packed(Kind.FP4)),
        (8, packed(Kind.FP8) | {"HALF_SCALES": 0}),
        (16, {"DENSE": 1, "INPUTS": 4096}),
        *[(4, packed(Kind.AFFINE4)), (8, packed(Kind.CENTRED6))] * (capability == 90),
    ]
    gpu = Gpu(capability, 132)
    gpu.is_hopper = capability == 90
    choices = product(every_tile_rows(gpu.is_hopper), formats)
    for number, (rows, (bits, weights)) in enumerate(choices):
        tiling = choose_tiling(rows, Shape(64, bits), gpu)
        gated = (number + number // len(formats)) % 2
        ends = {"GATED": gated, "BY_TOKEN": gated, "FUNCTION": "SILU", "CLAMPED": 0}
        if isinstance(tiling, family):
            yield weights | tiling.constants | ends | {"EXPERT_M_TILES": 64, "PARTS": 9}


def choices_of(name, capability):
    """The constants that the wrappers choose for common models."""
    return {
        "activate": [{"FUNCTION": "SILU", "GATED": 1, "LANE": 8}],
        "add_norm": [
            {
                "WIDTH": 4096,
                "THREADS": 512,
                "LANE": 4,
                "CENTRED": 1,
                "PARTS": 9,
                "NORMS": 1,
                "NORMS_UPDATE": 1,
            }
        ],
        "attend_decode": [
            paged(heads) | {"WARPS": warps, "MAX_SPLITS": MAX_SPLITS} | cache
            for heads in ATTENTION + WIDE_ATTENTION
            for cache in ({}, {"FP8_CACHE": 1})
            for warps in {decode_tiling(n, 132, heads.dim).warps for n in (1, 4096)}
        ],
        "attend_prefill": [
            *map(paged, ATTENTION + WIDE_ATTENTION),
            paged(ATTENTION[2]) | {"LOOKS_AHEAD": 1},
        ],
        "attend_prefill_hopper": [
            paged(heads) | hopper_constants(heads) | {"LOOKS_AHEAD": ahead}
            for heads, ahead in product(ATTENTION, (0, 1))
        ],
        "attend_shared_prefix_hopper": [paged(own) | prefix_constants(own) for own in ATTENTION],
        "attend_shared_prefix": map(paged, ATTENTION + WIDE_ATTENTION),
        "copy_blocks": [{}],
        "delta_convolve": [STATE],
        "delta_decode": [
            STATE | decode_constants(DELTA, rows, 132, has_drafts)
            for rows, has_drafts in product((1, 128), (False, True))
        ],
        "delta_scan": [STATE],
        "delta_solve": [STATE],
        "dequantize": [packed(kind) for kind in Kind if kind.bits in (4, 6, 8)]
        + [packed(Kind.INT4) | {"FP8_OUT": 1}] * (capability >= FP8_CAPABILITY),
        "embed": [packed(Kind.AFFINE4)],
        "expert_gemm": expert_gemms(capability, MmaTiling),
        "expert_gemm_hopper": expert_gemms(capability, WgmmaTiling),
        "expert_gemm_w8a8_hopper": w8a8_expert_gemms(),
        "gate": [{"SILU": 1, "NORM_DIM": 128}],
        "gather": [{}],
        "gather_pairs": [{"PARTS": 9, "ORDERED": 1, "WGMMA_ORDER": 1}],
        "gemm": gemms(capability),
        "gemm_w8a8_hopper": [
            {"INPUTS": 4096, "INT8_CODES": in_int8}
            | w8a8_hopper.constants_of(w8a8_hopper.choose_tiling(rows, 4096, 4096, 132))
            for rows in (*w8a8_hopper.BLOCK_ROWS, 256, 8192)
            for in_int8 in (0, 1)
        ],
        "gemm_hopper": hopper_gemms(),
        "lora_expand": [expand_constants(*choice) for choice in LORA],
        "lora_shrink": [shrink_constants(*choice) for choice in LORA],
        "rotate_and_store": [paged(heads) | ROTARY for heads in ATTENTION[1:] + WIDE_ATTENTION],
        "route": [route_constants(rule, True, sorts) for rule in RULES for sorts in (0, 1)],
        "quantize_pairs": [
            rounding | {"WIDTH": 2048, "PARTS": 9, "BY_TOKEN": 1}
            for rounding in roundings(capability)
        ],
        "quantize_rows": [
            {"WIDTH": 28672, "THREADS": 512, "LANE": 8, "ACTIVATES": 1, "FUNCTION": "SILU"}
            | {"GATED": 1, **rounding}
            for rounding in roundings(capability)
        ],
        "scale_sums": [{}],
        "sample": [{"VOCAB": 128256, "RUN": 16}],
    }[name]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (path.stem, target)
        for path in sources().values()
        for target in TARGETS
        if path.suffix == ".cu" and (target == "sm_90a" or not path.stem.endswith("_hopper"))
    ],
)
def test_no_kernel_uses_local_memory(name, target):
    capability, spilling = TARGETS[target], {}
    for constants in choices_of(name, capability):
        for bf16 in range(1 + (capability >= 80)):
            variant = Variant(name, (("BF16", bf16), *constants.items()))
            resources = resources_of(variant, target)
            if resources.stack_bytes:
                spilling[variant.constants] = resources
    assert not spilling


def test_a_spill_is_seen():
    """This tiling needs far more registers than 32 resident warps leave it."""
    tiling = {"N_TILES": 8, "M_TILES": 2, "WARPS": 8, "DEPTH": 2, "RESIDENT": 4}
    variant = Variant("gemm", (("BF16", 0), *(packed(Kind.INT4) | tiling).items()))
    assert resources_of(variant, "sm_80").stack_bytes > 0
