import pytest
import torch

from headrace_kernels import runtime
from tests.split.ranks import DEVICE, Ranks


@pytest.fixture
def kernel_device(request, monkeypatch):
    """Where weights are packed and kernels run: the GPU, or else the emulator."""
    if DEVICE == "cpu":
        gpu = request.getfixturevalue("emulated_gpu")
        monkeypatch.setattr(runtime, "gpu_of", lambda tensor: gpu)
    return torch.device(DEVICE)


@pytest.fixture(scope="package")
def two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="package")
def four_ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory)
    yield ranks
    ranks.stop()
