"""What `headrace doctor` reports of a machine and a model. No weights are fetched or loaded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from headrace_kernels.gemm.gemm import DENSE_CAPABILITY, MAX_DENSE_ROWS, MAX_PACKED_ROWS
from headrace_kernels.gemm.gemm_hopper import MAX_ROWS, takes
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.runtime.compiler import CodeCache, nvrtc_version
from headrace_kernels.runtime.errors import KernelError
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.startup.hardware import Hardware, nvidia_cards, why_no_cuda
from headrace_workers.startup.loading import run_test_kernel
from headrace_workers.startup.memory import gigabytes
from headrace_workers.startup.planning import read_blueprint
from headrace_workers.startup.splitting import plan_ranks
from headrace_workers.text.codec import Codec

Findings = Iterator[tuple[str, str]]


def of_machine(hardware: Hardware) -> Findings:
    yield "Driver", "; ".join(nvidia_cards()) or "none that nvidia-smi reports"
    cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield "torch", f"{torch.__version__}, built {cuda}"
    try:
        yield "NVRTC", "{}.{}, caching in {}".format(*nvrtc_version(), CodeCache().folder)
    except KernelError as error:
        yield "NVRTC", str(error)
    free = f"{gigabytes(hardware.free_bytes)} free"
    if hardware.is_gpu:
        yield "Card", f"{hardware.name}, sm_{hardware.capability}, {free}"
        run_test_kernel(hardware)
        yield "Test kernel", "compiled, ran and gave the right numbers"
    else:
        why = "as asked." if torch.cuda.is_available() else why_no_cuda()
        yield "Card", f"none, so the CPU, with {free}: {why}"


def of_model(
    checkpoint: Checkpoint,
    devices: Sequence[Hardware],
    options: EngineOptions,
    template: Path | None,
) -> Findings:
    """`devices` has one for each rank."""
    config = checkpoint.config
    if checkpoint.makes_embeddings:
        yield (
            "Architecture",
            f"{config.text('model_type')}, an embedding model, in transformers' code",
        )
        return
    blueprint = read_blueprint(config)
    yield (
        "Architecture",
        f"{config.text('model_type')} in {blueprint.runs_on}: {len(blueprint.mixers)} layers of "
        f"width {blueprint.width}",
    )
    for mixer, count in Counter(blueprint.mixers).items():
        yield "  layers", f"{count} x {mixer}"
    codec = Codec(checkpoint, template)
    chat = "a chat template" if codec.templates else "no chat template (see --chat-template)"
    yield "Tokenizer", f"{codec.vocabulary.size:,} tokens, and {chat}"

    plans = plan_ranks(checkpoint, devices, options)
    plan, hardware = plans[0], devices[0]
    assumed = "" if checkpoint.headers else " (assumed: .bin files have no header to fetch)"
    yield "Format", " and ".join(sorted(plan.survey.formats)) + assumed
    for role, layouts in plan.survey.layouts.items():
        for (name, detail, kind), count in layouts.items():
            layout = ", ".join(filter(None, (name, detail)))
            yield f"  {role}", f"{count} x {layout}: {_kernel(role, kind, hardware)}"
    if str(plan.eight_bit):
        yield "Activations", str(plan.eight_bit)
    yield "Images", str(plan.vision)
    limits = plan.memory.limits
    if len(plans) == 1:
        yield "Memory", f"fits in {plan.dtype}: {plan.memory}"
    else:
        yield "Memory", f"fits in {plan.dtype}, split across {len(plans)} ranks"
        for rank, own in enumerate(plans):
            yield f"  rank {rank}, {own.hardware.device}", str(own.memory)
    yield "Limits", f"{limits.max_total_tokens:,} tokens a request, {limits.max_sequences} at once"


def _kernel(role: str, kind: Kind | None, hardware: Hardware) -> str:
    if not hardware.is_gpu:
        return "torch" if kind is None else "dequantized once, then torch"
    if role.startswith("experts."):
        return f"{'dense' if kind is None else f'packed {kind.value}'} grouped gemm"
    if kind is None:
        if role == "lm_head" or (hardware.capability or 0) < DENSE_CAPABILITY:
            return "cuBLAS"
        return f"dense gemm to {MAX_DENSE_ROWS} rows if the shape allows, else cuBLAS"
    packed = f"packed {kind.value}"
    if role.startswith("embed_tokens"):
        return f"{packed} table"
    if takes(kind) and hardware.capability == 90:
        return f"{packed} gemm by mma, wgmma to {MAX_ROWS} rows, then dequantize and cuBLAS"
    return f"{packed} gemm to {MAX_PACKED_ROWS} rows, then dequantize and cuBLAS"
