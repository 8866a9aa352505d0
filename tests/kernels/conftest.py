"""Kernel tests run on the GPU where there is one, and otherwise in the emulator."""

import os

import pytest
import torch

from headrace_kernels import runtime
from headrace_kernels.gemm import gemm


@pytest.fixture
def device(request, monkeypatch):
    """The default device for the test, on which wrappers launch kernels."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        gpu = request.getfixturevalue("emulated_gpu")
        monkeypatch.setattr(runtime, "gpu_of", lambda tensor: gpu)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def no_half_gemms_under_racecheck(monkeypatch):
    """Racecheck reports hazards in cuBLAS's Hopper kernels, and crashes if told to skip them."""

    def in_float32(x, weight, bias, out):
        out.copy_(x.float() @ weight.float().T + bias)

    if os.environ.get("HEADRACE_TEST_SANITIZER") == "racecheck":
        monkeypatch.setattr(gemm, "_torch_gemm", in_float32)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device):
    if request.param == torch.bfloat16 and runtime.gpu_of(torch.empty(0)).capability < 80:
        pytest.skip("bfloat16 needs sm_80")
    return request.param
