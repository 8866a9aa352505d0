"""The models that tests run, and ways to run them without a server."""

import os
from functools import cache
from pathlib import Path

from headrace_workers.engine.interface import Request

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
TINY = CHECKPOINTS / "gptq-4bit-default-filename"

# A folder with more checkpoints and the conformance suite, which are too large to commit.
SHARED = Path(path) if (path := os.environ.get("HEADRACE_TEST_SHARED")) else None


def reference_checkpoints():
    folders = [CHECKPOINTS, *([SHARED / "checkpoints"] if SHARED else [])]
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
