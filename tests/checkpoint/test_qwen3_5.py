"""Qwen3.5 in the formats and layouts that the reference checkpoints lack."""

import json

import pytest
import torch

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.quantize import MODES, quantize
from headrace_workers.errors import StartupError
from headrace_workers.startup.hardware import Hardware
from headrace_workers.startup.planning import choose_dtype
from tests.checkpoint.test_made_by_transformers import DEVICES, assert_same_logprobs, made
from tests.support.models import HYBRID, edited_copy, generate, small_engine

SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "initializer_range": 0.05,
}


def words(codes, axis):
    """4-bit codes, eight to an int32, lowest first."""
    nibbles = codes.int().movedim(axis, -1).unflatten(-1, (-1, 8))
    packed = (nibbles << 4 * torch.arange(8, dtype=torch.int32)).sum(-1, dtype=torch.int32)
    return packed.movedim(-1, axis).contiguous()


def as_gptq(weight):
    return {
        "qweight": words(weight.codes.T, 0),
        "qzeros": words(weight.zeros.T, 1) - 0x11111111,
        "scales": weight.scales.T.contiguous(),
        "g_idx": weight.groups.int(),
    }


def as_awq(weight):
    order = torch.arange(len(weight.codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {
        "qweight": words(weight.codes[order].T, 1),
        "qzeros": words(weight.zeros[order].T, 1),
        "scales": weight.scales.T.contiguous(),
    }


def projections(model, with_gates):
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear) and (with_gates or not name.endswith(("_a", "_b"))):
            yield name, module


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_gates", [False, True])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq(method, with_gates, device, tmp_path):
    model = made(tmp_path / "dense", "qwen3_5_text", **SHAPE)

    def store(weights):
        for stored in list(weights):
            weights[stored.replace("language_model.", "")] = weights.pop(stored)
        for name, module in projections(model, with_gates):
            weight = quantize(weights.pop(f"{name}.weight"), MODES["int4"], torch.device("cpu"))
            module.weight.data = weight.dense()
            parts = as_gptq(weight) if method == "gptq" else as_awq(weight)
            weights |= {f"{name}.{part}": tensor for part, tensor in parts.items()}

    settings = {"quant_method": method, "bits": 4, "group_size": 64}
    folder = edited_copy(tmp_path / "dense", tmp_path / method, store, quantization_config=settings)
    assert_same_logprobs(folder, model, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["int4", "fp8"])
def test_quantizing_at_load_spares_the_gates(mode, device, tmp_path):
    model = made(tmp_path, "qwen3_5_text", **SHAPE)
    for _, module in projections(model, with_gates=False):
        module.weight.data = (
            quantize(module.weight.data, MODES[mode], torch.device(device)).dense().cpu()
        )
    assert_same_logprobs(tmp_path, model, device, quantize=mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_types": ["linear_attention"] * 2},
        {"layer_types": None, "full_attention_interval": 2, "tie_word_embeddings": True},
        {"attention_bias": True, "linear_conv_kernel_dim": 2},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "partial_rotary_factor": 0.25,
            }
        },
    ],
    ids=str,
)
def test_rarer_configs(settings, tmp_path):
    assert_same_logprobs(tmp_path, made(tmp_path, "qwen3_5_text", **SHAPE | settings))


def with_text_config(folder, **settings):
    text = json.loads((HYBRID / "config.json").read_text())["text_config"]
    return edited_copy(HYBRID, folder, text_config=text | settings)


def test_swish_is_another_name_for_the_usual_gate(tmp_path):
    def answer(folder):
        return generate(small_engine(folder), [[5, 6, 7]], 8)

    assert answer(with_text_config(tmp_path / "a", output_gate_type="swish")) == answer(HYBRID)
    assert answer(with_text_config(tmp_path / "b", output_gate_type="sigmoid")) != answer(HYBRID)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layer_types": ["sliding_attention"] * 4}, '"layer_types" has "sliding_attention"'),
        ({"output_gate_type": "tanh"}, '"output_gate_type" is "tanh"'),
        ({"hidden_act": "gelu"}, '"hidden_act" is "gelu"'),
        ({"linear_value_head_dim": 64}, "size 32 and 4 value heads of size 64"),
        ({"linear_conv_kernel_dim": 40}, '"linear_conv_kernel_dim" is 40'),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, '"partial_rotary_factor" is 2'),
    ],
)
def test_a_config_that_cannot_be_served(settings, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        small_engine(with_text_config(tmp_path, **settings))


def test_the_wrappers_dtype_and_end_token_are_its_text_models(tmp_path):
    checkpoint = FolderCheckpoint(with_text_config(tmp_path, eos_token_id=77))
    h100 = Hardware(torch.device("cuda"), "H100", 90, 80 * 10**9)
    assert choose_dtype(None, checkpoint.config, h100) == torch.bfloat16
    assert 77 in checkpoint.tokenizer.end_ids


def test_the_smallest_cache_holds_a_state_and_the_whole_context():
    engine = small_engine(HYBRID, cache_tokens=64)
    assert engine.limits.max_total_tokens == 64
    assert [len(tokens) for tokens in generate(engine, [[5] * 40, [6] * 40], 24)] == [24, 24]


@pytest.mark.parametrize("repeats", [0, 1, 3])
def test_the_prefixes_that_releases_of_transformers_write(repeats, tmp_path):
    def rename(weights):
        for name in list(weights):
            renamed = name.replace("language_model.", "language_model." * repeats)
            weights[renamed.replace("visual.", "language_model.visual.")] = weights.pop(name)

    folder = edited_copy(HYBRID, tmp_path, rename)
    assert generate(small_engine(folder), [[5, 6]], 4) == generate(
        small_engine(HYBRID), [[5, 6]], 4
    )


def test_yarn_that_is_added_at_the_top_of_the_config(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
    engine = small_engine(edited_copy(HYBRID, tmp_path, rope_scaling=yarn), cache_tokens=8192)
    assert engine.limits.max_total_tokens == 4096
