"""Llama, and the many models that share its code."""

from dataclasses import replace

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import read_parts
from headrace_workers.model.spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    parts = read_parts(config)
    bias = config.flag("attention_bias")
    parts.attention = replace(parts.attention, qkv_bias=bias, output_bias=bias)
    parts.mlp = replace(parts.mlp, bias=config.flag("mlp_bias"))
    return parts.model(parts.attention_layers())
