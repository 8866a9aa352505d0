"""Adapters and the base in one step, against peft's logits and against merged weights."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from headrace_workers.engine.interface import Request
from tests.adapters.support import engine_with, references_by_base, write_adapter
from tests.checkpoint.test_experts import modelopt_fp8
from tests.checkpoint.test_families import FORMS, GEMMA4
from tests.checkpoint.test_made_by_transformers import DEVICES, PROMPT, made
from tests.checkpoint.test_w8a8 import HAS_FP8, write
from tests.engine.test_reference_checkpoints import SETUPS, TOLERANCES
from tests.support.models import HYBRID, run, tokens_of

REFERENCES = references_by_base()
VOCAB = 512


def tables(logprobs):
    return torch.tensor([[value for _, value in sorted(entry.top)] for entry in logprobs])


@pytest.mark.parametrize(("device", "dtype"), SETUPS)
@pytest.mark.parametrize("base", REFERENCES, ids=lambda path: path.name)
def test_each_request_of_a_step_gets_the_logits_of_its_own_adapter(base, device, dtype):
    folders = REFERENCES[base]
    engine, *adapters = engine_with(base, *folders, device=device, dtype=dtype, step_tokens=40)
    expected = [load_file(path / "expected.safetensors") for path in (base, *folders)]
    requests = [
        Request(
            str(adapter),
            own["input_ids"].tolist(),
            16,
            logprobs=VOCAB,
            score_prompt=True,
            adapter=adapter,
        )
        for adapter, own in zip((None, *adapters), expected, strict=True)
    ]
    most = 2 * TOLERANCES[dtype][0]  # a log-probability is the difference of two logits
    for outputs, own in zip(run(engine, *requests), expected, strict=True):
        rows = tables([*outputs[0].prompt_logprobs, outputs[0].logprobs[0]])
        assert (rows[own["logit_positions"]] - own["logits"].log_softmax(1)).abs().max() <= most
        if dtype != "bfloat16":  # whose rounding may change a choice
            assert tokens_of(outputs) == own["greedy_ids"].tolist()
            rows = tables(entry for output in outputs for entry in output.logprobs)
            assert (rows - own["greedy_logits"].log_softmax(1)).abs().max() <= most


def adapt(model, folder, leaving=()):
    """Writes an adapter on all of the model's linear layers, and merges it into the model."""
    weights = {
        name: module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and not any(word in name for word in ("lm_head", *leaving))
    }
    gains = write_adapter(folder, {name: weight.shape for name, weight in weights.items()})
    for name, gain in gains.items():
        weights[name] += gain
    return folder


def scores(model, tokens):
    with torch.no_grad():
        table = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)
    return table[range(len(table)), tokens[1:]]


def assert_merged(base, folder, merged, device):
    dtype = "float16" if device == "cuda" else None
    engine, adapter = engine_with(base, folder, device=device, dtype=dtype, step_tokens=32)
    scored, _, plain = run(
        engine,
        Request("scored", PROMPT, 4, logprobs=0, score_prompt=True, adapter=adapter),
        Request("beside", [9] * 5, 9),
        Request("plain", PROMPT, 4, adapter=adapter),
    )
    found = [*scored[0].prompt_logprobs, *(x for output in scored for x in output.logprobs)]
    expected = scores(merged, PROMPT + tokens_of(scored)).tolist()
    assert [x.chosen for x in found] == pytest.approx(expected, abs=0.1 if dtype else 1e-3)
    assert dtype or tokens_of(plain) == tokens_of(scored)


KINDS = {
    "phi3": ({}, ()),
    # Every expert is chosen, so that rounding cannot break a tie in the router.
    "glm4_moe_lite": (
        FORMS["glm4_moe_lite"] | {"num_experts_per_tok": 8},
        ("kv_b_proj", "experts"),
    ),
    "gemma4_text": (GEMMA4, ()),
    "gpt2": ({}, ()),  # in transformers' code, with its weights transposed
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_does_what_merging_it_would(kind, device, tmp_path):
    settings, leaving = KINDS[kind]
    model = made(tmp_path / "base", kind, **settings)
    assert_merged(tmp_path / "base", adapt(model, tmp_path / "adapter", leaving), model, device)


@pytest.mark.parametrize("device", DEVICES)
def test_one_for_a_text_model_fits_the_multimodal_checkpoint_of_a_hybrid(device, tmp_path):
    from transformers import Qwen3_5ForCausalLM

    torch.manual_seed(0)
    model = Qwen3_5ForCausalLM.from_pretrained(HYBRID, dtype=torch.float32)
    assert_merged(HYBRID, adapt(model, tmp_path / "adapter"), model, device)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_FP8])
def test_beside_fp8_activations(device, tmp_path):
    model, base = write(tmp_path, modelopt_fp8, {"quant_method": "fp8"})
    plain, folder = scores(model, PROMPT), adapt(model, tmp_path / "adapter")
    engine, adapter = engine_with(base, folder, device=device, fp8_activations=True)
    [[output]] = run(
        engine, Request("a", PROMPT, 0, logprobs=0, score_prompt=True, adapter=adapter)
    )
    found, merged = torch.tensor([x.chosen for x in output.prompt_logprobs]), scores(model, PROMPT)
    assert (found - merged).abs().mean() < 0.2 * (plain - merged).abs().mean()
