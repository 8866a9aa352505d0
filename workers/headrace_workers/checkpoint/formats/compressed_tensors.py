"""Integer weights as compressed-tensors writes them. Its floats are in `fp8.py` and `fp4.py`.

weight_packed      int32 [outputs, inputs * bits / 32]  value + 2^(bits - 1)
weight             int8 [outputs, inputs]               in its place, in W8A8 checkpoints
weight_scale       [outputs, groups]
weight_zero_point  int32 [outputs * bits / 32, groups], or int8 unpacked; only if asymmetric
weight_g_idx       int32 [inputs]; only with act-order by group
"""

import torch

from headrace_kernels.gemm.quantized import Quantized
from headrace_workers.checkpoint.formats.layer import (
    FLOATS,
    WHOLE_WORDS,
    Reading,
    StoredLayer,
    integer_kind,
    size_along,
    unpack,
    words_for,
)


def examine(layer: StoredLayer) -> Reading:
    packed = layer.has("weight_packed")
    codes, scales = layer.need("weight_packed" if packed else "weight", "weight_scale")
    layer.find("weight_shape")  # which says no more than the config
    if packed:
        bits = layer.bits("weight_packed", size_along(codes, 1), layer.inputs, (4, 8, 2))
        layer.expect("weight_packed", (torch.int32,), layer.outputs, words_for(layer.inputs, bits))
    else:
        bits = 8
        layer.expect("weight", (torch.int8,), layer.outputs, layer.inputs)
    count, middle = size_along(scales, 1), 2 ** (bits - 1)
    if scales.shape not in ((), (1,)):
        layer.expect("weight_scale", FLOATS, layer.outputs, count)
    packed_zeros = layer.has("weight_zero_point") and (
        layer.need("weight_zero_point")[0].dtype == torch.int32
    )
    if packed_zeros:
        layer.expect("weight_zero_point", (torch.int32,), words_for(layer.outputs, bits), count)
    elif layer.has("weight_zero_point"):
        layer.expect("weight_zero_point", (torch.int8,), *scales.shape)
    elif _all_asymmetric(layer):
        layer.need("weight_zero_point")
    if layer.has("weight_g_idx"):
        layer.expect("weight_g_idx", (torch.int32, torch.int64), layer.inputs)
    size = layer.group_size(count, layer.inputs // count)

    def read() -> Quantized:
        zeros = torch.full((layer.outputs, count), middle, dtype=torch.uint8, device=layer.device)
        if packed_zeros:
            zeros = unpack(layer.load("weight_zero_point").T, bits, layer.outputs).T
        elif layer.has("weight_zero_point"):
            zeros += layer.load("weight_zero_point").view(torch.uint8)
        return Quantized(
            integer_kind(bits),
            codes=unpack(layer.load("weight_packed"), bits, layer.inputs)
            if packed
            else layer.load("weight").view(torch.uint8) + middle,
            scales=layer.load("weight_scale").float().expand(layer.outputs, count),
            zeros=zeros,
            groups=layer.listed_groups("weight_g_idx", count)
            if layer.has("weight_g_idx")
            else layer.consecutive_groups(size),
        )

    detail = f"{bits}-bit, groups of {size}"
    kind, block, act_order = integer_kind(bits), (WHOLE_WORDS,) * 2, layer.has("weight_g_idx")
    return Reading("compressed-tensors", detail, kind, count, read, size, block, act_order)


def _all_asymmetric(layer: StoredLayer) -> bool:
    schemes = layer.settings.section("config_groups")
    weights = [schemes.section(name).section("weights") for name in schemes.values]
    return bool(weights) and not any(w.flag("symmetric", default=True) for w in weights)
