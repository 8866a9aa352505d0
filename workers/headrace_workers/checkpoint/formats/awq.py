"""AWQ's GEMM layout, as autoawq writes it.

qweight  int32 [inputs, outputs / 8]  a word's nibbles are outputs 0, 2, 4, 6, 1, 3, 5, 7
qzeros   int32 [groups, outputs / 8]  in the same order
scales   [groups, outputs]
"""

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.formats.layer import (
    FLOATS,
    Reading,
    StoredLayer,
    size_along,
    unpack,
)

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def examine(layer: StoredLayer) -> Reading:
    count = size_along(layer.need("qweight", "qzeros", "scales")[2], 0)
    layer.expect("qweight", (torch.int32,), layer.inputs, layer.outputs // 8)
    layer.expect("qzeros", (torch.int32,), count, layer.outputs // 8)
    layer.expect("scales", FLOATS, count, layer.outputs)
    size = layer.group_size(count, layer.settings.get(int, "group_size", default=None))

    def by_output(part: str) -> torch.Tensor:
        nibbles: torch.Tensor = unpack(layer.load(part), 4, layer.outputs).unflatten(1, (-1, 8))
        return nibbles[..., _NIBBLE_OF_OUTPUT].flatten(1).T

    def read() -> Quantized:
        scales, groups = layer.load("scales").T.float(), layer.consecutive_groups(size)
        return Quantized(Kind.INT4, by_output("qweight"), scales, by_output("qzeros"), groups)

    return Reading("awq", f"4-bit, groups of {size}", Kind.INT4, count, read, size, block=(8, 1))
