"""Experts in each format, stored one by one or stacked, and the 4-bit floats in dense layers."""

import re
from dataclasses import replace

import pytest
import torch

from headrace_kernels.gemm.packing import pack, packed_bytes
from headrace_kernels.gemm.quantized import Kind, as_dense
from headrace_workers.checkpoint import formats
from headrace_workers.checkpoint.experts import ExpertLayout, StoredExperts, joinable, joined
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.inventory import Inventory, Naming
from headrace_workers.checkpoint.quantize import MODES, quantize
from headrace_workers.checkpoint.store import Stored, TensorStore
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.startup import diagnosis, loading
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.phases import Phases
from tests.checkpoint.test_made_by_transformers import DEVICES, assert_same_logprobs, made
from tests.checkpoint.test_qwen3_5 import as_awq, as_gptq
from tests.kernels.support import random_fp4
from tests.support.models import MIXTURE, edited_copy, generate, small_engine

CPU = torch.device("cpu")
COUNT, WIDTH, INNER = 4, 128, 192
SHAPE = {
    "num_key_value_heads": 2,
    "num_experts": COUNT,
    "num_experts_per_tok": COUNT,  # so that rounding on a GPU cannot change the choice
    "moe_intermediate_size": INNER,
    "initializer_range": 0.05,
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


# Each of these gives a weight's tensors in one format, and the weight that they stand for.


def fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread)[..., None] - FP4).abs().argmin(-1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), FP4[codes] * spread


def nvfp4(weight):
    second = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / second).to(torch.float8_e4m3fn)
    codes, dense = fp4(weight, scales.float() * second)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}, dense


def mxfp4(weight):
    powers = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil()
    codes, dense = fp4(weight, 2**powers)
    return {"weight_packed": codes, "weight_scale": (powers + 127).byte()}, dense


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(1.0)}
    return parts, codes.float() * scale


