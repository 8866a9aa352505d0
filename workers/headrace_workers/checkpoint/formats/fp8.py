"""FP8 weights, as compressed-tensors, Model Optimizer and `quant_method: fp8` write them.

    weight        float8_e4m3fn [outputs, inputs]
    weight_scale  one for the tensor, for each output, or for each block

The scales may be named `weight_scale_inv`; they multiply all the same. FP8 activations take
their scales from each row's own values, so `input_scale` is not read.
"""

import math

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.formats.layer import FLOATS, Reading, StoredLayer, TensorProblem


def examine(layer: StoredLayer) -> Reading:
    part = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
    layer.expect("weight", (torch.float8_e4m3fn,), layer.outputs, layer.inputs)
    shape = layer.need(part)[0].shape
    layer.expect(part, FLOATS, *shape)
    layer.find("weight_zero_point")  # some releases of compressed-tensors store one, of zeros
    row_blocks = shape[0] if shape else 1
    count = math.prod(shape[1:])

    stated = layer.settings.get(tuple[int, int], "weight_block_size", default=(0, 0))
    heights = (stated[0], 1, 128, 64, 32, 256, -(-layer.outputs // row_blocks))
    height = next((h for h in heights if h > 0 and -(-layer.outputs // h) == row_blocks), None)
    if height is None:
        raise TensorProblem(
            f"{layer.name}.{part} has shape {list(shape)}, which does not tile the "
            f"{layer.outputs} x {layer.inputs} layer in config.json"
        )
    size = layer.group_size(count, stated[1] or 128)

    def read() -> Quantized:
        scales = layer.load(part).float().view(row_blocks, count)
        scales = scales.repeat_interleave(height, dim=0)[: layer.outputs]
        codes, zeros = layer.load("weight").view(torch.uint8), torch.zeros_like(scales).byte()
        return Quantized(Kind.FP8, codes, scales, zeros, layer.consecutive_groups(size))

    block = 1 if shape in ((), (1,)) else height, 1
    return Reading("fp8", f"groups of {size}", Kind.FP8, count, read, size, block)
