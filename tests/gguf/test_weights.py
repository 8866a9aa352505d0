"""A GGUF file's weights are those that the gguf package reads, each back in its place."""

import json

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from headrace_kernels import runtime
from headrace_kernels.gemm.packing import Packed, pack, packed_bytes
from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats.gguf import BLOCK_TYPES
from headrace_workers.checkpoint.formats.layer import StoredLayer
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.checkpoint.store import Blocks, Stored, TensorStore
from headrace_workers.model.weights import Loader
from headrace_workers.startup.planning import read_blueprint
from tests.checkpoint.test_made_by_transformers import DEVICES
from tests.gguf.support import MODELS, SMALL, edited, expanding, loaded, logprobs, quantizing
from tests.kernels.emulator import EmulatedGpu

EXPECTED = json.loads((MODELS / "logprobs.json").read_text())
MIXED = quantizing(Type.Q5_1, Type.Q8_0, Type.Q4_1, Type.MXFP4, Type.Q5_0, Type.Q4_0)


def random_layer(name, outputs=64, inputs=1024):
    """No byte is one that would end a float16 that is not finite, or be a vast power of two."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    allowed = [byte for byte in range(256) if byte & 0x7C != 0x7C]
    rows = np.random.default_rng(0).choice(allowed, (outputs, inputs // weights * size))
    rows = rows.astype(np.uint8)
    if name == "MXFP4":
        rows[:, ::size] = 120 + rows[:, ::size] % 16
    stored = Stored(torch.uint8, (outputs, inputs), lambda: torch.from_numpy(rows), Blocks(name))
    tensors = Inventory(TensorStore({"layer.weight": stored}), Naming())
    layer = StoredLayer(tensors, Config({}, ""), "layer", outputs, inputs, torch.device("cpu"))
    return rows, formats.examine(layer)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_type_is_read_as_the_gguf_package_reads_it(name):
    rows, reading = random_layer(name)
    expected = torch.from_numpy(gguf.dequantize(rows, Type[name]))
    torch.testing.assert_close(reading.read().dense(), expected, rtol=0, atol=0)
    assert reading.block == (1, gguf.GGML_QUANT_SIZES[Type[name]][0])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_type_stays_near_its_size_when_packed(name):
    rows, reading = random_layer(name)
    size = pack(reading.read(), torch.float16).nbytes
    assert size == packed_bytes(reading.kind, 64, 1024, reading.groups)
    assert size <= (1.53 if name == "Q2_K" else 1.18) * rows.nbytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_converted_model_matches_transformers(name, device):
    found = logprobs(MODELS / f"{name}.gguf", device)
    assert found == pytest.approx(EXPECTED[name], abs=1e-3 if device == "cpu" else 0.1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_of_mixed_types_matches_its_own_expansion(name, device, tmp_path):
    mixed = edited(MODELS / f"{name}.gguf", tmp_path / "mixed.gguf", tensors=MIXED)
    expected = logprobs(edited(mixed, tmp_path / "expanded.gguf", tensors=expanding))
    assert logprobs(mixed, device) == pytest.approx(expected, abs=1e-3 if device == "cpu" else 0.1)


def test_on_a_gpu_the_embeddings_and_a_tied_head_are_one_packed_copy(tmp_path, monkeypatch):
    mixed = edited(MODELS / "gemma4.gguf", tmp_path / "mixed.gguf", tensors=MIXED)
    checkpoint = open_checkpoint(str(mixed))
    blueprint, gpu = read_blueprint(checkpoint.config), EmulatedGpu(tmp_path)
    monkeypatch.setattr(runtime, "gpu_of", lambda tensor: gpu)
    loader = Loader(checkpoint, blueprint.naming, None, torch.device("cpu"), torch.float16, int)
    model = blueprint.build(loader, 64)
    assert isinstance(model._embedding.table, Packed)
    assert isinstance(model._layer_embeddings.table, Packed)
    assert model._embedding.head.segments[0].weight is model._embedding.table

    hidden = torch.randn(3, 64).half()
    logits = model._embedding.head.in_float32(hidden)
    expected = hidden.float() @ model._embedding.embed(torch.arange(512).int()).T / 64**0.5
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_a_split_file_is_the_same_model_by_any_of_its_parts(tmp_path):
    edited(SMALL, tmp_path / "model.gguf", split_max_tensors=15)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    whole = loaded(SMALL).fingerprint
    assert {loaded(path).fingerprint for path in (tmp_path, parts[0], parts[2])} == {whole}


def test_each_quantization_has_its_own_fingerprint(tmp_path):
    copies = [
        edited(SMALL, tmp_path / f"{kind.name}.gguf", tensors=quantizing(kind))
        for kind in (Type.Q4_0, Type.Q8_0)
    ]
    assert len({loaded(path).fingerprint for path in (SMALL, *copies)}) == 3
