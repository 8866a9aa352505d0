import pytest
import torch

from headrace_kernels.gemm.quantized import Kind, Quantized

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the emulator")

# The emulator is slow to compile, so there Q4_K_M's kinds stand for the others in bit planes.
USUAL_KINDS = [
    kind
    for kind in Kind
    if torch.cuda.is_available() or kind not in (Kind.AFFINE2, Kind.CENTRED3, Kind.AFFINE5)
]


def assert_close(found, expected, roundings=2):
    """Every element is within a few roundings of `found`'s dtype, so no bad tile can hide."""
    tolerance = roundings * torch.finfo(found.dtype).eps
    typical = float(expected.float().square().mean().sqrt())
    torch.testing.assert_close(
        found.float(), expected.float(), rtol=tolerance, atol=tolerance * typical
    )


def random_weight(kind, outputs, inputs, group, shuffled=False):
    if kind is Kind.FP4:
        return random_fp4(outputs, inputs, min(group, 32))
    if kind.in_bit_planes:
        group = 32 if kind in (Kind.AFFINE4, Kind.AFFINE5) else 16  # as in GGUF
    groups = torch.arange(inputs) // group
    shape = (outputs, int(groups[-1]) + 1)
    codes = torch.randint(2**kind.bits, (outputs, inputs), dtype=torch.uint8)
    if kind is Kind.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    integer = kind in (Kind.INT4, Kind.INT8)
    scales = (torch.rand(shape) + 0.5) * (torch.randint(2, shape) - 0.5) / 2**kind.bits
    return Quantized(
        kind,
        codes,
        scales,
        zeros=torch.randint(2**kind.bits if integer else 1, shape, dtype=torch.uint8),
        groups=groups[torch.randperm(inputs)] if shuffled else groups,
        codebook=tuple((i * 7 % 16 - 7.3) / 1.7 for i in range(16)) * (kind is Kind.CODEBOOK),
        offsets=-scales * 2**kind.bits * (0.3 + 0.4 * torch.rand(shape))
        if kind.has_offsets
        else None,
    )


def random_fp4(outputs, inputs, group):
    """NVFP4 for groups of 16, and MXFP4 for groups of 32."""
    shape = (outputs, -(-inputs // group))
    if group == 16:
        scales = (torch.rand(shape) * 448).to(torch.float8_e4m3fn).float()
    else:
        scales = 2.0 ** torch.randint(3, 9, shape)
    return Quantized(
        Kind.FP4,
        torch.randint(16, (outputs, inputs), dtype=torch.uint8),
        scales,
        zeros=torch.zeros(shape, dtype=torch.uint8),
        groups=torch.arange(inputs) // group,
        output_scales=(torch.rand(outputs, 1) + 0.5) / 4096,
    )
