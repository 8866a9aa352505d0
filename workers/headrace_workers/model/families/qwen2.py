"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and perhaps a window in later layers."""

from dataclasses import replace

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import Parts, read_parts
from headrace_workers.model.spec import MixerSpec, ModelSpec


def qwen2(config: Config) -> ModelSpec:
    parts = read_parts(config, context=32_768)
    parts.attention = replace(parts.attention, qkv_bias=True)
    return parts.model(attention_layers(parts))


def attention_layers(parts: Parts) -> list[MixerSpec]:
    config, window = parts.config, None
    if config.flag("use_sliding_window"):
        window = config.size("sliding_window", default=None)
    return parts.attention_layers(window, config.get(int, "max_window_layers", default=28))
