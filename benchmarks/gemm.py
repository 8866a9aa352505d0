"""Time one Llama-3.1-8B layer's four gemms on the GPU, for each layout and row count.

A figure is the median replay of a CUDA graph over eight layers' distinct weights, so the L2 cache
is no help. Bandwidth counts the packed codes and scales, or the halves of `dense`.

    python -m benchmarks.gemm [--layouts int4,nf4] [--rows 1,8,32]
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace

import torch

from headrace_kernels.gemm.gemm import dense_gemm, gemm
from headrace_kernels.gemm.packing import Packed, pack
from headrace_kernels.gemm.quantized import Quantized
from headrace_workers.checkpoint.formats.gguf import BLOCK_TYPES, BlockType
from headrace_workers.checkpoint.quantize import MODES, Mode, quantize

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # (outputs, inputs)
LAYOUTS = MODES | {"gptq": replace(MODES["int4"], group=128), "dense": None}
LAYOUTS |= {name.lower(): BLOCK_TYPES[name] for name in ("Q4_K", "Q5_K", "Q6_K")}
LAYERS = 8


def replay_us(work: Callable[[], None]) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def random_blocks(own: BlockType, outputs: int, inputs: int) -> Quantized:
    """Scales are replaced, since some would be NaN."""
    size = (outputs, inputs // own.weights * sum(own.sizes))
    rows = torch.randint(256, size, dtype=torch.uint8, device="cuda")
    weight = own.quantized(rows, torch.arange(inputs, device="cuda") // own.group)
    scales = torch.rand_like(weight.scales) / 2**own.kind.bits
    return replace(weight, scales=scales, offsets=-8 * scales if own.kind.has_offsets else None)


def random_layers(
    mode: Mode | BlockType | None, dtype: torch.dtype
) -> list[Packed] | list[torch.Tensor]:
    device = torch.device("cuda")
    if mode is None:
        return [torch.randn(shape, dtype=dtype, device=device) for shape in SHAPES * LAYERS]
    if isinstance(mode, BlockType):
        return [pack(random_blocks(mode, *shape), dtype) for shape in SHAPES * LAYERS]
    made = (quantize(torch.randn(shape, device=device), mode, device) for shape in SHAPES)
    one = [pack(replace(w, scales=w.scales.to(dtype).float()), dtype) for w in made]  # as stored
    return [replace(w, codes=w.codes.clone(), scales=w.scales.clone()) for w in one * LAYERS]


def layer_us(weights: list[Packed] | list[torch.Tensor], rows: int, dtype: torch.dtype) -> float:
    xs = {n: torch.randn(rows, n, dtype=dtype, device="cuda") for _, n in SHAPES}
    outs = {n: torch.empty(rows, n, dtype=dtype, device="cuda") for n, _ in SHAPES}

    def work() -> None:
        for weight, (outputs, inputs) in zip(weights, SHAPES * LAYERS, strict=True):
            if isinstance(weight, Packed):
                gemm(xs[inputs], weight, None, outs[outputs])
            else:
                dense_gemm(xs[inputs], weight, None, outs[outputs])

    return replay_us(work) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layouts", default=",".join(LAYOUTS))
    parser.add_argument("--rows", default="1,8,16,32,64,128,256,512,2048")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    for name in args.layouts.split(","):
        weights = random_layers(LAYOUTS[name], dtype)
        layer_bytes = sum(weight.nbytes for weight in weights) / LAYERS
        for rows in map(int, args.rows.split(",")):
            us = layer_us(weights, rows, dtype)
            print(
                f"{name:5} {rows:5} rows {us:8.1f} us {layer_bytes / us / 1e6:5.2f} TB/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
