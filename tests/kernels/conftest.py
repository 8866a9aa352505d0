"""Kernel tests run on the GPU where there is one, and otherwise in the emulator."""

import os

import pytest
import torch

from headrace_kernels import product, runtime
from tests.kernels.emulator import EmulatedCard


@pytest.fixture(scope="session")
def emulated_card(tmp_path_factory):
    return EmulatedCard(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def device(request, monkeypatch):
    """The default device for the test, on which wrappers launch kernels."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        card = request.getfixturevalue("emulated_card")
        monkeypatch.setattr(runtime, "card_of", lambda tensor: card)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def no_half_products_under_racecheck(monkeypatch):
    """Racecheck reports hazards in cuBLAS's Hopper kernels, and crashes if told to skip them."""

    def in_float32(x, weight, bias, out):
        out.copy_(x.float() @ weight.float().T + bias)

    if os.environ.get("HEADRACE_TEST_SANITIZER") == "racecheck":
        monkeypatch.setattr(product, "_torch_product", in_float32)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device):
    if request.param == torch.bfloat16 and runtime.card_of(torch.empty(0)).capability < 80:
        pytest.skip("bfloat16 needs sm_80")
    return request.param
