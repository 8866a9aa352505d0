"""When a model takes images, and what its tower adds to the plan."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.model.weights import Loader
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.planning import make_plan, read_blueprint
from headrace_workers.startup.vision import TOWER_NAMING, TowerPlan
from tests.images.support import QWEN_PROCESSOR, picture, seeing_gemma, seeing_qwen, with_processor
from tests.support.models import DENSE, HYBRID, edited_copy, reference_checkpoints


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return seeing_qwen(tmp_path_factory.mktemp("qwen"))


def plan_of(folder, free_bytes=10**10, **options):
    checkpoint = FolderCheckpoint(folder)
    cpu = Hardware(torch.device("cpu"), "the CPU", None, free_bytes, free_bytes)
    blueprint, chosen = read_blueprint(checkpoint.config), EngineOptions(dtype="float32", **options)
    return make_plan(checkpoint, checkpoint.tensors, blueprint, cpu, chosen)


def without(piece):
    def remove(tensors):
        for name in [name for name in tensors if piece in name]:
            del tensors[name]

    return remove


def test_the_tower_is_in_the_memory_plan(qwen):
    sizes = {"cache_tokens": 256, "max_sequences": 8, "step_tokens": 64, "speculate": False}
    seeing, blind = (plan_of(qwen, language_model_only=f, **sizes).memory for f in (False, True))
    stored = load_file(qwen / "model.safetensors")
    values = sum(tensor.numel() for name, tensor in stored.items() if ".visual." in name)
    assert seeing.weight_bytes - blind.weight_bytes == 4 * values
    assert seeing.scratch_bytes > blind.scratch_bytes

    needed = blind.weight_bytes + blind.scratch_bytes + blind.cache_bytes
    with pytest.raises(StartupError, match="--language-model-only would fit"):
        plan_of(qwen, needed, **sizes)


def test_each_reason_for_text_alone_is_given(qwen, tmp_path, caplog):
    assert "text alone" in plan_of(DENSE).vision.reason
    assert "--language-model-only" in plan_of(qwen, language_model_only=True).vision.reason
    assert "preprocessor_config.json" in plan_of(HYBRID).vision.reason
    assert "lacks" in plan_of(edited_copy(qwen, tmp_path / "a", without("visual"))).vision.reason
    assert "log" in plan_of(edited_copy(qwen, tmp_path / "b", without("merger.norm"))).vision.reason
    assert "model.visual.merger.norm.weight is missing" in caplog.text


def test_text_alone_does_not_import_transformers(qwen):
    code = f"""
import sys, pathlib
from tests.support.models import small_engine
small_engine(pathlib.Path({str(qwen)!r}), language_model_only=True)
sys.exit("transformers" in sys.modules or "PIL" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_published_layout_of_a_tower_is_read():
    for folder in reference_checkpoints():
        if list(folder.glob("*processor_config.json")):
            assert isinstance(plan_of(folder).vision, TowerPlan), folder


def test_the_operator_chooses_how_large_images_may_be(tmp_path, caplog):
    def max_tokens(folder, **settings):
        return plan_of(folder, processor_settings=json.dumps(settings)).vision.processor.max_tokens

    as_published = QWEN_PROCESSOR | {"size": {"shortest_edge": 65536, "longest_edge": 1 << 24}}
    qwen = with_processor(HYBRID, tmp_path / "qwen", as_published)
    assert max_tokens(qwen) == 4096
    assert max_tokens(qwen, max_pixels=1 << 23) == 8192
    assert max_tokens(seeing_gemma(tmp_path / "gemma"), max_soft_tokens=560, fps=2) == 560
    assert "have no effect: fps" in caplog.text


def test_a_quantized_tower_is_expanded(qwen, tmp_path):
    def in_fp8(tensors):
        for name in [n for n in tensors if ".visual." in n and n.endswith("fc1.weight")]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor([1 / 64])

    def embeddings(folder):
        plan = plan_of(folder)
        loader = Loader(
            plan.checkpoint, TOWER_NAMING, None, plan.hardware.device, plan.dtype, lambda _: None
        )
        return plan.vision.build(loader).embed(plan.vision.processor.resized(picture(0), b""))

    exact, rough = embeddings(qwen), embeddings(edited_copy(qwen, tmp_path, in_fp8))
    assert 0 < (rough - exact).norm() / exact.norm() < 0.1
