import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.gemm import gemm_hopper
from headrace_kernels.gemm.embed import embed
from headrace_kernels.gemm.gemm import (
    MANY_WAVES_TILING,
    MAX_DENSE_ROWS,
    MAX_NARROW_ROWS,
    MAX_PACKED_ROWS,
    ONE_WAVE_TILING,
    STAGED_TILING,
    dense_gemm,
    dequantize,
    gemm,
)
from headrace_kernels.gemm.packing import pack, packed_bytes
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.runtime import compiler
from tests.kernels.support import USUAL_KINDS, assert_close, needs_gpu, random_weight


def check(weight, dtype, row_counts):
    if isinstance(weight, torch.Tensor):
        multiply, stored, dense = dense_gemm, weight, weight.float()
    else:
        multiply, stored, dense = gemm, pack(weight, dtype), weight.dense()
    outputs, inputs = weight.shape
    bias = torch.randn(outputs).to(dtype)
    for rows in row_counts:
        x = torch.randn(rows, inputs).to(dtype)
        wide = torch.full((rows + 1, outputs + 16), 7, dtype=dtype)
        out = wide[:rows, 8:-8]
        multiply(x, stored, bias, out)
        assert_close(out, x.float() @ dense.T + bias)
        out.fill_(7)
        assert (wide == 7).all(), "wrote outside its columns"


@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_every_kind_matches_a_dense_gemm(kind, dtype):
    check(random_weight(kind, 80, 256, 128), dtype, [3, MAX_PACKED_ROWS + 1])


@pytest.mark.parametrize("kind", USUAL_KINDS)
def test_every_code_decodes_exactly(kind, dtype):
    weight = random_weight(kind, 64, 64, 64)
    weight.scales.fill_(1)
    if kind is Kind.FP4:
        weight.output_scales.fill_(1)
    if kind.has_offsets:
        weight.offsets.random_(-40, 40)
    out = torch.empty(64, 64, dtype=dtype)
    for rows in torch.arange(64).split(8):
        gemm(torch.eye(64, dtype=dtype)[rows], pack(weight, dtype), None, out[rows[0] :][:8])
    assert torch.equal(out.T, weight.dense().to(dtype))


@pytest.mark.parametrize("group", [16, 32])
def test_every_scale_of_a_4_bit_float_decodes_exactly(group, dtype):
    """All of NVFP4's, zero included. MXFP4's may span 2^24 in a row, at any height."""
    weight = random_weight(Kind.FP4, 64, 64, group)
    weight.output_scales.fill_(1)
    if group == 16:
        every = (torch.arange(256) % 127).byte().view(torch.float8_e4m3fn).float()
        weight.scales.copy_(every[torch.randperm(256)].view(64, 4))
    else:
        heights = torch.randint(-80, 80, (64, 1)) if dtype == torch.bfloat16 else 10
        weight.scales.copy_(2.0 ** (heights - torch.randint(24, (64, 2))))
    weight.scales[5] = 0
    found = dequantize(runtime.gpu_of(weight.codes), pack(weight, dtype), dtype).float()
    expected = weight.dense().to(dtype).float()
    assert torch.equal(found[expected != 0], expected[expected != 0])
    assert (found * (expected == 0)).abs().le(weight.scales.amax(1, True) * 2**-24).all()


