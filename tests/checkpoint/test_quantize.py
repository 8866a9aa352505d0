import pytest
import torch

from headrace_kernels.gemm.packing import pack, packed_bytes
from headrace_workers.checkpoint.quantize import MODES, quantize
from tests.support.models import DENSE, generate, small_engine

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "most_error"),
    [("int4", 0.095), ("nf4", 0.095), ("fp4", 0.13), ("int8", 0.007), ("fp8", 0.03)],
)
def test_each_mode_stays_near_the_weights(name, most_error):
    torch.manual_seed(0)
    weight = torch.randn(48, 576 + 8)  # the last group is short
    weight[3] = 0
    quantized = quantize(weight, MODES[name], CPU)
    assert (quantized.dense() - weight).norm() / weight.norm() < most_error
    assert not quantized.dense()[3].any()

    packed = pack(quantized, torch.float16)
    planned = packed_bytes(quantized.kind, *weight.shape, MODES[name].groups(584))
    assert packed.codes.nbytes + packed.scales.nbytes == planned


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("bitsandbytes", "int8"),
        ("eetq", "int8"),
        ("bitsandbytes-nf4", "nf4"),
        ("bitsandbytes-fp4", "fp4"),
    ],
)
def test_other_launchers_names(alias, name, caplog):
    caplog.set_level("INFO")
    found, expected = (
        generate(small_engine(DENSE, quantize=q), [[5, 6, 7]], 8) for q in (alias, name)
    )
    assert found == expected
    assert f"--quantize {alias} means weight-only {name} here" in caplog.text
