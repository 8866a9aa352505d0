"""The GPU engine's logits against transformers in float32, on the 8B checkpoint cut to 4 layers.

python -m benchmarks.accuracy
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.engine.sampler import Sampler
from headrace_workers.startup.loading import load_engine


def reference_model(folder: Path) -> torch.nn.Module:
    """Dequantized here, without Headrace's reader. The checkpoint's zero point is always 8."""
    stored = {
        k: v for path in folder.glob("*.safetensors") for k, v in load_file(path, "cuda").items()
    }
    weights = {name: tensor.float() for name, tensor in stored.items() if name.endswith(".weight")}
    for layer in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        nibbles = [stored[f"{layer}.qweight"] >> 4 * i & 15 for i in range(8)]
        codes = torch.stack(nibbles, 1).flatten(0, 1)
        scales = stored[f"{layer}.scales"].float()[stored[f"{layer}.g_idx"]]
        weights[f"{layer}.weight"] = ((codes - 8) * scales).T
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(weights)
    return model.eval()


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


@torch.no_grad()
def main(folder: Path) -> None:
    subprocess.run(
        [sys.executable, Path(__file__).with_name("make_checkpoint.py"), folder, "--layers", "4"],
        check=True,
    )
    engine, reference = (
        load_engine(FolderCheckpoint(folder), EngineOptions(cache_tokens=131_072)).engine,
        reference_model(folder),
    )
    seen, draw = [], Sampler.draw

    def watching(self, logits, chunks):
        seen.extend(
            (chunk.sequence, chunk.end, row)
            for chunk, row in zip(chunks, logits.clone(), strict=True)
        )
        return draw(self, logits, chunks)

    Sampler.draw = watching
    for count, common, extra in ((1, 0, 0), (32, 0, 0), (256, 0, 0), (32, 640, 0), (32, 0, 5000)):
        prefix = random_tokens(common)
        prompts = [prefix + random_tokens(random.randint(20, 300)) for _ in range(count)]
        prompts[-1] += random_tokens(extra)
        for number, prompt in enumerate(prompts):
            engine.add(Request(str(number), prompt, 8))
        seen.clear()
        while engine.busy:
            engine.step()
        tables = {
            s: reference(torch.tensor([s.tokens[:-1].tolist()]).cuda(), logits_to_keep=8).logits[0]
            for s in {s for s, _, _ in seen}
        }
        pairs = [(row, tables[s][end - len(s.request.prompt)]) for s, end, row in seen]
        worst = max(float((found - expected).norm() / expected.norm()) for found, expected in pairs)
        print(
            f"{count:3} sequences, {common:3} tokens in common, one longer by {extra:4}: "
            f"worst relative error {worst:.4f} in {len(pairs)} rows"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
