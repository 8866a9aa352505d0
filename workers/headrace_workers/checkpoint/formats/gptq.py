"""GPTQ, as auto-gptq and gptqmodel write it.

qweight  int32 [inputs * bits / 32, outputs]  codes, packed along the inputs
qzeros   int32 [groups, outputs * bits / 32]  zero points; in version 1, less one
scales   [groups, outputs]
g_idx    int32 [inputs], optional             each input's group; shuffled by act-order
"""

import logging
from functools import cache

import torch

from headrace_kernels.gemm.quantized import Quantized
from headrace_workers.checkpoint.formats.layer import (
    FLOATS,
    WHOLE_WORDS,
    Reading,
    StoredLayer,
    TensorProblem,
    integer_kind,
    size_along,
    unpack,
    words_for,
)

log = logging.getLogger(__name__)

_ONE_IN_EVERY_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def examine(layer: StoredLayer) -> Reading:
    qweight, _, scales = layer.need("qweight", "qzeros", "scales")
    bits = layer.bits("qweight", size_along(qweight, 0), layer.inputs, (4, 8, 3, 2))
    count = size_along(scales, 0)
    layer.expect("qweight", (torch.int32,), words_for(layer.inputs, bits), layer.outputs)
    layer.expect("qzeros", (torch.int32,), count, words_for(layer.outputs, bits))
    layer.expect("scales", FLOATS, count, layer.outputs)
    stated: int | None = layer.settings.get(int, "group_size", default=None)
    try:
        size = layer.group_size(count, stated)
    except TensorProblem:
        if not layer.has("g_idx"):
            raise
        size = -(-layer.inputs // count)  # only for the description, as g_idx has the truth
    act_order = layer.settings.flag("desc_act") and not layer.settings.flag("static_groups")
    if layer.has("g_idx"):
        layer.expect("g_idx", (torch.int32, torch.int64), layer.inputs)
    elif count > 1 and act_order:
        raise TensorProblem(f"{layer.name}.g_idx is missing, and desc_act says that it is needed")

    labels = (layer.settings.values.get(key) for key in ("checkpoint_format", "format"))
    labelled = 2 if "gptq_v2" in labels else 1

    def read() -> Quantized:
        words, version = layer.load("qzeros"), labelled
        if layer.settings.flag("sym", default=True):
            version = _symmetric_version(words, bits, layer.outputs) or labelled
        if version != labelled:
            _report_mislabelled(layer.settings.origin, labelled, version)
        return Quantized(
            integer_kind(bits),
            codes=unpack(layer.load("qweight").T, bits, layer.inputs),
            scales=layer.load("scales").T.float(),
            zeros=_zeros(words, bits, layer.outputs, version).T,
            groups=layer.listed_groups("g_idx", count)
            if layer.has("g_idx")
            else layer.consecutive_groups(size),
        )

    detail, block = f"{bits}-bit, groups of {size}", (WHOLE_WORDS,) * 2
    return Reading("gptq", detail, integer_kind(bits), count, read, size, block, act_order)


def _symmetric_version(words: torch.Tensor, bits: int, outputs: int) -> int | None:
    """Symmetric zero points are all the middle code, so they show how they were stored."""
    low, high = map(int, unpack(words, bits, outputs).aminmax())
    middle = 1 << (bits - 1)
    return {middle - 1: 1, middle: 2}.get(low) if low == high else None


@cache  # so that it is said once, and not for each layer
def _report_mislabelled(origin: str, labelled: int, found: int) -> None:
    log.warning(
        "By its checkpoint_format, %s describes GPTQ version %d, but its symmetric zero points are "
        "stored as in version %d. They are read as that.",
        *(origin, labelled, found),
    )


def _zeros(words: torch.Tensor, bits: int, outputs: int, version: int) -> torch.Tensor:
    if version == 2:
        return unpack(words, bits, outputs)
    if bits == 3:
        return (unpack(words, bits, outputs) + 1) & 7
    # The ones were taken from the whole word, so a zero point of 0 borrowed from its neighbour.
    return unpack(words + _ONE_IN_EVERY_FIELD[bits], bits, outputs)
