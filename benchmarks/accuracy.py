"""The GPU engine's logits against transformers in float32, on real shapes cut to 4 layers.

    python -m benchmarks.accuracy [--models llama-8b-gptq,qwen-27b]

The embedding is redrawn at the scale of the layers' outputs, so that it cannot hide their errors.
"""

import argparse
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import make_model
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import Engine, EngineOptions, Request
from headrace_workers.engine.sampler import Sampler
from headrace_workers.startup.loading import load_engine

ANSWER_TOKENS = 12
CASES = ((1, 0, 0), (32, 0, 0), (256, 0, 0), (32, 640, 0), (32, 0, 5000))  # count, shared, extra


def write(name: str, folder: Path) -> None:
    make_model.make(name, folder, layers=4)
    ends = {k: v.clone() for k, v in load_file(folder / "model-00001.safetensors").items()}
    next(tensor for key, tensor in ends.items() if "embed_tokens" in key).normal_()
    save_file(ends, folder / "model-00001.safetensors")


def reference_model(folder: Path) -> torch.nn.Module:
    """Dequantized here, without Headrace's readers. The zero point is always 8."""
    stored = {
        name.replace("language_model.", ""): tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path, "cuda").items()
    }
    config = AutoConfig.from_pretrained(folder).get_text_config()
    vars(config).pop("quantization_config", None)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def dense(name: str) -> torch.Tensor:
        layer = name.removesuffix(".weight")
        if name in stored:
            return stored[name]
        if f"{layer}.qweight" in stored:
            words, scales = stored[f"{layer}.qweight"].T, stored[f"{layer}.scales"].T
        else:
            words, scales = stored[f"{layer}.weight_packed"], stored[f"{layer}.weight_scale"]
        codes = torch.stack([words >> 4 * i & 15 for i in range(8)], 2).flatten(1)
        return (codes - 8) * scales.float().repeat_interleave(make_model.GROUP, 1)

    model.load_state_dict({name: dense(name) for name in model.state_dict()})
    return model.eval()


def run(engine: Engine, prompts: list[list[int]]) -> list[tuple[list[int], torch.Tensor]]:
    """Each prompt with its answer, and the logits from which that answer was drawn."""
    draw, drawn = Sampler.draw, {}

    def watching(self, logits, chunks, masks):
        for chunk, row in zip(chunks, logits.clone(), strict=True):
            drawn.setdefault(owners[chunk.slot], []).append(row)
        return draw(self, logits, chunks, masks)

    admit, owners = Sampler.admit, {}

    def noting(self, admission):
        owners[admission.slot] = tuple(admission.tokens)
        admit(self, admission)

    texts = [prompt[:] for prompt in prompts]
    with patch.object(Sampler, "draw", watching), patch.object(Sampler, "admit", noting):
        for number, prompt in enumerate(prompts):
            engine.add(Request(str(number), prompt, ANSWER_TOKENS))
        while engine.busy:
            for output in engine.step():
                texts[int(output.id)] += output.tokens
    return [(text, torch.stack(drawn[tuple(p)])) for text, p in zip(texts, prompts, strict=True)]


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


@torch.no_grad()
def measure(name: str, folder: Path) -> None:
    write(name, folder)
    engine = load_engine(
        FolderCheckpoint(folder), EngineOptions(cache_tokens=1 << 20, speculate=False)
    ).engine
    reference = reference_model(folder)
    for count, shared, extra in CASES:
        prefix = random_tokens(shared)
        prompts = [prefix + random_tokens(random.randint(20, 300)) for _ in range(count)]
        prompts[-1] += random_tokens(extra)
        errors = []
        for text, found in run(engine, prompts):
            ids = torch.tensor([text[:-1]]).cuda()
            expected = reference(ids, logits_to_keep=ANSWER_TOKENS).logits[0]
            errors += ((found - expected).norm(dim=1) / expected.norm(dim=1)).tolist()
        print(
            f"{name}: {count:3} sequences, {shared:3} tokens in common, one longer by {extra:4}: "
            f"worst relative error {max(errors):.4f} in {len(errors)} rows",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default="llama-8b-gptq,qwen-27b")
    for name in parser.parse_args().models.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))


if __name__ == "__main__":
    main()
