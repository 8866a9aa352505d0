"""Recognising each linear layer's format from its own tensors."""

import torch

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp4,
    fp8,
    gguf,
    gptq,
)
from headrace_workers.checkpoint.formats.layer import FLOATS, Reading, StoredLayer
from headrace_workers.checkpoint.store import TensorStore
from headrace_workers.errors import StartupError

_METHODS = (
    "gptq",
    "awq",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "bitsandbytes",
    "mxfp4",
    "modelopt",
)
_OTHER_LAYOUTS = (
    "marlin",
    "bitblas",
    "gemv",
    "gemv_fast",
    "llm-awq",
    "marlin-24",
)
_TELLTALE_TENSORS = {".q_invperm": "EXL2", ".trellis": "EXL3", ".W_q": "HQQ", ".codebooks": "AQLM"}


def examine(layer: StoredLayer) -> Reading:
    if any(layer.has(part) for part in ("qweight", "qzeros", "g_idx")):
        qweight = layer.find("qweight")
        packed_along_outputs = qweight and qweight.shape == (layer.inputs, layer.outputs // 8)
        return awq.examine(layer) if packed_along_outputs else gptq.examine(layer)
    packed = layer.find("weight_packed")
    if packed and packed.dtype == torch.uint8:
        return fp4.examine(layer)
    if packed or layer.has("weight_shape"):
        return compressed_tensors.examine(layer)
    if layer.has("weight.absmax") or layer.has("weight.quant_map"):
        return bitsandbytes.examine_4bit(layer)

    (weight,) = layer.need("weight")
    if weight.blocks:
        return gguf.examine(layer, weight.blocks)
    if weight.dtype == torch.float8_e4m3fn:
        return fp8.examine(layer)
    if weight.dtype == torch.uint8 and layer.has("weight_scale"):
        return fp4.examine(layer)
    if weight.dtype == torch.int8:
        reader = (
            compressed_tensors.examine if layer.has("weight_scale") else bitsandbytes.examine_int8
        )
        return reader(layer)
    layer.expect("weight", FLOATS, layer.outputs, layer.inputs)
    if layer.settings.text("quant_method", default="") == "compressed-tensors":
        # Saved without compression, a layer keeps the scales that it would have been packed with.
        for part in ("weight_scale", "weight_zero_point", "weight_g_idx"):
            layer.find(part)
    return Reading("unquantized", "", None, 0, weight.read)


def refuse_foreign_formats(name: str, settings: Config, store: TensorStore) -> None:
    """Names the kinds of quantization that we cannot read."""
    method = settings.text("quant_method", default="gptq").lower()
    labels = (
        str(settings.values.get(k)).lower() for k in ("checkpoint_format", "format", "version")
    )
    telltales = (
        kind
        for ending, kind in _TELLTALE_TENSORS.items()
        if any(tensor.endswith(ending) for tensor in store.tensors)
    )
    foreign = next(telltales, None) or next((x for x in labels if x in _OTHER_LAYOUTS), None)
    if settings.section("transform_config").values:
        foreign = "rotated (transform_config)"
    if foreign is None and method not in _METHODS and not method.startswith("auto-round"):
        foreign = method.upper()
    if foreign:
        raise StartupError(
            f"{name} holds {foreign} weights, which Headrace does not read. Use a GPTQ, AWQ "
            "(GEMM), compressed-tensors, FP8, NVFP4, MXFP4 or bitsandbytes copy of the model, or "
            "the original with --quantize int4."
        )
