"""Tiny random models of each family, with an awkward tokenizer."""

import json
import string
import sys
from copy import deepcopy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

BOS, EOS, EOT = 0, 1, 2
TOKENS = ["<s>", "</s>", "<eot>", "<unk>", *string.ascii_lowercase, *string.digits]
TOKENS += [*" \n.,:?+-=#$()ABCDEFG", "ab"]
assert len(TOKENS) == 61  # Three fewer than the model has.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}{{ opening | default('A') }}:{% endif %}"
)

# No weight is square, and every family differs in what is tied and what has a bias.
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
SIGMOID_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,  # Where Megatron's own choice of groups would differ.
    "n_shared_experts": 2,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.7,
    "attention_bias": True,
}
LATENT = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rms_norm_eps": 1e-3,  # The latents' norms must not follow it.
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "attention_bias": True,
}
GATED_SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 28,
}
GEMMA_4 = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 9,
    "tie_word_embeddings": False,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,  # So low that it bends them.
    "rope_parameters": {
        "full_attention": {
            **{"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
DENSE = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "llama_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 8,  # Too small for the C++ attention, so torch's runs.
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 19},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"model_type": "qwen3"},
    "qwen3_yarn": {
        "model_type": "qwen3",
        "rope_parameters": YARN,
        "attention_bias": True,
        "num_key_value_heads": 1,  # Fewer than TP 2.
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0], "mlp_bias": True, **WINDOW},
    "qwen3_5": {"model_type": "qwen3_5_text", "tie_word_embeddings": True, **HYBRID},
    "gemma3": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 9,
        "tie_word_embeddings": False,  # Tied, a random one would only repeat its last token.
        "query_pre_attn_scalar": 24,
        "attention_bias": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4": {
        **GEMMA_4,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "attention_bias": True,
    },
}
MIXTURES = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 24},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "tie_word_embeddings": True,
    },
    "glm4_moe": {"model_type": "glm4_moe", "use_qk_norm": True, **SIGMOID_EXPERTS},
    "deepseek_v3": {
        **LATENT,
        **SIGMOID_EXPERTS,
        "q_lora_rank": 40,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
    },
    "moonlight": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **{"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1},
        **{"q_lora_rank": None, "rope_interleave": False, "attention_bias": False},
    },
    "glm4_moe_lite": {
        **LATENT,
        **{"model_type": "glm4_moe_lite", "q_lora_rank": 40, "v_head_dim": 32},
        **{"first_k_dense_replace": 1, "routed_scaling_factor": 1.8},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        **{"rotary_dim": 8, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid"},
        "use_routing_bias": True,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        "num_key_value_heads": 1,  # Fewer than TP 2, and with gates.
        **HYBRID,
        **GATED_SHARED,
    },
    "qwen3_next": {"model_type": "qwen3_next", "mlp_only_layers": [1], **HYBRID, **GATED_SHARED},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "sliding_window": 7,
        "swiglu_limit": 0.8,  # So low that it clamps.
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma4_moe": {
        **GEMMA_4,
        "num_global_key_value_heads": 1,  # Fewer than TP 2.
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        "moe_intermediate_size": 24,
    },
}
FAMILIES = DENSE | MIXTURES
FROZEN_TENSORS = ("e_score_correction_bias", "layer_scalar")  # How their names end.


class TinyModels:
    def __init__(self, root):
        self._root = root
        self._folders = {}

    def __call__(self, family, **changes):
        """The folder of a model, which is built on first use."""
        key = json.dumps([family, changes])
        if key not in self._folders:
            folder = self._root / f"{family}_{len(self._folders)}"
            save_model(folder, {**SHAPE, **FAMILIES[family], **changes})
            self._folders[key] = folder
        return self._folders[key]


def save_model(folder, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(settings)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A zero-centred norm starts at 0, and any other at 1.
            parameter.normal_(float(parameter[0]) if "norm" in name else 0.0, 0.15)
            if name.endswith(("sinks", "conv1d.weight")):
                parameter.mul_(4)
            if name.endswith("A_log"):  # From a state that lasts to one that fades at once.
                parameter.add_(torch.linspace(-4, 1, len(parameter)))
            if name.endswith(("router.scale", "per_expert_scale")):  # Of either sign.
                parameter.mul_(8)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 0.9)
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.15)
    model.generation_config.eos_token_id = [EOS, EOT]
    is_sharded = settings["model_type"] == "mistral"
    model.save_pretrained(folder, max_shard_size="40KB" if is_sharded else "1GB")
    build_tokenizer().save_pretrained(folder)


def save_with_vision_tower(folder, family, **changes):
    """Qwen3.5 or Gemma as it is published."""
    text = {**SHAPE, **FAMILIES[family], **changes}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
    more = {}
    if family.startswith("gemma4"):
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        vision |= {"head_dim": 8, "position_embedding_size": 16}
        # Its clipped linear layers store tensors that have no axis.
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        more["audio_config"] = audio | {"output_proj_dims": 16}
        text["pad_token_id"] = 3  # The published class reads it.
    elif family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    else:
        vision |= {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
        vision |= {"out_hidden_size": text["hidden_size"]}
    config = AutoConfig.for_model(
        text.pop("model_type").removesuffix("_text"),
        text_config=deepcopy(text),
        vision_config=vision,
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        **more,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for clip in (buffer for buffer in model.buffers() if buffer.isinf().any()):
        clip.clamp_(-1e4, 1e4)  # Tests subtract one folder's tensors from another's.
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


def build_tokenizer():
    vocabulary = {token: place for place, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        additional_special_tokens=["<eot>"],
        chat_template=TEMPLATE,
    )


def save_byte_tokenizer(folder, template, special, added=()):
    """Makes a folder without weights, whose tokenizer spells any text. The first special is EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=special[0], bos_token="<bos>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    shape = SHAPE | {"vocab_size": 320, "max_position_embeddings": 8192, "eos_token_id": 256}
    AutoConfig.for_model("llama", **shape).save_pretrained(folder)
    return folder


def save_reward_model(base, folder):
    """The base model, under a random head that gives one score."""
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


def write_prompts(path, count):
    rows = [{"prompt": f"{n}+{'1' * (n % 5 + 1)}=?", "label": str(n), "n": n} for n in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    save_model(Path(sys.argv[1], "model"), {**SHAPE, **FAMILIES["qwen3"]})
    write_prompts(Path(sys.argv[1], "prompts.jsonl"), 6)
