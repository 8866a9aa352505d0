import os
import re

import torch

from headrace_workers.startup import hardware
from tests.support.clients import headrace
from tests.support.models import SMOL, TINY


def test_a_folder():
    report = headrace("doctor", TINY, "--device", "cpu").stdout
    for line in (
        "Redis +7|Redis +[689]",
        "torch +2",
        "NVRTC +13",
        "Format +gptq",
        "mlp.down_proj +2 x gptq, 4-bit, groups of 128",
        "Memory +fits",
    ):
        assert re.search(line, report), report


def test_a_hub_model_is_planned_without_its_weights(tmp_path):
    result = headrace(
        "doctor", SMOL, "--quantize", "int4", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    )
    assert "30 x unquantized, int4 at load" in result.stdout
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_torch_without_cuda_beside_a_card(monkeypatch, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 580.1'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", None)
    assert re.search(
        r"Tesla T4, driver 580.1.*built without CUDA.*pip install", hardware.why_no_cuda()
    )
