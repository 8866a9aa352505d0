"""The models that tests run, and ways to run them without a server."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
TINY = CHECKPOINTS / "gptq-4bit-default-filename"
DENSE = CHECKPOINTS / "qwen2-bias"
WINDOWED = CHECKPOINTS / "mistral-sliding-window"
HYBRID = CHECKPOINTS / "qwen3_5-bf16"
MIXTURE = CHECKPOINTS / "gpt_oss-mxfp4"  # every other layer has a window, too
GEMMA = CHECKPOINTS / "gemma4-e"
LONGROPE = CHECKPOINTS / "phi3-longrope"

# A folder with more checkpoints and the conformance suite, which are too large to commit.
SHARED = Path(path) if (path := os.environ.get("HEADRACE_TEST_SHARED")) else None
GGUF_REFERENCES = sorted((SHARED / "gguf").glob("*/")) if SHARED else []


def reference_checkpoints():
    folders = [CHECKPOINTS, *([SHARED / "checkpoints", SHARED / "families"] if SHARED else [])]
    found = {path.parent.name: path.parent for f in folders for path in f.glob("*/config.json")}
    return [found[name] for name in sorted(found)]


@cache
def downloaded(name):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def run(engine, *requests):
    """Each request's outputs, in the order of the requests."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for output in engine.step():
            outputs[output.id].append(output)
    return list(outputs.values())


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def generate(engine, prompts, max_tokens, **fields):
    requests = (Request(str(i), p, max_tokens, **fields) for i, p in enumerate(prompts))
    return [tokens_of(outputs) for outputs in run(engine, *requests)]


def edited_copy(source, target, tensors=None, **settings):
    """A checkpoint with changes to its config, and with `tensors` applied to its weights."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text()) | settings
    (target / "config.json").write_text(json.dumps(config))
    if tensors:
        from safetensors.torch import load_file, save_file

        (path,) = target.glob("*.safetensors")
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        tensors(weights)
        save_file(weights, path)
    return target


def small_engine(folder, **options):
    from headrace_workers.startup.loading import load_engine

    chosen = {"device": "cpu", "cache_tokens": 1024, "max_sequences": 8, "speculate": False}
    chosen |= options
    return load_engine(FolderCheckpoint(folder), EngineOptions(**chosen)).engine


def reference_greedy(model, prompt, count):
    """What transformers' own model says next, one whole forward pass a token."""
    import torch

    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(
                int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())
            )
    return tokens[len(prompt) :]