@pytest.mark.parametrize("kind", [Kind.INT4, Kind.CENTRED6])
def test_a_packed_head_s_logits_stay_in_float32(kind, dtype):
    weight = random_weight(kind, 200, 256, 128)
    weight.scales.fill_(2**-5)  # so that the weights are exact as halves
    for rows in (20, MAX_PACKED_ROWS + 1):
        x, out = torch.randn(rows, 256).to(dtype), torch.empty(rows, 200)
        gemm(x, pack(weight, dtype), None, out)
        torch.testing.assert_close(out, x.float() @ weight.dense().T, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "inputs", "shuffled"),
    [(Kind.CENTRED6, 576, False), (Kind.FP4, 96, False), (Kind.CODEBOOK, 128, True)],
)
def test_embeddings_are_looked_up_in_a_packed_table(kind, inputs, shuffled, dtype):
    weight = random_weight(kind, 70, inputs, 32, shuffled)
    ids = torch.tensor([69, 0, 8, 8, 23, 47], dtype=torch.int32)
    assert_close(embed(pack(weight, dtype), ids).to(dtype), weight.dense()[ids])


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind.in_bit_planes])
def test_bit_planes_take_the_bytes_that_were_planned(kind):
    weight = random_weight(kind, 70, 96, 32)
    packed = pack(weight, torch.float16)
    assert packed.codes.nbytes == packed_bytes(kind, 70, 96, weight.scales.shape[1])
    assert packed.scales is None


def test_a_router_s_logits_stay_in_float32(dtype):
    weight, bias = torch.randn(288, 128).to(dtype), torch.randn(288).to(dtype)
    for rows in (3, MAX_NARROW_ROWS + 1):
        x, out = torch.randn(rows, 128).to(dtype), torch.empty(rows, 288)
        dense_gemm(x, weight, bias, out)
        torch.testing.assert_close(out, x.float() @ weight.float().T + bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", Kind)
def test_dequantizing_gives_the_dense_weights(kind, dtype):
    weight = random_weight(kind, 80, 576, 64)  # a second block, with one warp at work
    gpu = runtime.gpu_of(weight.codes)
    assert_close(dequantize(gpu, pack(weight, dtype), dtype), weight.dense())


@pytest.mark.parametrize(
    ("tiling", "rows"), [(STAGED_TILING, 1), (ONE_WAVE_TILING, 5), (MANY_WAVES_TILING, 8)]
)
def test_the_tilings_for_uneven_shapes(tiling, rows, device, monkeypatch):
    monkeypatch.setattr("headrace_kernels.gemm.gemm.packed_tiling", lambda *_: tiling)
    check(random_weight(Kind.INT4, 40, 4672, 128), torch.float16, [rows])


def test_each_side_of_every_change_of_tiling(device):
    edges = [n + extra for n in (8, 16, 32, 64, MAX_PACKED_ROWS) for extra in (0, 1)]
    check(random_weight(Kind.INT4, 776, 192, 64), torch.float16, [1, *edges])


@pytest.mark.parametrize(
    ("inputs", "group", "shuffled"),
    [
        (576, 64, False),  # more tiles than warps, and no multiple of them
        (4672, 128, False),  # more turns than the ring holds; a short last group
        (192, 128, True),
        (256, 32, True),
        (128, 16, False),  # groups smaller than a chunk
        (200, 200, False),  # one group, of no round size
        (288, 96, False),  # a tile that straddles two groups
    ],
)
def test_awkward_groupings(inputs, group, shuffled, device):
    weight = random_weight(Kind.INT4, 24, inputs, group, shuffled)
    check(weight, torch.float16, [2, 20, MAX_PACKED_ROWS + 1])


@pytest.mark.parametrize("inputs", [192, 2240])  # fewer tiles than warps; more, and no multiple
def test_dense_weights_on_each_side_of_every_change_of_tiling(inputs, dtype, monkeypatch):
    weight = (torch.randn(160, inputs) / inputs**0.5).to(dtype)
    check(weight, dtype, [MAX_DENSE_ROWS + 1])
    if runtime.gpu_of(weight).capability >= 90:
        monkeypatch.delattr("headrace_kernels.gemm.gemm._torch_gemm")
    check(weight, dtype, [1, 8, 9, 16, 17, MAX_DENSE_ROWS])


@pytest.mark.parametrize("inputs", [192, 6208])  # the second has more tiles than are held at once
def test_narrow_dense_weights(inputs, device):
    weight = (torch.randn(32, inputs) / inputs**0.5).half()
    check(weight, torch.float16, [1, 20, MAX_NARROW_ROWS + 1])


def test_dense_weights_that_make_no_whole_tiles(device):
    values = torch.randn(64 * 128 + 1).half() / 8
    ragged = [values[: 48 * 128].view(48, 128), values[: 64 * 96].view(64, 96)]
    transposed, unaligned = values[:-1].view(128, 64).T, values[1:].view(64, 128)
    for weight in (*ragged, transposed, unaligned):
        check(weight, torch.float16, [1, 20])


@needs_gpu
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(6144, 4096), (4096, 14336), (4672, 4544), (5120, 17408)]
)
def test_real_shapes(outputs, inputs, device):
    weight = random_weight(Kind.INT4, outputs, inputs, 128)
    check(weight, torch.float16, [1, 8, 9, 32, 100, 700])
    check(weight.dense().half(), torch.float16, [1, 9, 32])


