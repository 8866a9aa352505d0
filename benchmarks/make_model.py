"""Write a checkpoint with the shapes and tensor names of a current model, for timing only.

    python -m benchmarks.make_model qwen-27b /tmp/qwen-27b [--layers 4]

The layers are random, but the embedding and output head are made so that the model counts: after
token t it says t + 1. So its text never loops, tokens spread evenly over the experts, and a right
answer is known. Where the model has a draft head (`mtp.*`), that head guesses a fixed 80% of
tokens, which is about what real ones do. Any server's speculation can then be timed as it is.

Llama in GPTQ, bf16 and Q4_K_M does not count: its embedding and head are random too.
"""

import argparse
import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.make_gguf import write_gguf
from benchmarks.shapes import LAYER_PATTERNS, MODELS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP, STD, EMBEDDING_STD, HEAD_STD, DRAFT_ACCURACY = 128, 0.015, 16.0, 0.01, 0.8
SPECIAL = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<s>", "</s>"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
Tensors = dict[str, torch.Tensor]

RANDOM_FORMS = ("gptq", "bf16")


def normal(*size: int, std: float = STD) -> torch.Tensor:
    return (torch.randn(size, device=DEVICE) * std).bfloat16()


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def linear(name: str, outputs: int, inputs: int, form: str = "bf16") -> Tensors:
    """Levels 1 to 15 keep 4-bit weights centred on the zero point, 8."""
    if form == "gptq":
        qweight = torch.zeros(inputs // 8, outputs, dtype=torch.int32, device=DEVICE)
        for shift in range(0, 32, 4):
            qweight |= torch.randint_like(qweight, 1, 16) << shift
        scales = (0.5 + torch.rand(inputs // GROUP, outputs, device=DEVICE)) * STD / 4.3
        return under(
            name,
            {
                "qweight": qweight,
                "qzeros": torch.full(
                    (inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32
                ),
                "scales": scales.half(),
                "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
            },
        )
    if form == "fp8":
        codes = (torch.randn(outputs, inputs, device=DEVICE) * 100).clamp(-448, 448)
        scale = torch.full((outputs, 1), STD / 100).bfloat16()
        return under(name, {"weight": codes.to(torch.float8_e4m3fn), "weight_scale": scale})
    if form == "nvfp4":
        scales = 128 + 256 * torch.rand(outputs, inputs // 16, device=DEVICE)
        return under(
            name,
            {
                "weight": torch.randint(
                    256, (outputs, inputs // 2), dtype=torch.uint8, device=DEVICE
                ),
                "weight_scale": scales.to(torch.float8_e4m3fn),
                "weight_scale_2": torch.tensor(STD / 256 / 3),
            },
        )
    if form == "int4":
        nibbles = torch.randint(1, 16, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
        scale = (0.5 + torch.rand(outputs, inputs // GROUP, device=DEVICE)) * STD / 4.3
        return under(
            name,
            {
                "weight_packed": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32),
                "weight_scale": scale.bfloat16(),
                "weight_shape": torch.tensor([outputs, inputs]),
            },
        )
    return {f"{name}.weight": normal(outputs, inputs)}


def norms(c: dict, *names: str, size: int = 0) -> Tensors:
    """Norms that scale by 1. Qwen's are stored less 1."""
    value = 0.0 if c["model_type"].startswith("qwen") else 1.0
    return {f"{n}.weight": torch.full((size or c["hidden_size"],), value).bfloat16() for n in names}


def mlp(name: str, width: int, inner: int, form: str) -> Tensors:
    up = linear("gate_proj", inner, width, form) | linear("up_proj", inner, width, form)
    return under(name, up | linear("down_proj", width, inner, form))


def attention(c: dict, form: str) -> Tensors:
    width, dim = c["hidden_size"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * dim, c["num_key_value_heads"] * dim
    gated = c.get("attn_output_gate", False)
    shapes = {
        "q_proj": (queries * (1 + gated), width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, queries),
    }
    tensors = norms(c, "q_norm", "k_norm", size=dim) if gated else {}
    for name, shape in shapes.items():
        tensors |= linear(name, *shape, form)
        if c.get("attention_bias"):
            tensors[f"{name}.bias"] = normal(shape[0])
    if c["model_type"] == "gpt_oss":
        tensors["sinks"] = normal(c["num_attention_heads"], std=1)
    return under("self_attn", tensors)


def delta_net(c: dict, form: str) -> Tensors:
    width, heads, dim = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * dim
    return under(
        "linear_attn",
        {
            **linear("in_proj_qkv", mixed, width, form),
            **linear("in_proj_z", heads * dim, width, form),
            **linear("in_proj_a", heads, width),
            **linear("in_proj_b", heads, width),
            **linear("out_proj", width, heads * dim, form),
            "conv1d.weight": normal(mixed, 1, c["linear_conv_kernel_dim"], std=0.5),
            "A_log": normal(heads, std=1) - 2,
            "dt_bias": normal(heads, std=1),
            "norm.weight": torch.ones(dim).bfloat16(),
        },
    )


def feed_forward(c: dict, form: str) -> Tensors:
    width = c["hidden_size"]
    if c["model_type"] == "gpt_oss":
        count, inner = c["num_local_experts"], c["intermediate_size"]
        tensors = linear("router", count, width) | {"router.bias": normal(count)}
        for name, outputs, inputs in (
            ("gate_up_proj", 2 * inner, width),
            ("down_proj", width, inner),
        ):
            size, kind = (count, outputs, inputs // 32), {"dtype": torch.uint8, "device": DEVICE}
            tensors[f"experts.{name}_blocks"] = torch.randint(256, (*size, 16), **kind)
            tensors[f"experts.{name}_scales"] = torch.randint(119, 121, size, **kind)
            tensors[f"experts.{name}_bias"] = normal(count, outputs)
        return under("mlp", tensors)
    if "num_experts" not in c:
        return mlp("mlp", width, c["intermediate_size"], form)
    tensors = linear("gate", c["num_experts"], width) | linear("shared_expert_gate", 1, width)
    tensors |= mlp("shared_expert", width, c["shared_expert_intermediate_size"], form)
    for expert in range(c["num_experts"]):
        tensors |= mlp(f"experts.{expert}", width, c["moe_intermediate_size"], form)
    return under("mlp", tensors)


def gemma_layer(c: dict, kind: str, form: str) -> Tensors:
    width, is_full = c["hidden_size"], kind == "full_attention"
    if is_full:
        c = c | {
            "head_dim": c["global_head_dim"],
            "num_key_value_heads": c["num_global_key_value_heads"],
        }
    tensors = {k: v for k, v in attention(c, form).items() if not (is_full and ".v_proj." in k)}
    tensors |= norms(c, "self_attn.q_norm", "self_attn.k_norm", size=c["head_dim"])
    tensors |= mlp("mlp", width, c["intermediate_size"], form)
    tensors |= norms(c, "input_layernorm", "post_attention_layernorm")
    tensors |= norms(c, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    tensors["layer_scalar"] = torch.ones(1).bfloat16()
    if "num_experts" not in c:
        return tensors
    tensors |= norms(c, "post_feedforward_layernorm_1")
    tensors |= norms(c, "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
    tensors |= linear("router.proj", c["num_experts"], width)
    tensors["router.scale"] = torch.full((width,), width**0.5).bfloat16()
    tensors["router.per_expert_scale"] = torch.ones(c["num_experts"]).bfloat16()
    for expert in range(c["num_experts"]):
        tensors |= mlp(f"experts.{expert}", width, c["moe_intermediate_size"], form)
    return tensors


def layer(c: dict, kind: str, form: str) -> Tensors:
    if c["model_type"] == "gemma4_text":
        return gemma_layer(c, kind, form)
    mixer = delta_net if kind == "linear_attention" else attention
    return (
        norms(c, "input_layernorm", "post_attention_layernorm")
        | mixer(c, form)
        | feed_forward(c, form)
    )


def counting(c: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """The embedding and head. A token's embedding is the next token's row of the head.

    For a fifth of tokens its second half points, more weakly, at a wrong token. The model is not
    swayed, but the draft head sees only that half.
    """
    head, half = normal(c["vocab_size"], c["hidden_size"], std=HEAD_STD), c["hidden_size"] // 2
    embedding = head.roll(-1, 0)
    misleading = torch.rand(len(head), generator=torch.Generator().manual_seed(0)) >= DRAFT_ACCURACY
    embedding[misleading, half:] = 0.6 * head.roll(-777, 0)[misleading, half:]
    return embedding * (EMBEDDING_STD / HEAD_STD), head


def draft_head(c: dict) -> Tensors:
    width = c["hidden_size"]
    fc = normal(width, 2 * width, std=0.001)  # its input is the embedding, then the hidden state
    fc.diagonal()[width // 2 :] = EMBEDDING_STD
    return under(
        "mtp",
        {
            "fc.weight": fc,
            **norms(c, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
            **under("layers.0", layer(c, "full_attention", "bf16")),
        },
    )


def shards(c: dict, form: str) -> Iterator[Tensors]:
    wrapped = c["model_type"].endswith("_text")
    body = "model.language_model" if wrapped else "model"
    if form in RANDOM_FORMS:
        embedding, head = (normal(c["vocab_size"], c["hidden_size"], std=std) for std in (1, 0.05))
    else:
        embedding, head = counting(c)
    yield under(body, {"embed_tokens.weight": embedding, **norms(c, "norm")}) | {
        "lm_head.weight": head
    }
    del embedding, head
    for index, kind in enumerate(
        c.get("layer_types") or ["full_attention"] * c["num_hidden_layers"]
    ):
        yield under(f"{body}.layers.{index}", layer(c, kind, form))
    if "mtp_num_hidden_layers" in c:
        yield draft_head(c)


def quantization(form: str) -> dict:
    if form == "gptq":
        return {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": GROUP,
            "sym": True,
            "desc_act": False,
        }
    if form == "nvfp4":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    if form == "mxfp4":
        kept = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = (
        {
            "weights": eight | {"strategy": "channel"},
            "input_activations": eight | {"strategy": "token", "dynamic": True},
        }
        if form == "fp8"
        else {
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": GROUP,
            },
        }
    )
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "float-quantized" if form == "fp8" else "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": [
            "re:.*lm_head",
            "re:.*in_proj_(a|b|ba)$",
            "re:.*mlp.gate$",
            "re:.*shared_expert_gate$",
            "re:.*visual.*",
            "re:.*mtp.*",
        ],
    }


def plain_tokens(vocabulary: int) -> list[str]:
    """Every byte, then made-up four-letter words. The special tokens follow these."""
    words = ("Ġ" + "".join(w) for w in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    return list(itertools.islice(tokens, vocabulary - len(SPECIAL)))


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    ids = {token: id for id, token in enumerate(plain_tokens(vocabulary))}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": "<s>",
                "eos_token": "</s>",
                "chat_template": TEMPLATE,
            }
        )
    )


def write(folder: Path, architecture: str, form: str, c: dict) -> None:
    common = {"dtype": "float16" if form == "gptq" else "bfloat16", "tie_word_embeddings": False}
    c = c | common | {"bos_token_id": c["vocab_size"] - 2, "eos_token_id": c["vocab_size"] - 1}
    wrapped = c["model_type"].endswith("_text")
    if c["model_type"] in LAYER_PATTERNS:
        kinds = itertools.cycle(LAYER_PATTERNS[c["model_type"]])
        c["layer_types"] = list(itertools.islice(kinds, c["num_hidden_layers"]))
    config = c
    if wrapped:  # The vision tower's tensors are left out.
        config = common | {
            "model_type": c["model_type"].removesuffix("_text"),
            "text_config": c,
            "vision_config": {"out_hidden_size": c["hidden_size"], "deepstack_visual_indexes": []},
        }
    config = config | {"architectures": [architecture]}
    if form != "bf16":
        config["quantization_config"] = quantization(form)

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder, c["vocab_size"])
    files: dict[str, str] = {}
    for number, shard in enumerate(shards(c, form), 1):
        file = f"model-{number:05}.safetensors"
        save_file(
            {name: t.cpu().contiguous() for name, t in shard.items()},
            folder / file,
            {"format": "pt"},
        )
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def make(name: str, folder: Path, layers: int | None = None) -> None:
    architecture, form, c = MODELS[name]
    c = c | {"num_hidden_layers": layers or c["num_hidden_layers"]}
    if form == "q4_k_m":
        folder.mkdir(parents=True, exist_ok=True)
        words = plain_tokens(c["vocab_size"])
        write_gguf(folder / "model-Q4_K_M.gguf", c, STD, words, SPECIAL, TEMPLATE)
    else:
        write(folder, architecture, form, c)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    make(args.model, args.folder, args.layers)


if __name__ == "__main__":
    main()
