"""Time one layer's attention on the GPU: 32 heads of size 128 on 8 KV heads, in a paged cache.

python -m benchmarks.attention
"""

from dataclasses import replace

import torch

from benchmarks.products import LAYERS, replay_us
from headrace_kernels.attention import Scoring, attend
from headrace_kernels.paged import BLOCK_TOKENS, Heads
from tests.kernels.test_attention import scattered_batch

HEADS = Heads(32, 8, 128)
DECODE = [(1, 768), (1, 8192), (8, 768), (32, 768), (128, 768), (16, 8192)]
PREFILL = [(1, 512), (16, 512), (2, 4096)]


def layer_us(sequences: list[tuple[int, int]], common: int = 0, long_rows: int = 0) -> float:
    with torch.device("cuda"):
        batch = replace(scattered_batch(sequences, 0, long_rows), has_common=common > 0)
        batch.counts[2] = common
        caches = torch.randn(LAYERS, len(batch.blocks), *HEADS.block_shape, dtype=torch.float16)
        queries = torch.randn(len(batch.positions), HEADS.queries, HEADS.dim, dtype=torch.float16)

    def work() -> None:
        for cache in caches:
            attend(queries, cache, batch, HEADS, Scoring(HEADS.dim**-0.5))

    return replay_us(work) / LAYERS


def main() -> None:
    for count, length in DECODE:
        print(f"decode  {count:3} x {length:4} {layer_us([(length - 1, 1)] * count):7.1f} us")
    print(
        f"decode   32 x 4160 {layer_us([(4159, 1)] * 32, 248 * BLOCK_TOKENS):7.1f} us, with 3968 "
        "in common"
    )
    uneven = [(32767, 1)] + [(767, 1)] * 63
    print(f"decode   63 x  768 {layer_us(uneven, long_rows=1):7.1f} us, beside one of 32768")
    for count, length in PREFILL:
        print(f"prefill {count:3} x {length:4} {layer_us([(0, length)] * count):7.1f} us")


if __name__ == "__main__":
    main()
