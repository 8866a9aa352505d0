"""A Llama with random blocks in a GGUF file, in the types that llama.cpp gives it for Q4_K_M."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Type

Shape = tuple[int, ...]


def random_blocks(shape: Shape, kind: Type, std: float, random: np.random.Generator) -> np.ndarray:
    """Rows of bytes, whose weights are centred on zero."""
    weights, size = GGML_QUANT_SIZES[kind]
    count = shape[0] * shape[1] // weights
    blocks = np.frombuffer(bytearray(random.bytes(count * size)), np.uint8).reshape(count, size)
    halves, spread = blocks.view(np.float16), std * random.uniform(0.5, 1.5, count)
    if kind == Type.Q4_K:  # every group's factors are 63, and codes have a deviation of 4.6
        blocks[:, 4:16] = 0xFF
        halves[:, 0] = spread / 63 / 4.6
        halves[:, 1] = 7.5 * halves[:, 0]
    else:  # its factors have a deviation of 74, and its codes of 18.5
        halves[:, -1] = spread / 74 / 18.5
    return blocks.reshape(shape[0], -1)


def tensors(c: dict, std: float) -> Iterator[tuple[str, Shape, Type, float]]:
    width, inner, layers = c["hidden_size"], c["intermediate_size"], c["num_hidden_layers"]
    queries, keys = (c[f"num_{own}_heads"] * c["head_dim"] for own in ("attention", "key_value"))
    yield "token_embd", (c["vocab_size"], width), Type.Q4_K, 1
    yield "output_norm", (width,), Type.F32, 0
    yield "output", (c["vocab_size"], width), Type.Q6_K, 0.05
    for index in range(layers):
        # The first and last eighth of the layers have more bits, and every third between them.
        is_outer = not layers // 8 <= index < 7 * layers // 8
        wider = Type.Q6_K if is_outer or (index - layers // 8) % 3 == 2 else Type.Q4_K
        for name, shape, kind in (
            ("attn_norm", (width,), Type.F32),
            ("attn_q", (queries, width), Type.Q4_K),
            ("attn_k", (keys, width), Type.Q4_K),
            ("attn_v", (keys, width), wider),
            ("attn_output", (width, queries), Type.Q4_K),
            ("ffn_norm", (width,), Type.F32),
            ("ffn_gate", (inner, width), Type.Q4_K),
            ("ffn_up", (inner, width), Type.Q4_K),
            ("ffn_down", (width, inner), wider),
        ):
            yield f"blk.{index}.{name}", shape, kind, std


def write_gguf(
    path: Path, c: dict, std: float, words: list[str], special: list[str], template: str
) -> None:
    """The last two of `special` start and end a text."""
    writer = GGUFWriter(path, "llama")
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_context_length(c["max_position_embeddings"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_rope_freq_base(c["rope_theta"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*words[:-1], "Ġa", *special])
    writer.add_token_merges(["Ġ a"])  # there must be one
    writer.add_token_types([TokenType.NORMAL] * len(words) + [TokenType.CONTROL] * len(special))
    writer.add_bos_token_id(c["vocab_size"] - 2)
    writer.add_eos_token_id(c["vocab_size"] - 1)
    writer.add_chat_template(template)

    for name, shape, kind, _ in tensors(c, std):
        weights, size = GGML_QUANT_SIZES[kind]
        in_bytes = (*shape[:-1], shape[-1] // weights * size)
        total = int(np.prod(in_bytes))
        writer.add_tensor_info(f"{name}.weight", in_bytes, np.dtype(np.uint8), total, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for _, shape, kind, own_std in tensors(c, std):
        is_norm = kind == Type.F32
        writer.write_tensor_data(
            np.ones(shape, np.float32) if is_norm else random_blocks(shape, kind, own_std, random)
        )
    writer.close()
