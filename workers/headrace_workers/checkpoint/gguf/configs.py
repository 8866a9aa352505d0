"""A GGUF file's settings, as the config.json that they were converted from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from headrace_workers.checkpoint.config import Config
from headrace_workers.errors import StartupError

Values = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class Converted:
    """What a file says of its model."""

    settings: Config
    architecture: str
    tensors: Collection[str]
    vocab: int
    rope_divisors: list[float] | None  # the tensor rope_freqs

    def get(self, kind: Any, key: str, **default: Any) -> Any:
        """A setting of the architecture's own."""
        return self.settings.get(kind, f"{self.architecture}.{key}", **default)

    def size(self, key: str, **default: Any) -> Any:
        return self.settings.size(f"{self.architecture}.{key}", **default)

    def sizes(self, key: str) -> list[int]:
        """For each layer. It may be given once for all."""
        found = self.get(int | list[int], key)
        layers = self.size("block_count")
        if isinstance(found, list) and len(found) != layers:
            raise self.settings.error(f"{key} lists {len(found)} of {layers} layers")
        return found if isinstance(found, list) else [found] * layers

    @property
    def layers(self) -> int:
        """Without the draft head's, which come last."""
        return int(self.size("block_count") - self.get(int, "nextn_predict_layers", default=0))


def config_of(model: Converted) -> Config:
    origin, name = model.settings.origin, model.architecture
    if name not in _ARCHITECTURES:
        raise StartupError(
            f'{origin} has the architecture "{name}". From GGUF, Headrace reads '
            f"{', '.join(_ARCHITECTURES)}. Use a safetensors copy of the model."
        )
    if model.get(int, "pooling_type", default=0):
        raise StartupError(
            f"{origin} is a model for embeddings or reranking, which Headrace does not read from "
            "GGUF. Use a safetensors copy of the model."
        )
    values = _common(model) | _ARCHITECTURES[name](model)
    return Config({key: value for key, value in values.items() if value is not None}, origin)


def _common(model: Converted) -> Values:
    width, heads = model.size("embedding_length"), model.size("attention.head_count")
    return {
        "dtype": "float16",  # which is what the file's own scales are
        "vocab_size": model.vocab,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": model.size("context_length"),
        "hidden_size": width,
        "intermediate_size": model.get(Any, "feed_forward_length", default=None),
        "num_attention_heads": heads,
        "num_key_value_heads": model.get(Any, "attention.head_count_kv", default=heads),
        "head_dim": model.size("attention.key_length", default=width // heads),
        "rms_norm_eps": model.get(float, "attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "num_experts": model.get(int, "expert_count", default=0) or None,
        "num_experts_per_tok": model.get(int, "expert_used_count", default=0) or None,
        "moe_intermediate_size": model.get(int, "expert_feed_forward_length", default=0) or None,
        "rope_parameters": _rope(model),
    }


def _rope(model: Converted) -> Values:
    def scaling(key: str, kind: Any = float) -> Any:
        return model.get(kind, f"rope.scaling.{key}", default=None)

    factor = scaling("factor") or model.get(float, "rope.scale_linear", default=None)
    kind = scaling("type", str) or ("linear" if factor else "none")
    values = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": model.get(float, "rope.freq_base", default=10_000.0),
        "factor": factor,
        "original_max_position_embeddings": scaling("original_context_length", int),
        "attention_factor": scaling("yarn_attn_factor"),
        "beta_fast": scaling("yarn_beta_fast"),
        "beta_slow": scaling("yarn_beta_slow"),
        "truncate": scaling("yarn_truncate", bool),
    }
    if model.rope_divisors:
        if kind != "none":
            raise model.settings.error(f"RoPE has both {kind} scaling and the tensor rope_freqs")
        values |= {"rope_type": "divided", "divisors": model.rope_divisors}
    return {key: value for key, value in values.items() if value is not None}


def _rotated_share(model: Converted) -> float:
    head_dim: int = _common(model)["head_dim"]
    return float(model.size("rope.dimension_count", default=head_dim) / head_dim)


def _llama(model: Converted) -> Values:
    """Mistral and Mixtral are converted to it too."""
    has_experts = model.get(int, "expert_count", default=0)
    return {
        "model_type": "mixtral" if has_experts else "llama",
        "partial_rotary_factor": _rotated_share(model),
    }


def _qwen3_moe(model: Converted) -> Values:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(model: Converted) -> Values:
    value_heads = model.size("ssm.time_step_rank")
    recurrent = model.get(list[bool], "attention.recurrent_layers", default=[])
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "partial_rotary_factor": _rotated_share(model),
        "mtp_num_hidden_layers": model.size("block_count") - model.layers or None,
        "full_attention_interval": model.size("full_attention_interval", default=4),
        "layer_types": [_LINEAR if own else _FULL for own in recurrent[: model.layers]] or None,
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
    }


