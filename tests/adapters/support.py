"""Adapters that peft wrote, and ones that are made here in its format."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.startup.loading import load_engine
from tests.support.models import CHECKPOINTS, SHARED, reference_checkpoints

REFERENCE = Path(__file__).parent / "reference"
QV, GPTQ = REFERENCE / "gptq-r8-qv", CHECKPOINTS / "gptq-4bit-g128-sym"
WEIGHTS = "adapter_model.safetensors"


def references_by_base():
    """For each checkpoint, the adapters that come with the logits that peft gives."""
    folders = [REFERENCE, *([SHARED / "adapters"] if SHARED else [])]
    adapters = {path.parent.name: path.parent for f in folders for path in f.glob(f"*/{WEIGHTS}")}
    bases, found = {path.name: path for path in reference_checkpoints()}, {}
    for name in sorted(adapters):
        with safe_open(adapters[name] / "expected.safetensors", "pt") as file:
            found.setdefault(bases[file.metadata()["base"]], []).append(adapters[name])
    return found


def write_adapter(folder, shapes, rank=4):
    """`shapes` has each module's outputs and inputs. Returns what its weight gains."""
    tensors, gains = {}, {}
    for module, (outputs, inputs) in shapes.items():
        a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / 10
        stem = f"base_model.model.{module}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        gains[module] = 2 * b @ a
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return gains


def edited_adapter(target, tensors=None, **settings):
    """A copy of QV with changes to its config, and with `tensors` applied to its weights."""
    shutil.copytree(QV, target, dirs_exist_ok=True)
    config = target / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if tensors:
        weights = load_file(QV / WEIGHTS)
        tensors(weights)
        save_file(weights, target / WEIGHTS)
    return target


def engine_with(base, *adapters, **options):
    """The engine, and each adapter as a request names it."""
    chosen = {"device": "cpu", "cache_tokens": 1024, "max_sequences": 8} | options
    sources = {str(slot): str(adapter) for slot, adapter in enumerate(adapters)}
    loaded = load_engine(FolderCheckpoint(base), EngineOptions(**chosen, adapters=sources))
    slots = loaded.adapter_slots
    return loaded.engine, *(slots.load(*pair) for pair in enumerate(sources.values()))
