"""Whether a checkpoint's makers meant its 8-bit layers to take 8-bit activations."""

from headrace_kernels.gemm.quantized import Kind
from headrace_workers.checkpoint.config import Config

_SCHEMES = {Kind.FP8: ("float", 8), Kind.INT8: ("int", 8)}


def declared_kinds(settings: Config) -> set[Kind]:
    if settings.text("quant_method", default="") in ("fp8", "fbgemm_fp8", "modelopt"):
        scheme = settings.text("activation_scheme", default="dynamic")
        return {Kind.FP8} if scheme in ("dynamic", "static") else set()
    groups = settings.section("config_groups")
    inputs = [groups.section(name).section("input_activations").values for name in groups.values]
    stated = [(own.get("type"), own.get("num_bits")) for own in inputs]
    return {kind for kind, scheme in _SCHEMES.items() if scheme in stated}
