"""Serve random weights in the shapes of models that are known for not starting elsewhere.

Needs a GPU with 40 GB, and 30 GB of disk. Prints each worker's memory and speed.

    python -m benchmarks.large_models [--models falcon-7b,...]
"""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.make_model import DEVICE, normal, write_tokenizer
from harness.cluster import HEADRACE, Cluster
from headrace_workers.checkpoint.config import Config
from headrace_workers.model.linear import Linear, Projection
from headrace_workers.startup.planning import read_blueprint

GROUP = 128


@dataclass(frozen=True)
class Case:
    stored: str  # dense, gptq or awq
    flags: str
    config: dict[str, object]
    whole_layers: int = 0  # of the real model, which `doctor` then plans


def shape(
    kind: str, layers: int, width: int, heads: int, vocab: int, **rest: object
) -> dict[str, object]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": kind, "vocab_size": vocab, "torch_dtype": "float16"} | sizes | rest


CASES = {
    "starcoder2-3b": Case(
        "dense",
        "--sharded false --quantize bitsandbytes-fp4",
        shape(
            "starcoder2",
            30,
            3072,
            24,
            49152,
            num_key_value_heads=2,
            intermediate_size=12288,
            sliding_window=4096,
            max_position_embeddings=16384,
        ),
    ),
    "llama-2-13b": Case(
        "awq",
        "--quantize awq",
        shape("llama", 40, 5120, 40, 32000, intermediate_size=13824, max_position_embeddings=4096),
    ),
    "falcon-7b": Case("gptq", "--quantize gptq", shape("falcon", 32, 4544, 71, 65024)),
    "qwen2.5-7b": Case(
        "gptq",
        "",
        shape("qwen2", 28, 3584, 28, 152064, num_key_value_heads=4, intermediate_size=18944),
    ),
    "falcon-40b": Case(
        "dense",
        "--quantize bitsandbytes --max-input-length 1024 --max-total-tokens 2048 "
        "--max-batch-prefill-tokens 1024",
        shape(
            "falcon",
            16,
            8192,
            128,
            65024,
            new_decoder_architecture=True,
            num_kv_heads=8,
            torch_dtype="bfloat16",
        ),
        whole_layers=60,
    ),
}


class RandomWeights:
    """Writes a file for each tensor that a model asks for. When `hollow`, the files are sparse."""

    device = torch.device("meta")

    def __init__(self, folder: Path, stored: str, hollow: bool) -> None:
        self._folder, self._stored, self._hollow = folder, stored, hollow

    def has(self, name: str) -> bool:
        return False

    def shared(self, embedding: str, head: str) -> str:
        return embedding

    def own_inputs(self, *_: object) -> None:
        return None

    def table(self, name: str, rows: int, width: int, **_: object) -> torch.Tensor:
        return self.tensor(f"{name}.weight", rows, width)

    def tensor(self, name: str, *size: int, **_: object) -> torch.Tensor:
        path = self._folder / f"{name}.safetensors"
        if self._hollow:
            length = 2 * math.prod(size)
            header = json.dumps(
                {name: {"dtype": "F16", "shape": size, "data_offsets": [0, length]}}
            ).encode()
            with path.open("wb") as file:
                file.truncate(file.write(len(header).to_bytes(8, "little") + header) + length)
        elif len(size) == 2:
            save_file({name: normal(*size).half().cpu()}, path)
        else:
            save_file({name: torch.full(size, float(name.endswith("weight"))).half()}, path)
        return torch.empty(size, device="meta")

    def linear(self, projection: Projection) -> Linear:
        # Layers that share an input get the same act-order from GPTQ, as they have one Hessian.
        groups = (torch.randperm(projection.inputs) // GROUP).int()
        for name, outputs in projection.layers.items():
            if projection.needs_bias:
                self.tensor(f"{name}.bias", outputs)
            if self._stored == "dense" or projection.exact:
                self.tensor(f"{name}.weight", outputs, projection.inputs)
            else:
                parts = self._quantized(outputs, projection.inputs, groups)
                save_file(
                    {f"{name}.{k}": v.cpu() for k, v in parts.items()},
                    self._folder / f"{name}.safetensors",
                )
        return Linear([])

    def _quantized(self, outputs: int, inputs: int, g_idx: torch.Tensor) -> dict[str, torch.Tensor]:
        def words(*size: int) -> torch.Tensor:
            return torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=DEVICE)

        groups = -(-inputs // GROUP)
        shared = {
            "qzeros": words(groups, outputs // 8),
            "scales": torch.full((groups, outputs), 0.002).half(),
        }
        if self._stored == "awq":
            return shared | {"qweight": words(inputs, outputs // 8)}
        return shared | {
            "qweight": words(inputs // 8, outputs),
            "g_idx": g_idx,
        }


def write(folder: Path, config: dict[str, object], stored: str, hollow: bool = False) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])
    read_blueprint(Config(config, "config")).build(RandomWeights(folder, stored, hollow), 1)
    torch.cuda.empty_cache()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default=",".join(CASES))
    for name in parser.parse_args().models.split(","):
        case = CASES[name]
        with Cluster(None) as cluster:
            folder = write(cluster.folder / name, case.config, case.stored)
            gateway = cluster.serve("--model-id", folder, *case.flags.split(), key=None)
            body = {
                "model": str(folder),
                "prompt": list(range(1000, 2000)),
                "max_tokens": 32,
                "n": 4,
            }
            usage = (
                gateway.http.post("/v1/completions", json=body | {"ignore_eos": True})
                .raise_for_status()
                .json()["usage"]
            )
            print(f"{name}: {usage['completion_tokens']} tokens generated")
            lines = gateway.process.log.splitlines()
            print(
                *(line for line in lines if " GB" in line or " serves " in line),
                sep="\n",
                flush=True,
            )
            load = [sys.executable, "-m", "benchmarks.load", "--workloads", "c1", "--model", folder]
            subprocess.run([*load, "--base-url", f"{gateway.url}/v1"], check=True)
            if case.whole_layers:
                gateway.process.terminate()
                gateway.process.wait()
                config = case.config | {"num_hidden_layers": case.whole_layers}
                whole = write(cluster.folder / "whole", config, case.stored, hollow=True)
                subprocess.run([*HEADRACE, "doctor", whole, *case.flags.split()], check=True)


if __name__ == "__main__":
    main()
