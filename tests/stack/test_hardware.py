"""GPUs that the tests' machine does not have, as torch and the driver describe them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from headrace_workers.errors import StartupError
from headrace_workers.startup import hardware


def test_too_old_a_driver_is_named(monkeypatch):
    monkeypatch.setattr(hardware, "nvidia_cards", lambda: ["NVIDIA L4, driver 550.54.15"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match=r"driver 550\.54\.15.*needs NVIDIA driver 580"):
        hardware.find_hardware("cuda")


@pytest.mark.parametrize(("integrated", "free_bytes"), [(False, 1), (True, 100)])
def test_the_page_cache_is_free_to_a_gpu_that_shares_memory(monkeypatch, integrated, free_bytes):
    properties = SimpleNamespace(is_integrated=integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (1, 128))
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    assert hardware._free_gpu_bytes(0) == free_bytes


def test_torch_is_told_to_compile_no_kernels_of_its_own():
    code = (
        "import os; from headrace_workers.startup.services import import_torch; import_torch(); "
        "print(os.environ['TORCH_DISABLE_NATIVE_JIT'])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "TORCH_DISABLE_NATIVE_JIT"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1\n"