def _qwen3_5_moe(model: Converted) -> Values:
    return _qwen3_5(model) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length"),
    }


def _gemma(model: Converted, full_rope: Values) -> Values:
    sliding_rope = {"rope_theta": model.get(float, "rope.freq_base_swa", default=10_000.0)}
    return {
        "dtype": "bfloat16",
        "sliding_window": model.get(int, "attention.sliding_window", default=0) or None,
        "final_logit_softcapping": model.get(float, "final_logit_softcapping", default=0) or None,
        "rope_parameters": {_FULL: full_rope, _SLIDING: sliding_rope},
    }


def _gemma3(model: Converted) -> Values:
    values, common = _gemma(model, _rope(model)), _common(model)
    pattern = model.size("attention.sliding_window_pattern", default=6)
    # No setting holds the scale of the scores. Only the 27B's is not by the size of its heads.
    is_27b = model.layers == _GEMMA3_27B_LAYERS
    by_width = common["hidden_size"] // common["num_attention_heads"]
    return values | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": pattern if values["sliding_window"] else 1,
        "query_pre_attn_scalar": by_width if is_27b else common["head_dim"],
    }


def _gemma4(model: Converted) -> Values:
    # A pair that does not turn has a divisor of 1e30, and the others 1.
    divisors = model.rope_divisors or [1.0]
    share = divisors.count(1.0) / len(divisors)
    theta = _rope(model)["rope_theta"]
    rope = {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}

    sliding: list[bool] = model.get(list[bool], "attention.sliding_window_pattern")
    kv_heads, widths = model.sizes("attention.head_count_kv"), model.sizes("feed_forward_length")
    layers = {
        index: {
            "head_dim": model.size("attention.key_length" + "_swa" * is_sliding),
            "num_key_value_heads": heads,
        }
        for index, (is_sliding, heads) in enumerate(zip(sliding, kv_heads, strict=False))
    }
    first_full = next((index for index in layers if not sliding[index]), 0)
    return _gemma(model, rope) | {
        "model_type": "gemma4_text",
        "layer_types": [_SLIDING if own else _FULL for own in sliding],
        "per_layer_config": {str(index): own for index, own in layers.items()},
        "num_key_value_heads": kv_heads[0],
        "attention_k_eq_v": not any(
            f"blk.{first_full}.{name}.weight" in model.tensors for name in ("attn_v", "attn_qkv")
        ),
        "num_kv_shared_layers": model.get(int, "attention.shared_kv_layers", default=0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in model.tensors,
        "hidden_size_per_layer_input": model.get(int, "embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": model.vocab,
    }


def _gpt_oss(model: Converted) -> Values:
    return {
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "intermediate_size": model.size("expert_feed_forward_length"),
        "sliding_window": model.size("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | _rope(model),  # older files do not say
    }


_ARCHITECTURES: dict[str, Callable[[Converted], Values]] = {
    "llama": _llama,
    "qwen2": lambda model: {"model_type": "qwen2"},
    "qwen3": lambda model: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
