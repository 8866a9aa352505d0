"""What LoRA adapters cost on the GPU.

    python -m benchmarks.lora serve SCRATCH_FOLDER [--model llama-8b-gptq] [--workloads c32]
    python -m benchmarks.lora layer [--rows 32,512,8192] [--tilings 8,4,16,4 4,4,16,4]

`serve` runs `load.py` on the base of a server without adapters; and on the base, one adapter and
all the adapters of a server that has eight. They are random, of rank 16, and on every projection.
`layer` times one Llama-3.1-8B layer's four gemms with and without those, as `gemm.py` does.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.gemm import LAYERS, LAYOUTS, random_layers, replay_us
from benchmarks.serving import run, write_if_absent
from harness.cluster import Cluster, Gateway
from headrace_kernels.gemm.gemm import gemm
from headrace_kernels.lora.lora import TILINGS, LoraStack, LoraTiling
from headrace_kernels.lora.tiles import AdapterTiles, tile_words

ADAPTERS, RANK = 8, 16
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def projections(config: dict[str, int]) -> list[tuple[int, dict[str, int]]]:
    """The inputs of each of a Llama layer's gemms, and the outputs of its modules."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return [
        (width, {"self_attn.q_proj": width, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
        (width, {"self_attn.o_proj": width}),
        (width, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
        (inner, {"mlp.down_proj": width}),
    ]


def random_pair(inputs: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(RANK, inputs).half() / inputs**0.5, torch.randn(outputs, RANK).half() / 100


def write_adapter(model: Path, folder: Path) -> None:
    config, tensors = json.loads((model / "config.json").read_text()), {}
    for layer in range(config["num_hidden_layers"]):
        for inputs, modules in projections(config):
            for module, outputs in modules.items():
                name = f"base_model.model.model.layers.{layer}.{module}"
                a, b = random_pair(inputs, outputs)
                tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def tokens_s(gateway: Gateway, names: list[str], workload: str) -> float:
    return run(gateway, ",".join(names), workload)["tokens_s"]


def serve(args: argparse.Namespace) -> None:
    model, names = args.folder / args.model, [f"adapter-{n}" for n in range(ADAPTERS)]
    write_if_absent(args.model, model)
    for name in names:
        write_adapter(model, args.folder / name)
    workloads, flags = args.workloads.split(","), [model, "--served-model-name", "base"]
    with Cluster(None) as cluster:
        gateway = cluster.serve(*flags, key=None)
        plain = {workload: tokens_s(gateway, ["base"], workload) for workload in workloads}
    print(f"Without adapters: {plain}", flush=True)
    with Cluster(None) as cluster:
        flags += [f"--lora={name}={args.folder / name}" for name in names]
        gateway = cluster.serve(*flags, key=None)
        print("Start-up with adapters:", gateway.workers()[0]["phase_seconds"], flush=True)
        for workload in workloads:
            for case, used in {"base": ["base"], "one": names[:1], "eight": names}.items():
                found = tokens_s(gateway, used, workload)
                share = found / plain[workload]
                print(f"{workload:8} {case:6} {found:8.0f} tokens/s {share:6.1%}", flush=True)


def layer(args: argparse.Namespace) -> None:
    weights, like = random_layers(LAYOUTS["gptq"], torch.half), torch.empty(0).half().cuda()
    stacks = []
    for inputs, modules in projections(LLAMA) * LAYERS:
        stacks.append(LoraStack(ADAPTERS, RANK, inputs, list(modules.values()), like))
        for slot in range(ADAPTERS):
            stacks[-1].write(slot, [random_pair(inputs, outputs) for outputs in modules.values()])

    def layer_us(rows: int, tiles: AdapterTiles | None) -> float:
        xs = [like.new_empty(rows, weight.inputs).normal_() for weight in weights[:4]]
        outs = [like.new_empty(rows, weight.outputs) for weight in weights[:4]]

        def work() -> None:
            for weight, stack, x, out in zip(
                weights, stacks, xs * LAYERS, outs * LAYERS, strict=True
            ):
                shrunk = stack.shrink(x, tiles) if tiles else None
                gemm(x, weight, None, out)
                if tiles:
                    stack.expand(shrunk, tiles, out)

        return replay_us(work) / LAYERS

    usual = dict(TILINGS)
    for rows in map(int, args.rows.split(",")):
        sequences = min(rows, 32)
        runs = [(number % ADAPTERS, rows // sequences) for number in range(sequences)]
        words = torch.tensor(tile_words(runs, rows, ADAPTERS), dtype=torch.int32, device="cuda")
        tiles, plain_us = AdapterTiles(words, rows), layer_us(rows, None)
        others = [LoraTiling(*map(int, given.split(","))) for given in args.tilings]
        for tiling in (usual[tiles.tile_rows], *others):
            TILINGS[tiles.tile_rows] = tiling
            more_us = layer_us(rows, tiles) - plain_us
            print(f"{rows:5} rows {plain_us:7.1f} us + {more_us:6.1f} us with {tiling}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    serving, timing = commands.add_parser("serve"), commands.add_parser("layer")
    serving.add_argument("folder", type=Path)
    serving.add_argument("--model", default="llama-8b-gptq")
    serving.add_argument("--workloads", default="c32")
    serving.set_defaults(run=serve)
    timing.add_argument("--rows", default="1,32,128,512,8192")
    timing.add_argument("--tilings", nargs="*", default=[], help="the fields of a LoraTiling")
    timing.set_defaults(run=layer)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
