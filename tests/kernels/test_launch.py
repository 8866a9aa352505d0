import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.elementwise.activation import activate, activate_reference
from headrace_kernels.runtime.compiler import sources
from headrace_kernels.runtime.kernel import signature
from tests.kernels.support import assert_close


@pytest.fixture
def gather(device):
    x = torch.arange(4, dtype=torch.float16)[None]
    order = torch.tensor([3, -1, 0, 2], dtype=torch.int32)
    arguments = {"out_width": 4, "width": 4, "order": order, "x": x, "out": torch.empty_like(x)}
    return runtime.gpu_of(x).kernel("gather", x.dtype), arguments


def test_arguments_go_by_name_in_any_order(gather):
    kernel, arguments = gather
    kernel.launch((1, 1, 1), 256, **arguments)
    assert arguments["out"].tolist() == [[3, 0, 0, 2]]


def test_a_misspelt_argument_is_named(gather):
    kernel, arguments = gather
    arguments["widht"] = arguments.pop("width")
    with pytest.raises(TypeError, match=r"missing arguments \['width'\], unknown ones \['widht'\]"):
        kernel.launch((1, 1, 1), 256, **arguments)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"width": 4.0}, "int width, not 4.0"),
        ({"width": 2**31}, "int width, not 2147483648"),
        ({"width": None}, "int width, not None"),
        ({"x": 0}, r"u16\* x, not 0"),
        ({"x": torch.ones(4, dtype=torch.bfloat16)}, r"u16\* x, not a tensor of torch.bfloat16"),
        ({"order": torch.ones(4, dtype=torch.int64)}, r"int\* order, not a tensor of torch.int64"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(gather, wrong, words):
    kernel, arguments = gather
    with pytest.raises(TypeError, match=f"gather takes {words}"):
        kernel.launch((1, 1, 1), 256, **arguments | wrong)


@pytest.mark.parametrize("name", [path.stem for path in sources().values() if path.suffix == ".cu"])
def test_every_parameter_has_a_type_that_can_be_passed(name):
    for c_type in signature(name).values():
        assert c_type.endswith("*") or c_type in ("int", "float", "TENSOR_MAP")


def test_a_rehearsal_compiles_what_it_meets_and_runs_nothing(device, monkeypatch):
    x, compiled = torch.ones(1, 16).half(), []
    gpu = runtime.gpu_of(x)
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "_code", lambda variant: compiled.append(variant.name))
        patch.setattr(gpu, "_load", pytest.fail)
        with gpu.rehearsal():
            activate(x, "gelu", gated=True)
            activate(x, "gelu", gated=True)
            gpu.compile_ahead("gather", x.dtype, [{}])
            assert compiled == []
    assert sorted(compiled) == ["activate", "gather"]
    assert_close(activate(x, "gelu", gated=True), activate_reference(x, "gelu", gated=True))
