from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.activation import activate_reference
from headrace_kernels.elementwise.norm import Norm, Update, add_norm_quantized, normalize
from headrace_kernels.elementwise.quantize_rows import (
    FP8,
    QuantizedRows,
    Rounding,
    quantize_rows,
    quantize_rows_reference,
)
from headrace_kernels.experts.experts import Gating, PackedExperts, ReferenceExperts
from headrace_kernels.experts.route import Router, Rule
from headrace_kernels.experts.stack import Projected, Run, stack
from headrace_kernels.experts.w8a8 import quantize_pairs, rounding_of
from headrace_kernels.gemm.gemm import w8a16_gemm
from headrace_kernels.gemm.packing import pack
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.gemm.requantized import Requantized
from headrace_kernels.gemm.w8a8 import FP8_CAPABILITY, W8A8Matrix, can_multiply, w8a8_gemm
from headrace_kernels.runtime import round_up
from tests.kernels.support import assert_close, needs_gpu, random_weight

pytestmark = pytest.mark.parametrize(
    "rounding",
    [Rounding(), Rounding(block=128), Rounding(torch.int8)],
    ids=["fp8", "blocks", "int8"],
)


@pytest.fixture(autouse=True)
def a_card_that_can(rounding, device):
    if rounding.dtype == FP8 and runtime.gpu_of(torch.empty(0)).capability < FP8_CAPABILITY:
        pytest.skip("FP8 arithmetic needs sm_89")


def assert_quantizes(found, exact, rounding):
    """A value on the edge between two codes may take either."""
    expected, rows = quantize_rows_reference(exact, rounding), len(exact)
    torch.testing.assert_close(found.scales[:, :rows], expected.scales, rtol=1e-4, atol=0)
    apart = (found.codes[:rows].view(torch.int8).int() - expected.codes.view(torch.int8)).abs()
    assert apart.max() <= 1
    assert apart.float().mean() < 0.01


def weight_for(outputs, inputs, rounding):
    block = rounding.block
    weight = random_weight(
        Kind.FP8 if rounding.dtype == FP8 else Kind.INT8, outputs, inputs, block or inputs
    )
    scales = weight.scales[:: block or 1].repeat_interleave(block or 1, 0)
    return replace(weight, scales=scales, zeros=weight.zeros.fill_(128 * (rounding.dtype != FP8)))


@pytest.mark.parametrize(("function", "width"), [(None, 384), ("silu", 4224)])
def test_quantizing_rows(function, width, rounding, dtype):
    gated = function is not None
    x = (torch.randn(3, width * (1 + gated)) * torch.tensor([[1e-3], [1], [0]])).to(dtype)
    exact = activate_reference(x.float(), function, gated) if gated else x
    assert_quantizes(quantize_rows(x, rounding, function, gated), exact, rounding)


def test_quantizing_within_the_norm(rounding, device):
    norm = Norm(torch.randn(1152).half(), None, 1e-5)
    residual, update = torch.randn(5, 1152), torch.randn(5, 1152).half()
    total = residual + update
    found = add_norm_quantized(residual, Update(update), norm, rounding)
    assert torch.equal(residual, total)
    assert_quantizes(found, normalize(total, norm), rounding)


def test_a_few_rows_keep_16_bits(rounding, dtype):
    weight, bias = weight_for(256, 512, rounding), torch.randn(256).to(dtype)
    for rows in (1, 32):
        x, out = torch.randn(rows, 512).to(dtype), torch.empty(rows, 256, dtype=dtype)
        w8a16_gemm(x, W8A8Matrix.of(weight), bias, out)
        assert_close(out, x.float() @ weight.dense().T + bias)


def test_scales_that_cublas_cannot_take(rounding):
    assert W8A8Matrix.of(random_weight(Kind.FP8, 256, 512, 128)) is None  # for each row and block
    assert W8A8Matrix.of(weight_for(256, 544, rounding)) is None


