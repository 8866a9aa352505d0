"""NF4, FP4 and int8, as bitsandbytes writes them.

4-bit: `weight` is the matrix flattened by rows, two codes to a byte, high nibble first. Element i
is `quant_map[code] * absmax[i // blocksize]`. With double quantization, `absmax` holds codes too.
int8: row n is `weight[n] * SCB[n] / 127`.
"""

import json
import math

import torch

from headrace_kernels.gemm.quantized import Kind, Quantized
from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats.layer import (
    FLOATS,
    Reading,
    StoredLayer,
    TensorProblem,
    unpack,
)

_USUAL_BLOCK = 64


def examine_4bit(layer: StoredLayer) -> Reading:
    name = "fp4" if layer.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    state_part, elements = f"weight.quant_state.bitsandbytes__{name}", layer.outputs * layer.inputs
    weight, absmax, _, _ = layer.need("weight", "weight.absmax", "weight.quant_map", state_part)
    layer.expect("weight.quant_map", FLOATS, 16)
    nested = absmax.dtype == torch.uint8
    if nested:
        layer.need("weight.nested_absmax", "weight.nested_quant_map")
    stored_bytes = math.prod(weight.shape) * (weight.dtype.itemsize if weight.dtype else 0)
    if stored_bytes != -(-elements // 2):
        raise TensorProblem(
            f"{layer.name}.weight holds {2 * stored_bytes} codes, but config.json implies "
            f"{layer.outputs} x {layer.inputs}"
        )
    block = 2 ** round(math.log2(elements / max(math.prod(absmax.shape), 1)))
    size = math.gcd(block, layer.inputs)  # blocks may run on from one row into the next

    def read() -> Quantized:
        state = _state(layer, state_part, block)
        scales = layer.load("weight.absmax").flatten()
        if nested:
            outer = layer.load("weight.nested_absmax").repeat_interleave(
                state.size("nested_blocksize")
            )
            scales = layer.load("weight.nested_quant_map")[scales.int()] * outer[: len(scales)]
            scales = scales + state.get(float, "nested_offset", default=0.0)
        scales = scales.float().repeat_interleave(block // size)[: elements // size]
        scales = scales.view(layer.outputs, -1)
        codes = unpack(layer.load("weight").view(1, -1), 4, 2 * stored_bytes).view(-1, 2).flip(1)
        return Quantized(
            Kind.CODEBOOK,
            codes.flatten()[:elements].view(layer.outputs, layer.inputs),
            scales,
            torch.zeros_like(scales).byte(),
            layer.consecutive_groups(size),
            codebook=tuple(layer.load("weight.quant_map").tolist()),
        )

    detail = f"{name}, groups of {size}"
    whole = layer.outputs, layer.inputs  # its state describes the one flattened matrix
    return Reading("bitsandbytes", detail, Kind.CODEBOOK, layer.inputs // size, read, size, whole)


def _state(layer: StoredLayer, part: str, block: int) -> Config:
    name = f"{layer.name}.{part}"
    try:
        state = Config(dict(json.loads(layer.load(part).cpu().numpy().tobytes())), name)
    except (ValueError, TypeError) as error:
        raise TensorProblem(f"{name} is not a JSON object ({error})") from error
    found = state.values.get("shape"), state.size("blocksize", default=_USUAL_BLOCK)
    if found != ([layer.outputs, layer.inputs], block):
        raise TensorProblem(
            f"{name} gives shape {found[0]} in blocks of {found[1]}, but config.json and the "
            f"scales imply {[layer.outputs, layer.inputs]} in blocks of {block}"
        )
    return state


def examine_int8(layer: StoredLayer) -> Reading:
    layer.expect("weight", (torch.int8,), layer.outputs, layer.inputs)
    layer.expect("SCB", FLOATS, layer.outputs)
    has_tiling = layer.find("weight_format") is not None

    def read() -> Quantized:
        tiling = int(layer.load("weight_format")) if has_tiling else 0
        if tiling:
            raise TensorProblem(
                f"{layer.name}.weight_format is {tiling}, a layout for one kind of GPU; only 0, "
                "plain rows, can be read"
            )
        scales = layer.load("SCB").float()[:, None] / 127
        codes = layer.load("weight").view(torch.uint8) + 128
        zeros = torch.full_like(scales, 128).byte()
        return Quantized(Kind.INT8, codes, scales, zeros, layer.consecutive_groups(layer.inputs))

    return Reading("bitsandbytes", "int8, one scale an output", Kind.INT8, 1, read, layer.inputs)
