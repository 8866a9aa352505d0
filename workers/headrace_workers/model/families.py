"""The families that our decoder runs, each as a function from its config to an Architecture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from headrace_kernels.activation import Activation
from headrace_kernels.paged import Heads
from headrace_workers.checkpoint.config import Config
from headrace_workers.errors import StartupError
from headrace_workers.model.rope import Rope, read_rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Names:
    """Where a family keeps its tensors. Those after `layers` are within one layer."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    head_norms: tuple[str, str] | None = None
    mlp_norm: str | None = "post_attention_layernorm"  # None: the attention's norm feeds both
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two make a gated MLP
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class Architecture:
    vocab: int
    width: int
    mlp_width: int
    heads: Heads
    windows: tuple[int | None, ...]  # one for each layer
    context: int
    rope: Rope
    activation: Activation
    epsilon: float
    tied: bool
    names: Names = Names()
    layer_norm: bool = False  # centred and with a bias, where otherwise it is RMSNorm
    parallel: bool = False  # the attention and the MLP read the same residual
    qkv_by_kv_head: bool = False  # a fused QKV holds each KV head's queries, key and value in turn
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


def _common(
    config: Config,
    *,
    kv_heads: int | None = None,
    mlp_width: int | None = None,
    head_dim: int | None = None,
    activation: str = "silu",
    epsilon: float = 1e-6,
    tied: bool = False,
    context: int = 2048,
) -> Architecture:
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
    function = config.text("hidden_act", "activation", default=activation)
    if function not in _ACTIVATIONS:
        raise config.error(f'the activation "{function}" is none of {", ".join(_ACTIVATIONS)}')
    context = config.size("max_position_embeddings", default=context)
    rope = read_rope(config, heads.dim, context, usual_base=10_000)
    return Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        mlp_width=config.size("intermediate_size") if mlp_width is None else mlp_width,
        heads=heads,
        windows=(None,) * config.size("num_hidden_layers", "n_layer"),
        context=max(context, rope.reach),
        rope=rope,
        activation=_ACTIVATIONS[function],
        epsilon=config.number(
            "rms_norm_eps", "norm_epsilon", "layer_norm_epsilon", default=epsilon
        ),
        tied=config.flag("tie_word_embeddings", default=tied),
    )


def _llama(config: Config) -> Architecture:
    bias = config.flag("attention_bias")
    return replace(
        _common(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias")
    )


def _mistral(config: Config) -> Architecture:
    common = _common(config, context=131_072)
    # Here null means no window, and silence means the first Mistral's.
    window = config.size(
        "sliding_window", default=None if "sliding_window" in config.values else 4096
    )
    return replace(common, windows=_windows(config, len(common.windows), window))


def _qwen2(config: Config, head_dim: int | None = None) -> Architecture:
    common = _common(config, head_dim=head_dim, context=32_768)
    window = (
        config.size("sliding_window", default=None) if config.flag("use_sliding_window") else None
    )
    first = config.get(int, "max_window_layers", default=28)
    return replace(
        common, windows=_windows(config, len(common.windows), window, first), qkv_bias=True
    )


def _qwen3(config: Config) -> Architecture:
    names, bias = (
        Names(head_norms=("self_attn.q_norm", "self_attn.k_norm")),
        config.flag("attention_bias"),
    )
    return replace(_qwen2(config, head_dim=128), names=names, qkv_bias=bias, output_bias=bias)


def _starcoder2(config: Config) -> Architecture:
    common = _common(config, activation="gelu_pytorch_tanh", epsilon=1e-5, tied=True, context=4096)
    bias = config.flag("use_bias", default=True)
    return replace(
        common,
        windows=_windows(config, len(common.windows), config.size("sliding_window", default=None)),
        names=Names(up=("mlp.c_fc",), down="mlp.c_proj"),
        layer_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
    )


def _falcon(config: Config) -> Architecture:
    if config.flag("alibi"):
        raise StartupError(
            f"{config.origin} asks for ALiBi positions, which Headrace does not have. Falcon "
            "models with rotary positions, such as 7B and 40B, do run."
        )
    queries = config.size("num_attention_heads", "n_head")
    large = config.flag("new_decoder_architecture") or config.text("model_type") == "RefinedWeb"
    if large:
        kv_heads = config.size("num_kv_heads", "n_head_kv", default=queries)
    else:
        kv_heads = 1 if config.flag("multi_query", default=True) else queries
    parallel = large or config.flag("parallel_attn", default=True)
    two_norms = large and config.size("num_ln_in_parallel_attn", default=2) == 2
    mlp_width = config.size("ffn_hidden_size", default=4 * config.size("hidden_size", "n_embed"))
    bias = config.flag("bias")
    return replace(
        _common(
            config,
            kv_heads=kv_heads,
            mlp_width=mlp_width,
            activation="gelu",
            epsilon=1e-5,
            tied=True,
        ),
        names=Names(
            embedding="transformer.word_embeddings",
            final_norm="transformer.ln_f",
            layers="transformer.h",
            attention_norm="ln_attn" if two_norms else "input_layernorm",
            qkv=("self_attention.query_key_value",),
            output="self_attention.dense",
            mlp_norm="ln_mlp" if two_norms else None if parallel else "post_attention_layernorm",
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
        ),
        layer_norm=True,
        parallel=parallel,
        qkv_by_kv_head=kv_heads > 1,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
    )


def _windows(
    config: Config, layers: int, window: int | None, first: int = 0
) -> tuple[int | None, ...]:
    usual = ["full_attention" if index < first else "sliding_attention" for index in range(layers)]
    kinds = config.get(list[str], "layer_types", default=usual)
    if len(kinds) != layers:
        raise config.error(f'"layer_types" lists {len(kinds)} layers, but the model has {layers}')
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "starcoder2": _starcoder2,
    "falcon": _falcon,
    "RefinedWeb": _falcon,
    "RefinedWebModel": _falcon,
}
