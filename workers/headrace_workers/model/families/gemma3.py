"""Gemma 3: norms after each branch as well as before, and five windowed layers to each full one."""

from collections.abc import Sequence
from dataclasses import replace

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import (
    FULL,
    SLIDING,
    Parts,
    as_language_model,
    read_parts,
    text_config,
)
from headrace_workers.model.parts.rope import Rope, read_rope
from headrace_workers.model.spec import FeedForwardSpec, MixerSpec, ModelSpec

# Published configs leave out whatever equals these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def gemma3(wrapper: Config) -> ModelSpec:
    parts = gemma_parts(text_config(wrapper).with_defaults(vocab_size=262_208), norm_offset=1.0)
    config = parts.config
    if config.flag("use_bidirectional_attention"):
        raise config.error('"use_bidirectional_attention" is set, as it is only for embeddings')
    full = replace(
        parts.attention,
        rope=gemma_rope(parts, FULL, parts.attention.heads.dim),
        scale=config.number("query_pre_attn_scalar", default=256) ** -0.5,
        cap=config.number("attn_logit_softcapping", default=None),
        sees_whole_images=True,
    )
    sliding = replace(
        full,
        rope=gemma_rope(parts, SLIDING, full.heads.dim),
        window=config.size("sliding_window", default=4096),
    )
    return gemma_model(parts, parts.mixers({FULL: full, SLIDING: sliding}, usual_layers(parts)))


def gemma_parts(config: Config, norm_offset: float) -> Parts:
    activation = config.text("hidden_activation", default="gelu_pytorch_tanh")
    parts = read_parts(config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation))
    parts.norm = replace(parts.norm, offset=norm_offset)
    parts.embedding = replace(
        parts.embedding,
        scale=parts.embedding.width**0.5,
        logit_cap=config.number("final_logit_softcapping", default=None),
    )
    bias, head_norm = (
        config.flag("attention_bias"),
        replace(parts.norm, size=parts.attention.heads.dim),
    )
    parts.attention = replace(parts.attention, head_norm=head_norm, qkv_bias=bias, output_bias=bias)
    return parts


def usual_layers(parts: Parts) -> list[str]:
    period = parts.config.size("sliding_window_pattern", "_sliding_window_pattern", default=6)
    return [SLIDING if (index + 1) % period else FULL for index in range(parts.layers)]


def gemma_rope(parts: Parts, kind: str, head_dim: int) -> Rope:
    """`rope_parameters` has a section for each kind of layer. Older keys are for full layers."""
    own = parts.config.section("rope_parameters").section(kind)
    config = parts.config.with_values(rope_parameters=own.values)
    if kind == SLIDING:
        base = config.number("rope_local_base_freq", default=10_000)
        config = config.with_values(rope_theta=base, rope_scaling=None)
    return read_rope(config, head_dim, parts.context, usual_base=1e6)


def gemma_model(
    parts: Parts, mixers: Sequence[MixerSpec], feed_forwards: Sequence[FeedForwardSpec] = ()
) -> ModelSpec:
    model, norm = parts.model(mixers, feed_forwards), parts.norm
    layers = [
        replace(
            layer,
            mixer_post_norm=norm.named("post_attention_layernorm"),
            feed_forward_norm=norm.named("pre_feedforward_layernorm"),
            feed_forward_post_norm=norm.named("post_feedforward_layernorm"),
        )
        for layer in model.layers
    ]
    return as_language_model(replace(model, layers=layers))