@needs_gpu
@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 14336), (776, 1088)])
@pytest.mark.parametrize("kind", [kind for kind in Kind if kind.in_bit_planes])
def test_bit_planes_in_real_shapes(kind, outputs, inputs, dtype):
    check(random_weight(kind, outputs, inputs, 32), dtype, [1, 8, 9, 32, 33, 100, 700, 3000])


@needs_gpu
@pytest.mark.parametrize("part", ["whole", "sliver"])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(6144, 4096), (4096, 14336), (28672, 512), (776, 1088)]
)
def test_each_side_of_every_change_of_hopper_tiling(outputs, inputs, part, dtype, monkeypatch):
    """A sliver is a few of the outputs, divided as the whole is, and small enough for racecheck."""
    gpu, m_tiles, tiles = runtime.gpu_of(torch.empty(0)), -(-outputs // 64) * 4, inputs // 64
    row_counts = range(gemm_hopper.MIN_ROWS, gemm_hopper.MAX_ROWS + 1)
    chosen = {
        n: gemm_hopper.choose_tiling(n, m_tiles, tiles, gpu.multiprocessors, 4) for n in row_counts
    }
    if part == "sliver":
        monkeypatch.setattr(gemm_hopper, "choose_tiling", lambda rows, *_: chosen[rows])

    edges = [n for n in range(1, row_counts.stop) if chosen.get(n) != chosen.get(n + 1)]
    group = 96 if outputs == 776 else 128
    weight = random_weight(Kind.INT4, outputs if part == "whole" else 264, inputs, group)
    check(weight, dtype, [n + extra for n in edges for extra in (0, 1)])


@pytest.mark.parametrize(("m_tiles", "tiles"), [(256, 224), (1792, 64), (52, 17)])
def test_no_row_count_needs_a_hopper_tiling_that_is_not_compiled_ahead(m_tiles, tiles):
    row_counts = range(gemm_hopper.MIN_ROWS, gemm_hopper.MAX_ROWS + 1)
    needed = {gemm_hopper.choose_tiling(rows, m_tiles, tiles, 132, 4) for rows in row_counts}
    assert gemm_hopper.every_tiling(m_tiles, tiles, 132, 4) == needed


@needs_gpu
def test_only_a_weights_first_gemm_on_hopper_compiles(device, monkeypatch):
    if not runtime.gpu_of(torch.empty(0)).is_hopper:
        pytest.skip("needs Hopper")
    weight = random_weight(Kind.INT4, 4096, 1216, 64)
    check(weight, torch.float16, [512])
    monkeypatch.delattr(compiler, "nvrtc_version")  # which every look in the disk's cache calls
    check(weight, torch.float16, [9, 100, 700, 1500, 3000])


def test_activations_of_the_wrong_width_are_refused(device):
    packed = pack(random_weight(Kind.INT4, 16, 64, 64), torch.float16)
    with pytest.raises(ValueError, match=r"\[1, 64\].*\[1, 32\]"):
        gemm(torch.ones(1, 32).half(), packed, None, torch.ones(1, 16).half())
