"""Kernel tests run on the GPU where there is one, and otherwise in the emulator."""

import pytest
import torch

from headrace_kernels import runtime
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


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device):
    if request.param == torch.bfloat16 and runtime.card_of(torch.empty(0)).capability < 80:
        pytest.skip("bfloat16 needs sm_80")
    return request.param
