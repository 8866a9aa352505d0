"""A GGUF file's tensors under the names, and in the order, that they had before conversion."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.formats.gguf import BLOCK_TYPES
from headrace_workers.checkpoint.gguf.header import Entry
from headrace_workers.checkpoint.store import Blocks, Stored
from headrace_workers.errors import StartupError

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)")

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    # These are a draft head's, and have the number of its layer all the same.
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}

# Within a layer. A name keeps its ".weight" or ".bias", unless it is listed with that ending.
_USUAL = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{
        f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj"
        for part in ("gate", "up", "gate_up", "down")
    },
}
_QWEN3_5 = _USUAL | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_out": "linear_attn.out_proj",
    "ssm_norm": "linear_attn.norm",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA3 = _USUAL | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {own: name.replace("mlp.experts", "experts") for own, name in _GEMMA3.items()} | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GPT_OSS = _USUAL | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}


def restored(
    entries: Mapping[str, Entry], read: Callable[[Entry], np.ndarray], config: Config
) -> dict[str, Stored]:
    """`read` gives a tensor's bytes, and is not called here."""
    _refuse_other_types(entries, config.origin)
    names, undo = _FAMILIES.get(config.text("model_type"), (_USUAL, _as_it_is))
    tensors: dict[str, Stored] = {}
    for own, entry in entries.items():
        layer, role, ending = _split(own)
        is_outside = not layer or role in _OUTSIDE_LAYERS
        prefix, known = ("", _OUTSIDE_LAYERS) if is_outside else (_prefix(layer, config), names)
        for piece, stored in _pieces(role, _stored(entry, read), config):
            name = known.get(piece + ending) or (piece in known and known[piece] + ending)
            if not name:
                raise StartupError(
                    f"{config.origin} has the tensor {own}, which Headrace does not know, and its "
                    "text could be wrong without it. Use another copy of the model."
                )
            tensors.update(_by_expert(prefix + name, undo(piece, stored, config)))
    return tensors


def _split(name: str) -> tuple[str, str, str]:
    """Its layer's number if it has one, its role, and its ending."""
    match = _NAME.fullmatch(name)
    return (match[1] or "", match[2], match[3]) if match else ("", name, "")


def _prefix(layer: str, config: Config) -> str:
    """A draft head's layers are numbered after the model's."""
    beyond = int(layer) - config.size("num_hidden_layers")
    is_drafting = 0 <= beyond < config.size("mtp_num_hidden_layers", default=0)
    return f"mtp.layers.{beyond}." if is_drafting else f"model.layers.{layer}."


def _refuse_other_types(entries: Mapping[str, Entry], origin: str) -> None:
    known = [*_FLOATS, *BLOCK_TYPES]
    others = {entry.type: name for name, entry in entries.items() if entry.type not in known}
    if others:
        found = ", ".join(f"{kind} (as in {name})" for kind, name in sorted(others.items()))
        raise StartupError(
            f"{origin} has tensors of type {found}. Headrace reads {', '.join(known)}. Use "
            "another quantization of the model, such as Q4_K_M."
        )


def _stored(entry: Entry, read: Callable[[Entry], np.ndarray]) -> Stored:
    dtype = _FLOATS.get(entry.type, torch.uint8)

    def tensor() -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # that the array is read-only
            return torch.from_numpy(read(entry)).view(dtype).view(*entry.shape[:-1], -1)

    return Stored(dtype, entry.shape, tensor, None if entry.type in _FLOATS else Blocks(entry.type))


def _pieces(role: str, stored: Stored, config: Config) -> Iterator[tuple[str, Stored]]:
    """Newer converters join some of a delta net's projections."""
    rows = stored.shape[0]
    if role == "attn_qkv_gate":
        cut = rows - config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
        yield "attn_qkv", stored.slice(0, 0, cut)
        yield "attn_gate", stored.slice(0, cut, rows)
    elif role == "ssm_beta_alpha":
        yield "ssm_beta", stored.slice(0, 0, rows // 2)
        yield "ssm_alpha", stored.slice(0, rows // 2, rows)
    else:
        yield role, stored


def _by_expert(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    if "{}" not in name:
        yield name, stored
        return
    for number in range(stored.shape[0]):
        yield name.format(number), _changed(stored, itemgetter(number), stored.shape[1:])


def _changed(
    stored: Stored,
    change: Callable[[torch.Tensor], torch.Tensor],
    shape: tuple[int, ...] | None = None,
) -> Stored:
    return replace(stored, shape=shape or stored.shape, read=lambda: change(stored.read()))


def _in_order(stored: Stored, rows: torch.Tensor) -> Stored:
    """A tensor of another size is left for the survey to refuse."""
    return _changed(stored, itemgetter(rows)) if stored.shape[0] == len(rows) else stored


def _transposed(*sizes: int) -> torch.Tensor:
    """The order that swaps the second and third of four axes with these sizes."""
    return torch.arange(math.prod(sizes)).view(sizes).transpose(1, 2).flatten()


def _as_it_is(role: str, stored: Stored, config: Config) -> Stored:
    return stored


def _undo_llama(role: str, stored: Stored, config: Config) -> Stored:
    """Within each head, the two rows that RoPE turns together were made neighbours."""
    if role not in ("attn_q", "attn_k"):
        return stored
    heads = config.size("num_attention_heads" if role == "attn_q" else "num_key_value_heads")
    return _in_order(stored, _transposed(heads, config.size("head_dim") // 2, 2, 1))


def _undo_added_one(role: str, stored: Stored, config: Config) -> Stored:
    """A norm that scales by 1 + weight has the 1 in its weight."""
    is_shifted = role.endswith("norm") and role != "ssm_norm"
    return _changed(stored, lambda weight: weight - 1) if is_shifted else stored


def _undo_qwen3_5(role: str, stored: Stored, config: Config) -> Stored:
    """Value heads that share a key head were neighbours, and now come one from each in turn."""
    keys, values = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")

    def by_head(size: int) -> torch.Tensor:
        return _transposed(1, values // keys, keys, size)

    channels = by_head(config.size("linear_value_head_dim"))
    before = 2 * keys * config.size("linear_key_head_dim")
    qkv = torch.cat([torch.arange(before), before + channels])
    match role:
        case "attn_qkv":
            return _in_order(stored, qkv)
        case "ssm_conv1d":
            shape = (stored.shape[0], 1, stored.shape[-1])
            return _changed(_in_order(stored, qkv), lambda taps: taps[:, None], shape)
        case "attn_gate":
            return _in_order(stored, channels)
        case "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return _in_order(stored, by_head(1))
        case "ssm_a":
            return _changed(_in_order(stored, by_head(1)), lambda rates: rates.neg().log())
        case "ssm_out" if stored.blocks:
            return replace(stored, blocks=replace(stored.blocks, columns=channels))
        case "ssm_out":
            return _changed(stored, lambda weight: weight[:, channels])
        case "ffn_gate_inp_shexp":
            return _changed(stored, lambda gate: gate.view(1, -1), (1, stored.shape[-1]))
    return _undo_added_one(role, stored, config)


_FAMILIES = {
    "llama": (_USUAL, _undo_llama),
    "mixtral": (_USUAL, _undo_llama),
    "qwen3_5_text": (_QWEN3_5, _undo_qwen3_5),
    "qwen3_5_moe_text": (_QWEN3_5, _undo_qwen3_5),
    "gemma3_text": (_GEMMA3, _undo_added_one),
    "gemma4_text": (_GEMMA4, _as_it_is),
    "gpt_oss": (_GPT_OSS, _as_it_is),
}
