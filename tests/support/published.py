"""The settings of published models, in the keys and the nesting of their own config.json."""

import json

from tests.support.tiny import build_tokenizer

_LATENT = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"scoring_func": "sigmoid", "moe_layer_freq": 1, "norm_topk_prob": True},
}
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    **{"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1000000},
    **{"max_position_embeddings": 40960, "tie_word_embeddings": False},
}
CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **{"num_hidden_layers": 30, "hidden_size": 576, "vocab_size": 49152},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536},
        **{"max_position_embeddings": 8192, "rope_theta": 100000, "tie_word_embeddings": True},
    },
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        **{"image_token_id": 49190, "scale_factor": 4, "tie_word_embeddings": False},
        "text_config": {
            **{"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576},
            **{"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536},
            **{"max_position_embeddings": 8192, "rope_theta": 100000, "vocab_size": 49280},
        },
        "vision_config": {
            **{"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072},
            **{"num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        },
    },
    "Qwen/Qwen2.5-1.5B-Instruct": {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        **{"num_hidden_layers": 28, "hidden_size": 1536, "vocab_size": 151936},
        **{"num_attention_heads": 12, "num_key_value_heads": 2, "intermediate_size": 8960},
        **{"max_position_embeddings": 32768, "rope_theta": 1000000, "tie_word_embeddings": True},
    },
    "Qwen/Qwen3-8B": {
        **_QWEN3,
        **{"num_hidden_layers": 36, "hidden_size": 4096},
        **{"num_attention_heads": 32, "intermediate_size": 12288},
    },
    "Qwen/Qwen3-32B": {
        **_QWEN3,
        **{"num_hidden_layers": 64, "hidden_size": 5120},
        **{"num_attention_heads": 64, "intermediate_size": 25600},
    },
    "Qwen/Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            **{"num_hidden_layers": 40, "hidden_size": 2048, "vocab_size": 248320},
            **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256},
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
            **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
            **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
            **{"shared_expert_intermediate_size": 512, "max_position_embeddings": 262144},
            "rope_parameters": {
                **{"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
                **{"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
            },
        },
    },
    "zai-org/GLM-4.5-Air": {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        **{"num_hidden_layers": 46, "hidden_size": 4096, "vocab_size": 151552},
        **{"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128},
        **{"attention_bias": True, "partial_rotary_factor": 0.5, "rope_theta": 1000000},
        **{"first_k_dense_replace": 1, "intermediate_size": 10944, "moe_intermediate_size": 1408},
        **{"n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1},
        **{"max_position_embeddings": 131072, "num_nextn_predict_layers": 1},
    },
    "zai-org/GLM-4.7-Flash": {
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        **{"num_hidden_layers": 47, "hidden_size": 2048, "vocab_size": 154880},
        **{"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768},
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256},
        **{"first_k_dense_replace": 1, "intermediate_size": 10240, "moe_intermediate_size": 1536},
        **{"n_routed_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1},
        **{"max_position_embeddings": 202752, "rope_theta": 1000000, "num_nextn_predict_layers": 1},
    },
    "MiniMaxAI/MiniMax-M2.5": {
        "model_type": "minimax_m2",
        "architectures": ["MiniMaxM2ForCausalLM"],
        **{"num_hidden_layers": 62, "hidden_size": 3072, "vocab_size": 200064},
        **{"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64},
        **{"num_local_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 1536},
        **{"max_position_embeddings": 196608, "rope_theta": 5000000, "qk_norm_type": "per_layer"},
    },
    "google/gemma-3-27b-it": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {
            **{"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504},
            **{"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128},
            **{"query_pre_attn_scalar": 168, "sliding_window": 1024},
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    },
    "google/gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": {
            **{"num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112},
            **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 512},
            **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8},
            **{"moe_intermediate_size": 704, "sliding_window": 1024},
            **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
            **{"max_position_embeddings": 262144, "use_bidirectional_attention": "vision"},
        },
    },
    "moonshotai/Moonlight-16B-A3B-Instruct": {
        **_LATENT,
        **{"num_hidden_layers": 27, "hidden_size": 2048, "vocab_size": 163840},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None},
        **{"first_k_dense_replace": 1, "intermediate_size": 11264, "moe_intermediate_size": 1408},
        **{"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2},
        **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5},
        **{"max_position_embeddings": 8192, "rope_theta": 50000.0, "num_nextn_predict_layers": 0},
    },
    "deepseek-ai/DeepSeek-V3": {
        **_LATENT,
        **{"num_hidden_layers": 61, "hidden_size": 7168, "vocab_size": 129280},
        **{"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536},
        **{"first_k_dense_replace": 3, "intermediate_size": 18432, "moe_intermediate_size": 2048},
        **{"n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1},
        **{"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        **{"max_position_embeddings": 163840, "rope_theta": 10000, "num_nextn_predict_layers": 1},
        "rope_scaling": {
            **{"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
            **{"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        "quantization_config": {
            **{"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"},
            "weight_block_size": [128, 128],
        },
    },
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **{"num_hidden_layers": 24, "hidden_size": 2880, "vocab_size": 201088},
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
        **{"layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128},
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
        **{"max_position_embeddings": 131072, "rope_theta": 150000, "swiglu_limit": 7.0},
        "rope_scaling": {
            **{"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
            **{"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        },
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
PROCESSORS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        **{"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        "do_image_splitting": True,
    }
}


def write_config(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    if name in PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name]))
    return folder


def write_with_tokenizer(folder, name):
    """Makes a folder that can be planned for: the model's config, and a tiny tokenizer."""
    build_tokenizer().save_pretrained(folder)
    return write_config(folder, name)
