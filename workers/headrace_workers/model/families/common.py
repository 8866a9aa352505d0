"""What nearly every config says, as parts that a family then adjusts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from headrace_kernels.attention.paged import Heads
from headrace_kernels.elementwise.activation import Activation
from headrace_workers.checkpoint.config import Config
from headrace_workers.model.parts.attention import AttentionSpec
from headrace_workers.model.parts.embedding import EmbeddingSpec
from headrace_workers.model.parts.mlp import MlpSpec
from headrace_workers.model.parts.norm import NormSpec
from headrace_workers.model.parts.rope import read_rope
from headrace_workers.model.spec import LayerSpec, MixerSpec, ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass
class Parts:
    """They start out as Llama's."""

    config: Config
    layers: int
    context: int
    embedding: EmbeddingSpec
    attention: AttentionSpec
    mlp: MlpSpec
    norm: NormSpec

    def attention_layers(self, window: int | None = None, first: int = 0) -> list[MixerSpec]:
        """Layers from `first` on have the window, unless the config lists them."""
        usual = [FULL if index < first else SLIDING for index in range(self.layers)]
        kinds = {FULL: self.attention, SLIDING: replace(self.attention, window=window)}
        return self.mixers(kinds, usual)

    def mixers(self, kinds: Mapping[str, MixerSpec], usual: list[str]) -> list[MixerSpec]:
        """Each layer's, by the config's `layer_types`, or else by `usual`."""
        listed = self.config.get(list[str], "layer_types", default=usual)
        if len(listed) != self.layers:
            raise self.config.error(
                f'"layer_types" lists {len(listed)} layers, but the model has {self.layers}'
            )
        for kind in listed:
            if kind not in kinds:
                raise self.config.error(
                    f'"layer_types" has "{kind}", but this family has only {" and ".join(kinds)}'
                )
        return [kinds[kind] for kind in listed]

    def model(self, mixers: Sequence[MixerSpec]) -> ModelSpec:
        norms = self.norm.named("input_layernorm"), self.norm.named("post_attention_layernorm")
        layers = [LayerSpec(mixer, self.mlp, *norms) for mixer in mixers]
        return ModelSpec(self.embedding, layers, self.norm, self.context)


def read_parts(
    config: Config,
    *,
    kv_heads: int | None = None,
    mlp_width: int | None = None,
    head_dim: int | None = None,
    rotary_share: float | None = None,
    activation: str = "silu",
    epsilon: float = 1e-6,
    tied: bool = False,
    context: int = 2048,
) -> Parts:
    """The keyword arguments are what a family assumes where its config is silent."""
    width = config.size("hidden_size", "n_embed")
    queries = config.size("num_attention_heads", "n_head")
    heads = Heads(
        queries,
        kv_heads or config.size("num_key_value_heads", default=queries),
        config.size("head_dim", default=head_dim or width // queries),
    )
    if queries % heads.kv or heads.dim % 2 or not 0 < heads.dim <= 256:
        raise config.error(
            f"there are {queries} heads of size {heads.dim} on {heads.kv} KV heads, but the size "
            "must be even and at most 256, and the heads a multiple of the KV heads"
        )
    function = config.choice(_ACTIVATIONS, "hidden_act", "activation", default=activation)
    context = config.size("max_position_embeddings", default=context)
    rope = read_rope(config, heads.dim, context, usual_base=10_000, usual_share=rotary_share)
    epsilon = config.number("rms_norm_eps", "norm_epsilon", "layer_norm_epsilon", default=epsilon)
    tied = config.flag("tie_word_embeddings", default=tied)
    return Parts(
        config,
        layers=config.size("num_hidden_layers", "n_layer"),
        context=max(context, rope.reach),
        embedding=EmbeddingSpec(config.size("vocab_size"), width, tied),
        attention=AttentionSpec(width, heads, rope),
        mlp=MlpSpec(
            width, config.size("intermediate_size") if mlp_width is None else mlp_width, function
        ),
        norm=NormSpec("norm", width, epsilon),
    )
