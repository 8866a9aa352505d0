"""Gemma 4: Gemma 3 with wider heads in its full layers, and several options.

The 26B has experts beside each MLP. The E models have per-layer embeddings, and their last layers
read earlier layers' caches.
"""

from dataclasses import replace

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import (
    FULL,
    SLIDING,
    Parts,
    read_experts,
    read_heads,
    text_config,
)
from headrace_workers.model.families.gemma3 import (
    gemma_model,
    gemma_parts,
    gemma_rope,
    usual_layers,
)
from headrace_workers.model.parts.attention import AttentionSpec
from headrace_workers.model.parts.experts_beside_mlp import ExpertsBesideMlpSpec
from headrace_workers.model.parts.layer_embeddings import LayerEmbeddingsSpec
from headrace_workers.model.spec import FeedForwardSpec, ModelSpec

_DEFAULTS = {
    "vocab_size": 262_144,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}


def gemma4(wrapper: Config) -> ModelSpec:
    parts = gemma_parts(text_config(wrapper).with_defaults(**_DEFAULTS), norm_offset=0.0)
    config = parts.config
    if config.text("use_bidirectional_attention", default="vision") != "vision":
        raise config.error('"use_bidirectional_attention" makes this model an encoder')
    mixers = _mixers(parts)
    widens = config.flag("use_double_wide_mlp")
    feed_forwards = [
        _feed_forward(parts, wide=widens and mixer.shares_cache_of is not None) for mixer in mixers
    ]
    model = gemma_model(parts, mixers, feed_forwards)

    # Releases hold these although nothing uses them.
    unused = tuple(
        rf"\.layers\.{index}\.self_attn\.(k_proj|v_proj|k_norm)\."
        for index, mixer in enumerate(mixers)
        if mixer.shares_cache_of is not None
    )
    return replace(
        model,
        layers=[replace(layer, scalar_name="layer_scalar") for layer in model.layers],
        layer_embeddings=_layer_embeddings(parts),
        naming=model.naming.skipping(*unused).also_spelling(".experts.", ".moe.experts."),
    )


def gemma4_unified(wrapper: Config) -> ModelSpec:
    """The 12B, which has no towers for images and sound, and no per-layer embeddings."""
    defaults = {"sliding_window": 1024, "max_position_embeddings": 262_144}
    text = text_config(wrapper).with_defaults(**defaults)
    return gemma4(text.with_values(hidden_size_per_layer_input=0))


def _mixers(parts: Parts) -> list[AttentionSpec]:
    config = parts.config
    kinds = parts.layer_types((FULL, SLIDING), usual_layers(parts))
    kinds[-1] = FULL  # as transformers has it, whatever the config says
    first_sharing = parts.layers - config.get(int, "num_kv_shared_layers", default=0)
    owners = {kind: index for index, kind in enumerate(kinds) if index < first_sharing}
    if len(owners) < len(set(kinds)):
        raise config.error('"num_kv_shared_layers" leaves a kind of layer with no cache to share')
    specs = {kind: _attention(parts, kind, owner) for kind, owner in owners.items()}
    return [
        specs[kind] if index < first_sharing else replace(specs[kind], shares_cache_of=owners[kind])
        for index, kind in enumerate(kinds)
    ]


def _attention(parts: Parts, kind: str, index: int) -> AttentionSpec:
    config = parts.config
    values_from_keys = kind == FULL and config.flag("attention_k_eq_v")
    if "per_layer_config" in config.values:  # which is how transformers saves the two keys below
        layers: dict[int, dict[str, int]] = config.get(
            dict[int, dict[str, int]], "per_layer_config"
        )
        config = config.with_values(**layers.get(index, {}))
    elif kind == FULL:
        config = config.with_values(head_dim=config.size("global_head_dim", default=512))
        if values_from_keys:
            kv_heads = config.size("num_global_key_value_heads", "num_key_value_heads")
            config = config.with_values(num_key_value_heads=kv_heads)
    heads = read_heads(config)
    return replace(
        parts.attention,
        heads=heads,
        rope=gemma_rope(parts, kind, heads.dim),
        window=config.size("sliding_window", default=512) if kind == SLIDING else None,
        scale=1.0,
        head_norm=replace(parts.norm, size=heads.dim),
        norms_values=True,
        values_from_keys=values_from_keys,
        sees_whole_images=kind == SLIDING
        and bool(config.values.get("use_bidirectional_attention")),
    )


def _feed_forward(parts: Parts, wide: bool) -> FeedForwardSpec:
    config = parts.config
    mlp = replace(parts.mlp, inner_width=parts.mlp.inner_width * (1 + wide))
    if not config.flag("enable_moe_block"):
        return mlp
    experts = replace(
        read_experts(parts, config.size("moe_intermediate_size", "expert_intermediate_size")),
        name="experts",
        router_name="router.proj",
        expert_scales_name="router.per_expert_scale",
    )
    return ExpertsBesideMlpSpec(mlp, experts, parts.norm)


def _layer_embeddings(parts: Parts) -> LayerEmbeddingsSpec | None:
    config, vocab = parts.config, parts.embedding.vocab
    size = config.get(int, "hidden_size_per_layer_input", default=256)
    if not size:
        return None
    own_vocab = config.size("vocab_size_per_layer_input", default=262_144)
    if own_vocab < vocab:
        raise config.error(f'"vocab_size_per_layer_input" covers {own_vocab} of {vocab} tokens')
    pad_token = config.get(int, "pad_token_id", default=0)
    return LayerEmbeddingsSpec(
        own_vocab, parts.layers, size, parts.mlp.activation, parts.norm, pad_token
    )
