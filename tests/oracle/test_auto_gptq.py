"""We read the weights that the real auto-gptq packs. `scripts/test-auto-gptq` runs this."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats.layer import StoredLayer
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.store import TensorStore

PYTHON = os.environ.get("AUTO_GPTQ_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="run scripts/test-auto-gptq")
def test_fresh_layers(tmp_path):
    subprocess.run(
        [PYTHON, Path(__file__).with_name("pack_with_auto_gptq.py"), tmp_path], check=True
    )
    store = Inventory(TensorStore.open(tmp_path), Naming())
    names = [name.removesuffix(".expected") for name in store.tensors if name.endswith(".expected")]
    assert len(names) == 48
    for name in names:
        expected = store.find(f"{name}.expected").read()
        layer = StoredLayer(store, Config({}, "none"), name, *expected.shape, torch.device("cpu"))
        # The only difference is that the scales were rounded to float16.
        torch.testing.assert_close(
            formats.examine(layer).read().dense(), expected, rtol=1e-3, atol=1e-7
        )
