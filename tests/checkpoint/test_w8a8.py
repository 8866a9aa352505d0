"""8-bit activations: who gets them, and that they round as the checkpoint's makers' do."""

from dataclasses import replace

import pytest
import torch

from headrace_kernels.elementwise.quantize_rows import Rounding, quantize_rows_reference
from headrace_kernels.gemm.quantized import Kind
from headrace_kernels.gemm.w8a8 import FP8_CAPABILITY
from headrace_kernels.runtime.gpu import capability_of
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.errors import StartupError
from headrace_workers.model.linear import EightBit
from headrace_workers.startup import planning
from tests.checkpoint.test_experts import block_fp8, modelopt_fp8
from tests.checkpoint.test_made_by_transformers import PROMPT, made
from tests.checkpoint.test_refusals import T4
from tests.support.models import CHECKPOINTS, DENSE, edited_copy, run, small_engine

SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.03}
EIGHT = {"type": "float", "num_bits": 8}
INT8 = {"type": "int", "num_bits": 8}
HAS_FP8 = torch.cuda.is_available() and capability_of(0) >= FP8_CAPABILITY


def write(folder, form, settings):
    model = made(folder / "dense", "llama", **SHAPE, attention_bias=True)

    def store(weights):
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                parts, module.weight.data = form(weights.pop(f"{name}.weight"))
                weights |= {f"{name}.{part}": tensor for part, tensor in parts.items()}

    return model, edited_copy(folder / "dense", folder / "fp8", store, quantization_config=settings)


def symmetric_int8(weight):
    codes, scales = quantize_rows_reference(weight, Rounding(torch.int8))
    return {"weight": codes, "weight_scale": scales.T.contiguous()}, codes * scales.T


def compressed(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


def planned(folder, form, settings, capability, **flags):
    checkpoint = FolderCheckpoint(write(folder, form, settings)[1] if form else DENSE)
    blueprint, card = planning.read_blueprint(checkpoint.config), replace(T4, capability=capability)
    options = EngineOptions(**flags)
    return planning.make_plan(checkpoint, checkpoint.headers, blueprint, card, options).eight_bit


@pytest.mark.parametrize(
    ("form", "settings", "capability", "flags", "kinds"),
    [
        (modelopt_fp8, {"quant_method": "fp8"}, 89, {}, {Kind.FP8}),
        (modelopt_fp8, {"quant_method": "fp8"}, 86, {}, set()),
        (modelopt_fp8, {"quant_method": "fp8"}, 90, {"weight_only": True}, set()),
        (modelopt_fp8, compressed(weights=EIGHT, input_activations=EIGHT), 90, {}, {Kind.FP8}),
        (modelopt_fp8, compressed(weights=EIGHT, input_activations=None), 90, {}, set()),
        (symmetric_int8, compressed(weights=INT8, input_activations=INT8), 75, {}, {Kind.INT8}),
        (symmetric_int8, compressed(weights=INT8, input_activations=None), 90, {}, set()),
    ],
)
def test_the_checkpoint_the_card_and_the_flag_decide(
    form, settings, capability, flags, kinds, tmp_path
):
    assert planned(tmp_path, form, settings, capability, **flags) == EightBit(frozenset(kinds))


@pytest.mark.parametrize(("inputs", "kinds"), [(INT8, {Kind.INT8}), (None, set())])
def test_fp8_activations_leave_declared_int8_ones_alone(inputs, kinds, tmp_path):
    settings = compressed(weights=INT8, input_activations=inputs)
    chosen = planned(tmp_path, symmetric_int8, settings, 90, fp8_activations=True)
    assert chosen == EightBit(frozenset(kinds), requantizes=True)


@pytest.mark.parametrize(
    ("capability", "flags", "words"),
    [
        (86, {"quantize": "int4"}, "needs sm_89"),
        (90, {}, "Add --quantize fp8"),
        (90, {"quantize": "int4", "weight_only": True}, "contradict"),
    ],
)
def test_fp8_activations_that_cannot_be_had_are_refused(capability, flags, words):
    with pytest.raises(StartupError, match=words):
        planned(None, None, None, capability, fp8_activations=True, **flags)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_FP8])
@pytest.mark.parametrize("name", ["gptq-4bit-g128-sym", "gptq-4bit-g32-asym-actorder"])
def test_4_bit_weights_take_fp8_activations_in_large_steps_alone(name, device):
    options = {"device": device, "step_tokens": 1024}
    engines = [small_engine(CHECKPOINTS / name, fp8_activations=on, **options) for on in (0, 1)]

    def difference(length):
        request = Request("one", [5 + n % 499 for n in range(length)], 0, score_prompt=True)
        plain, rounded = (
            torch.tensor([entry.chosen for entry in run(engine, request)[0][0].prompt_logprobs])
            for engine in engines
        )
        return (rounded - plain).norm() / plain.norm()

    assert difference(100) == 0
    assert 1e-3 < difference(700) < 0.1


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_FP8])
@pytest.mark.parametrize(
    ("form", "rounding"),
    [
        (modelopt_fp8, Rounding()),
        (block_fp8, Rounding(block=128)),
        (symmetric_int8, Rounding(torch.int8)),
    ],
)
def test_logprobs_follow_transformers_with_rounded_activations(
    form, rounding, device, tmp_path, monkeypatch
):
    """One code that rounds the other way moves all that follows, so only a CPU comes very close."""
    model, folder = write(tmp_path, form, {"quant_method": "compressed-tensors"})
    both = EightBit(frozenset([Kind.FP8, Kind.INT8]))
    monkeypatch.setattr(planning, "choose_activations", lambda *_: both)
    engine = small_engine(folder, device=device, dtype="float16" if device == "cuda" else None)
    [[output]] = run(engine, Request("scored", PROMPT, 0, logprobs=0, score_prompt=True))
    found = torch.tensor([entry.chosen for entry in output.prompt_logprobs])

    def expected():
        with torch.no_grad():
            table = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
        return table[range(len(table)), PROMPT[1:]]

    plain = expected()
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x: quantize_rows_reference(x[0][0], rounding).dense()[None]
            )
    rounded = expected()
    cost_of_rounding = (rounded - plain).abs().mean()
    assert (found - rounded).abs().mean() < cost_of_rounding * (0.5 if device == "cpu" else 1.5)
