"""The configs of the published models whose shapes `make_model.py` writes."""

QWEN = {
    "head_dim": 256,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
GEMMA = {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
MODELS = {  # name: (architecture, format, config)
    "llama-8b-fp8": (
        "LlamaForCausalLM",
        "fp8",
        {
            "model_type": "llama",
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "head_dim": 128,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "intermediate_size": 14336,
            "vocab_size": 128256,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "hidden_act": "silu",
            "rope_theta": 500000.0,
        },
    ),
    "qwen-27b": (
        "Qwen3_5ForConditionalGeneration",
        "int4",
        QWEN
        | {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 64,
            "hidden_size": 5120,
            "num_attention_heads": 24,
            "num_key_value_heads": 4,
            "linear_num_value_heads": 48,
            "intermediate_size": 17408,
        },
    ),
    "qwen-35b-a3b": (
        "Qwen3_5MoeForConditionalGeneration",
        "int4",
        QWEN
        | {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 40,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 32,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
    "gpt-oss-20b": (
        "GptOssForCausalLM",
        "mxfp4",
        {
            "model_type": "gpt_oss",
            "num_hidden_layers": 24,
            "hidden_size": 2880,
            "head_dim": 64,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "intermediate_size": 2880,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "swiglu_limit": 7.0,
            "sliding_window": 128,
            "vocab_size": 201088,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "hidden_act": "silu",
            "attention_bias": True,
            "rope_theta": 150000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
    ),
    "gemma-31b": (
        "Gemma4ForConditionalGeneration",
        "int4",
        GEMMA
        | {
            "num_hidden_layers": 60,
            "hidden_size": 5376,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "num_global_key_value_heads": 4,
            "intermediate_size": 21504,
        },
    ),
    "gemma-26b-a4b": (
        "Gemma4ForConditionalGeneration",
        "nvfp4",
        GEMMA
        | {
            "num_hidden_layers": 30,
            "hidden_size": 2816,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "intermediate_size": 2112,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    ),
}
LLAMA = MODELS["llama-8b-fp8"][2]
MODELS |= {
    f"llama-8b-{form}": ("LlamaForCausalLM", form, LLAMA)
    for form in ("int4", "gptq", "bf16", "q4_k_m")
}
LLAMA_70B = LLAMA | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "intermediate_size": 28672,
}
MODELS |= {f"llama-70b-{form}": ("LlamaForCausalLM", form, LLAMA_70B) for form in ("gptq", "fp8")}

# Which kinds of layer repeat, where they are not all full attention.
LAYER_PATTERNS = {
    "qwen3_5_text": ["linear_attention"] * 3 + ["full_attention"],
    "qwen3_5_moe_text": ["linear_attention"] * 3 + ["full_attention"],
    "gpt_oss": ["sliding_attention", "full_attention"],
    "gemma4_text": ["sliding_attention"] * 5 + ["full_attention"],
}
