"""Mistral: Llama with a sliding window."""

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import read_parts
from headrace_workers.model.spec import ModelSpec


def mistral(config: Config) -> ModelSpec:
    parts = read_parts(config, context=131_072)
    # Here null means no window, and silence means the first Mistral's.
    usual = None if "sliding_window" in config.values else 4096
    return parts.model(parts.attention_layers(config.size("sliding_window", default=usual)))
