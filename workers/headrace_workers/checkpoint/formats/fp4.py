"""The 4-bit floats, MXFP4 and NVFP4, as compressed-tensors and Model Optimizer write them.

weight_packed or weight  uint8 [outputs, inputs / 2]  e2m1 codes, low nibble first
weight_scale             MXFP4: uint8 [outputs, inputs / 32], where s means 2^(s - 127)
                         NVFP4: float8_e4m3fn [outputs, inputs / 16]
weight_scale_2           NVFP4 from Model Optimizer: one more scale, which multiplies
weight_global_scale      NVFP4 from compressed-tensors: the same, but it divides
"""

import math

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.formats.layer import FLOATS, Reading, StoredLayer, unpack


def examine(layer: StoredLayer) -> Reading:
    from_modelopt = not layer.has("weight_packed")
    part = "weight" if from_modelopt else "weight_packed"
    layer.expect(part, (torch.uint8,), layer.outputs, layer.inputs // 2)
    is_mx = layer.need("weight_scale")[0].dtype == torch.uint8
    size, scale_type = (32, torch.uint8) if is_mx else (16, torch.float8_e4m3fn)
    count = -(-layer.inputs // size)
    layer.expect("weight_scale", (scale_type,), layer.outputs, count)
    second = "weight_scale_2" if from_modelopt else "weight_global_scale"
    if not is_mx:
        shape = layer.need(second)[0].shape
        layer.expect(second, FLOATS, *(shape if math.prod(shape) == 1 else (layer.outputs, 1)))

    def read() -> Quantized:
        scales = layer.load("weight_scale").float()
        output_scales = scales.new_ones(layer.outputs, 1)
        if is_mx:
            scales = torch.exp2(scales - 127)
        elif from_modelopt:
            output_scales *= layer.load(second)
        else:
            output_scales /= layer.load(second)
        return Quantized(
            Kind.FP4,
            unpack(layer.load(part), 4, layer.inputs),
            scales,
            torch.zeros_like(scales, dtype=torch.uint8),
            layer.consecutive_groups(size),
            output_scales=output_scales,
        )

    name = "mxfp4" if is_mx else "nvfp4"
    return Reading(name, f"groups of {size}", Kind.FP4, count, read, size, block=(1, size))