@needs_gpu
@pytest.mark.parametrize("rows", [9, 17, 33, 130, 257, 2051])
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 4096), (20_096, 512), (160, 1152)])
def test_many_rows_in_8_bits(rows, outputs, inputs, rounding, dtype):
    """The tensor cores sum FP8 products with less than float32's precision."""
    if not can_multiply(torch.device("cuda"), dtype, rounding):
        pytest.skip("torch lacks this product on this card")
    if rounding.block:
        outputs, inputs = round_up(outputs, 128), round_up(inputs, 512)
    weight, bias = weight_for(outputs, inputs, rounding), torch.randn(outputs).to(dtype)
    x = quantize_rows(torch.randn(rows, inputs).to(dtype), rounding)
    found = w8a8_gemm(x, W8A8Matrix.of(weight), bias, dtype)[:rows].float()
    expected = x.dense()[:rows] @ weight.dense().T + bias
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.02 * float(expected.std()))


@pytest.mark.parametrize(("kind", "group"), [(Kind.INT4, 32), (Kind.FP4, 16)])
def test_packed_weights_are_rounded_to_fp8_as_a_cpu_rounds_them(kind, group, rounding, dtype):
    if rounding != Requantized.rounding:
        pytest.skip("they are rounded in one way")
    weight = random_weight(kind, 96, 256, group)
    found = Requantized.of(weight, pack(weight, dtype)).matrix()
    assert_quantizes(QuantizedRows(found.codes, found.scales.T), weight.dense(), rounding)


def test_an_expert_s_rows_are_rounded_in_the_order_of_its_weights(rounding, dtype):
    rounding = rounding._replace(block=0)
    x, pairs = torch.randn(3, 384).to(dtype), torch.tensor([4, -1, 0, 3, 5], dtype=torch.int32)
    routing = SimpleNamespace(pairs=pairs, chosen=torch.empty(3, 2))
    codes, scales = quantize_pairs(runtime.gpu_of(x), x, routing, rounding, by_token=True)
    order = torch.arange(384).view(-1, 4, 2, 2, 2).permute(0, 2, 1, 4, 3).flatten()
    real = pairs >= 0
    found = QuantizedRows(codes.view(torch.int8)[real].view(codes.dtype), scales[:, real])
    assert_quantizes(found, x[pairs[real] // 2][:, order], rounding)


@needs_gpu
@pytest.mark.parametrize(("width", "inner"), [(2048, 768), (384, 128)])
def test_experts_in_8_bits(width, inner, rounding, dtype):
    if not runtime.gpu_of(torch.empty(0)).is_hopper:
        pytest.skip("only Hopper has the kernel")

    def projected(outputs, inputs):
        weight = weight_for(outputs, inputs, rounding)
        weight = weight.times(1 / weight.dense().std() / inputs**0.5)
        return Projected(weight, torch.randn(outputs).to(dtype) / 4)

    sizes = (inner, width), (inner, width), (width, inner)
    runs = [Run(1, *(projected(*size) for size in sizes)) for _ in range(8)]
    stacks, router, gating = stack(runs, dtype), Router(Rule(8, 2)), Gating("silu")
    packed = PackedExperts(stacks, router, gating, rounding_of(stacks))
    assert packed.rounding == rounding._replace(block=0)
    for rows in (100, 170, 700):
        x, logits = torch.randn(rows, width).to(dtype), torch.randn(rows, 8)
        plain, rounded = (
            ReferenceExperts(runs.__getitem__, 8, router, gating, own)(x.float(), logits, None)[0]
            for own in (None, packed.rounding)
        )
        errors = (packed(x, logits, None)[0] - rounded).norm(dim=2)
        # The inner row is rounded to 16 bits first, which can move an FP8 code by a step of 1/8.
        most = 0.03 if rounding.dtype == torch.int8 else 0.125
        assert (errors < most * rounded.norm(dim=2)).all()
        assert errors.norm() < (plain - rounded).norm()
