"""What Megatron needs of a Hugging Face config. What it would compute wrongly is refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.config.settings import flag_name
from megatron_rl.errors import InputError
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.samples import Sample

_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_TRUE_EITHER_WAY = (
    "group_query_attention",
    "use_rotary_position_embeddings",
    "no_position_embedding",
)
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    ffn_size: int
    normalises: bool  # Whether the chosen experts' weights add up to 1.
    block: str  # Hugging Face's name for the layer's MLP,
    projections: tuple[str, str, str]  # and for an expert's gate, up and down.

    @classmethod
    def of(cls, config: Any) -> "Experts | None":
        if config.model_type == "mixtral":
            sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
            return cls(*sizes, True, "block_sparse_moe", ("w1", "w3", "w2"))
        if config.model_type == "qwen3_moe":
            sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
            return cls(*sizes, config.norm_topk_prob, "mlp", ("gate_proj", "up_proj", "down_proj"))
        return None


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    padding_id: int | None  # transformers gives this token's embedding no gradient as an input.
    max_positions: int
    sliding_window: int | None
    norm_epsilon: float
    tied: bool
    qkv_bias: bool
    other_biases: bool
    qk_norm: bool
    experts: Experts | None
    rope: Mapping[str, Any]
    rope_frequencies: torch.Tensor = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: ModelSource) -> "Architecture":
        config = source.config
        for problem in _unsupported(config):
            raise InputError(
                f"{source.name} cannot be trained on Megatron: {problem}. Try --train-backend hf"
            )
        head_dim = getattr(config, "head_dim", None)
        head_dim = head_dim or config.hidden_size // config.num_attention_heads
        attention_bias, mlp_bias = _biases(config)
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or [])
        return cls(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            vocab_size=config.vocab_size,
            padding_id=None
            if config.pad_token_id is None
            else config.pad_token_id % config.vocab_size,
            max_positions=config.max_position_embeddings,
            sliding_window=config.sliding_window
            if slides or config.model_type in ("mistral", "mixtral", "qwen3_moe")
            else None,
            norm_epsilon=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            qkv_bias=attention_bias or config.model_type == "qwen2",
            other_biases=mlp_bias,
            qk_norm=config.model_type in ("qwen3", "qwen3_moe"),
            experts=Experts.of(config),
            rope=dict(config.rope_parameters),
            rope_frequencies=_rope_frequencies(config, head_dim),
        )

    @property
    def length_limit(self) -> LengthLimit:
        """Within the window, sliding attention is full attention."""
        if self.sliding_window and self.sliding_window < self.max_positions:
            return LengthLimit("sliding_window", self.sliding_window)
        return LengthLimit("max_position_embeddings", self.max_positions)

    def padded_vocab_size(self, multiple: int) -> int:
        return -(-self.vocab_size // multiple) * multiple

    def check_flags(self, given: Mapping[str, Any]) -> None:
        for name in () if self.experts else given:
            if name.startswith("moe_") or name == "num_experts":
                raise InputError(f"{flag_name(name)} is for a model with experts; remove the flag")
        for name, actual in self.as_flags().items():
            says_nothing = given.get(name) is False and name in _TRUE_EITHER_WAY
            if name in given and given[name] != actual and not says_nothing:
                claim = flag_name(name) + {"True": "", "False": " turned off"}.get(
                    str(given[name]), f" {given[name]}"
                )
                truth = {"True": "needs it", "False": "goes without it"}.get(
                    str(actual), f"has {actual}"
                )
                raise InputError(
                    f"{claim} disagrees with the model, which {truth}; remove the flag"
                )

    def check_routes(self, sample: Sample) -> None:
        assert self.experts
        if sample.routes is None:
            raise InputError("it has no rollout_routed_experts, which routing replay needs")
        routes, wanted = sample.routes.array(), (self.layers, self.experts.top_k)
        ranked = np.sort(routes)
        is_valid = (routes >= 0) & (routes < self.experts.count)
        if routes.shape[1:] != wanted or not (is_valid.all() and np.diff(ranked).all()):
            raise InputError("its rollout_routed_experts are not this model's")

    def as_flags(self) -> dict[str, Any]:
        sparse = self.experts and {
            "num_experts": self.experts.count,
            "moe_ffn_hidden_size": self.experts.ffn_size,
            "moe_router_topk": self.experts.top_k,
            "moe_router_pre_softmax": not self.experts.normalises,
            "moe_router_score_function": "softmax",
        }
        return {
            **(sparse or {}),
            "num_layers": self.layers,
            "hidden_size": self.hidden_size,
            "ffn_hidden_size": self.ffn_size,
            "num_attention_heads": self.heads,
            "group_query_attention": True,  # With as many groups as heads, it is still right.
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.max_positions,
            "swiglu": True,
            "normalization": "RMSNorm",
            "norm_epsilon": self.norm_epsilon,
            "qk_layernorm": self.qk_norm,
            "disable_bias_linear": not self.other_biases,
            "add_qkv_bias": self.qkv_bias,
            "untie_embeddings_and_output_weights": not self.tied,
            "position_embedding_type": "rope",
            "use_rotary_position_embeddings": True,
            "no_position_embedding": True,
            "rotary_base": self.rope["rope_theta"],
            "rotary_percent": 1.0,
            "rotary_interleaved": False,
            "use_rope_scaling": self.rope["rope_type"] == "llama3",
            "rope_scaling_factor": self.rope.get("factor", 1.0),
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
        }


def _unsupported(config: Any) -> Iterator[str]:
    if config.model_type not in _FAMILIES:
        yield f"its model_type is {config.model_type!r}, not one of {', '.join(_FAMILIES)}"
    causal_lm = _FAMILIES[config.model_type]
    if config.architectures and causal_lm not in config.architectures:
        yield f"its architectures are {config.architectures}, not {causal_lm}"
    if getattr(config, "quantization_config", None):
        yield "it has a quantization_config; start from the unquantized weights"
    if config.hidden_act not in ("silu", "swish"):
        yield f"its hidden_act is {config.hidden_act!r}, not 'silu'"
    if config.attention_dropout:
        yield f"its attention_dropout is {config.attention_dropout}; set it to 0 in config.json"
    if config.num_attention_heads % config.num_key_value_heads:
        yield "its num_key_value_heads does not divide its num_attention_heads"
    attention_bias, mlp_bias = _biases(config)
    if attention_bias != mlp_bias:
        yield f"its attention_bias is {attention_bias} while its mlp_bias is {mlp_bias}"
    if experts := Experts.of(config):
        if (
            getattr(config, "mlp_only_layers", None)
            or getattr(config, "decoder_sparse_step", 1) != 1
        ):
            yield "its mlp_only_layers or decoder_sparse_step leave some layers without experts"
        if experts.top_k == 1 and experts.normalises:
            yield "its num_experts_per_tok is 1, which leaves its router no gradient"
        if getattr(config, "router_jitter_noise", 0):
            yield "its router_jitter_noise is not 0; set it to 0 in config.json"
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        yield f"its rope_type is {rope['rope_type']!r}, not one of {', '.join(_ROPE_TYPES)}"
    if rope.get("partial_rotary_factor", 1) != 1:
        yield f"its partial_rotary_factor is {rope['partial_rotary_factor']}, not 1"


def _biases(config: Any) -> tuple[bool, bool]:
    """Only where transformers heeds the setting: other families carry it and ignore it."""
    return (
        config.model_type in ("llama", "qwen3", "qwen3_moe") and config.attention_bias,
        config.model_type == "llama" and config.mlp_bias,
    )


def _rope_frequencies(config: Any, head_dim: int) -> torch.Tensor:
    """Megatron's own scaling fixes three of Llama 3's four parameters, so transformers' is used."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)[0]
