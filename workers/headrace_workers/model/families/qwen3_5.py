"""Qwen3.5 and its successors, dense: three gated delta nets to each layer of gated attention."""

from dataclasses import replace

from headrace_kernels.elementwise.gate import Function
from headrace_kernels.recurrent.state import HEAD_DIMS, MAX_CONV_WIDTH, DeltaHeads
from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.common import (
    FULL,
    Parts,
    as_language_model,
    read_parts,
    text_config,
)
from headrace_workers.model.parts.delta_net import DeltaNetSpec
from headrace_workers.model.parts.draft_head import MtpSpec
from headrace_workers.model.spec import FeedForwardSpec, ModelSpec

_LINEAR = "linear_attention"
_SILU: dict[str, Function] = {"silu": "silu", "swish": "silu"}
_OUTPUT_GATES: dict[str, Function] = {**_SILU, "sigmoid": "sigmoid"}


def qwen3_5(wrapper: Config) -> ModelSpec:
    parts = qwen3_5_parts(wrapper)
    return qwen3_5_model(parts, parts.mlp)


def qwen3_5_parts(wrapper: Config, mlp_width: int | None = None) -> Parts:
    parts = read_parts(
        text_config(wrapper), mlp_width=mlp_width, head_dim=256, rotary_share=0.25, context=32_768
    )
    parts.norm = replace(parts.norm, offset=1.0)
    settings = parts.config.section("rope_parameters", "rope_scaling")
    _, rows, columns = settings.get(tuple[int, int, int], "mrope_section", default=(11, 11, 10))
    rope = replace(parts.attention.rope, axis_pairs=(rows, columns))
    parts.attention = replace(parts.attention, rope=rope)
    return parts


def qwen3_5_model(parts: Parts, feed_forward: FeedForwardSpec) -> ModelSpec:
    config = parts.config
    bias, head_dim = config.flag("attention_bias"), parts.attention.heads.dim
    if head_dim % 8:
        raise config.error(f'"head_dim" is {head_dim}, but gated attention needs a multiple of 8')
    attention = replace(
        parts.attention,
        head_norm=replace(parts.norm, size=head_dim),
        output_gate=config.flag("attn_output_gate", default=True),
        qkv_bias=bias,
        output_bias=bias,
    )
    config.choice(_SILU, "hidden_act", default="silu")  # which the convolution uses too
    output_gate = config.choice(_OUTPUT_GATES, "output_gate_type", default="silu")
    delta_net = DeltaNetSpec(attention.width, _delta_heads(config), parts.norm.epsilon, output_gate)

    interval = config.size("full_attention_interval", default=4)
    usual = [_LINEAR if (index + 1) % interval else FULL for index in range(parts.layers)]
    mixers = parts.mixers({_LINEAR: delta_net, FULL: attention}, usual)
    model = as_language_model(parts.model(mixers, [feed_forward] * parts.layers))
    naming = model.naming.skipping(r"(^|\.)mtp\.")  # whenever the draft head is not used
    return replace(model, naming=naming, draft_head=MtpSpec(attention, feed_forward, parts.norm))


def _delta_heads(config: Config) -> DeltaHeads:
    heads = DeltaHeads(
        keys=config.size("linear_num_key_heads", default=16),
        values=config.size("linear_num_value_heads", default=32),
        dim=config.size("linear_key_head_dim", default=128),
        conv_width=config.size("linear_conv_kernel_dim", default=4),
    )
    value_dim = config.size("linear_value_head_dim", default=128)
    if heads.dim != value_dim or heads.dim not in HEAD_DIMS or heads.values % heads.keys:
        raise config.error(
            f"the delta net has {heads.keys} key heads of size {heads.dim} and {heads.values} "
            f"value heads of size {value_dim}, but the sizes must be equal and one of "
            f"{HEAD_DIMS}, and the value heads a multiple of the key heads"
        )
    if not 1 < heads.conv_width <= MAX_CONV_WIDTH:
        raise config.error(
            f'"linear_conv_kernel_dim" is {heads.conv_width}, but must be 2 to {MAX_CONV_WIDTH}'
        )
    return heads