def block_fp8(weight):
    """The experts' 192 makes a last block short."""
    scales = (1 + torch.rand([-(-size // 128) for size in weight.shape])) / 800
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale_inv": scales, "activation_scale": torch.tensor(1.0)}
    return parts, codes.float() * spread


def awq(weight):
    quantized = quantize(weight, MODES["int4"], CPU)
    return as_awq(quantized), quantized.dense()


def act_order(weight, seed=0):
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    own = quantize(weight[:, order], MODES["int4"], CPU)
    own = replace(own, codes=own.codes[:, order.argsort()], groups=own.groups[order.argsort()])
    return as_gptq(own), own.dense()


def bitsandbytes_int8(weight):
    largest = weight.abs().amax(1)
    codes = (weight * 127 / largest[:, None]).round()
    return {"weight": codes.to(torch.int8), "SCB": largest}, codes * largest[:, None] / 127


def unquantized(weight):
    return {"weight": weight.clone()}, weight


def write(folder, form_of, stacked=False, other_forms=None, method="modelopt"):
    """Returns transformers' model. `form_of` takes an expert's number, `other_forms` a name."""
    model = made(folder / "dense", "qwen3_moe", **SHAPE)

    def store(weights):
        for name in [name for name in weights if ".experts." in name]:
            del weights[name]
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                weights |= experts_in(name, module, form_of, stacked)
            elif form := other_forms and isinstance(module, torch.nn.Linear) and other_forms(name):
                parts, module.weight.data = form(weights.pop(f"{name}.weight"))
                weights |= {f"{name}.{part}": tensor for part, tensor in parts.items()}

    settings = {"quant_method": method}
    edited_copy(folder / "dense", folder / "stored", store, quantization_config=settings)
    return model


def experts_in(name, module, form_of, stacked):
    found = {}
    for number in range(COUNT):
        gate_up, down = module.gate_up_proj.data[number], module.down_proj.data[number]
        own = {"gate_proj": gate_up[:INNER], "up_proj": gate_up[INNER:]}
        for role, weight in (
            ({"gate_up_proj": gate_up} if stacked else own) | {"down_proj": down}
        ).items():
            parts, weight[:] = form_of(number)(weight)
            for part, tensor in parts.items():
                key = f"{name}.{role}_{part}" if stacked else f"{name}.{number}.{role}.{part}"
                found.setdefault(key.removesuffix("_weight"), []).append(tensor)
    return {key: torch.stack(each) if stacked else each[0] for key, each in found.items()}


CASES = {
    "nvfp4": (lambda number: nvfp4, False),
    "stacked nvfp4": (lambda number: nvfp4, True),
    "mxfp4": (lambda number: mxfp4, False),
    "modelopt fp8": (lambda number: modelopt_fp8, False),
    "block fp8": (lambda number: block_fp8, False),
    "stacked block fp8": (lambda number: block_fp8, True),
    "awq": (lambda number: awq, False),
    "act-order": (lambda number: lambda weight: act_order(weight, seed=number // 2), False),
    "bitsandbytes": (lambda number: bitsandbytes_int8, False),
    "one left unquantized": (lambda number: unquantized if number == 2 else awq, False),
    "the first left unquantized": (lambda number: modelopt_fp8 if number else unquantized, False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_each_format(case, device, tmp_path, caplog):
    model = write(tmp_path, *CASES[case])
    assert_same_logprobs(tmp_path / "stored", model, device)
    expands = device == "cuda" and case.endswith("left unquantized")
    assert caplog.text.count("expanded to 16 bits") == expands

    # A GPU reads like experts as one tall layer.
    checkpoint, name = FolderCheckpoint(tmp_path / "stored"), "model.layers.0.mlp.experts"
    tensors, layout = (
        Inventory(checkpoint.tensors, Naming()),
        ExpertLayout(name, COUNT, WIDTH, INNER),
    )
    runs = list(joinable(StoredExperts(tensors, checkpoint.quantization, layout, CPU).routed()))
    downs = [as_dense(formats.examine(joined([e[-1] for e in run])).read()) for run in runs]
    torch.testing.assert_close(torch.cat(downs), model.get_submodule(name).down_proj.flatten(0, 1))
    unlike = {"block fp8": 4, "act-order": 2, "bitsandbytes": 4, "one left unquantized": 3}
    unlike["the first left unquantized"] = 2
    assert len(runs) == unlike.get(case, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_nvfp4_beside_fp8_with_a_quantized_head(device, tmp_path):
    def other_forms(name):
        return modelopt_fp8 if name.endswith(("q_proj", "o_proj")) else nvfp4

    model = write(tmp_path, lambda number: nvfp4, other_forms=other_forms)
    assert_same_logprobs(tmp_path / "stored", model, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["int4", "nf4", "fp8"])
def test_quantizing_at_load_spares_the_router(mode, device, tmp_path):
    model = made(tmp_path, "qwen3_moe", **SHAPE)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            flat = quantize(parameter.data.flatten(0, -2), MODES[mode], torch.device(device))
            parameter.data = flat.dense().cpu().view_as(parameter)
    assert_same_logprobs(tmp_path, model, device, quantize=mode)


@pytest.mark.parametrize("group", [16, 32])
def test_packed_4_bit_floats_are_hardly_larger_than_their_files(group):
    outputs, inputs = 128, 704
    in_file = outputs * (inputs // 2 + inputs // group)
    planned = packed_bytes(Kind.FP4, outputs, inputs, inputs // group)
    assert (
        pack(random_fp4(outputs, inputs, group), torch.float16).nbytes == planned < 1.02 * in_file
    )


def test_a_missing_expert_is_named(tmp_path):
    made(tmp_path / "whole", "qwen3_moe", **SHAPE)
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    folder = edited_copy(tmp_path / "whole", tmp_path / "cut", lambda weights: weights.pop(name))
    with pytest.raises(StartupError, match=f"{name} is missing"):
        small_engine(folder)


def test_a_cpu_that_cannot_hold_the_experts_reads_them_on_demand(monkeypatch, caplog):
    options = {"cache_tokens": 64, "max_sequences": 1, "dtype": "float32", "speculate": False}
    expected = generate(small_engine(MIXTURE, **options), [[5, 6, 7]], 8)
    memory = loading._plan(
        FolderCheckpoint(MIXTURE), EngineOptions("cpu", **options), Phases()
    ).memory
    needed = memory.weight_bytes + memory.scratch_bytes + memory.cache_bytes
    monkeypatch.setattr(loading, "find_hardware", lambda _: Hardware(CPU, "CPU", None, needed - 1))
    assert generate(small_engine(MIXTURE, **options), [[5, 6, 7]], 8) == expected
    assert caplog.text.count("The experts do not fit in memory at once") == 1


def test_doctor_plans_a_mixture_from_headers_alone():
    checkpoint = FolderCheckpoint(MIXTURE)
    stored = checkpoint.tensors.tensors
    for name in stored:
        stored[name] = replace(stored[name], read=pytest.fail)
    card = Hardware(torch.device("cuda"), "Tesla T4", 75, 15 * 10**9)
    findings = diagnosis.of_model(checkpoint, [card], EngineOptions(), None)
    report = "\n".join(" ".join(finding) for finding in findings)
    assert "experts.gate_up_proj 16 x mxfp4, groups of 32: packed fp4 grouped gemm" in report
    assert re.search("1 x attention, .* window 16(.|\n)*Memory fits", report)


@pytest.mark.parametrize(
    "part", ["down_proj.weight", "down_proj.weight_packed", "down_proj.qweight", "w2.weight"]
)
def test_the_fingerprint_tells_apart_a_fine_tune_of_one_expert(part):
    def fingerprint(value):
        stored = Stored(torch.int32, (8,), lambda: torch.full([8], value, dtype=torch.int32))
        return TensorStore({f"model.layers.3.mlp.experts.17.{part}": stored}).fingerprint()

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)
