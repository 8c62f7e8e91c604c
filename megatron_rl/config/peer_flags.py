"""Flags of slime and Megatron-LM that stand for settings of ours, and the defaults that differ."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.config.learning import BatchConfig
from megatron_rl.config.megatron_flags import SETTLED, Parse, Settled
from megatron_rl.config.sections import Config
from megatron_rl.config.settings import (
    flag_name,
    path,
    positive,
    positive_int,
    real,
    text,
    whole_number,
)

Given = Mapping[str, Any]

_TORCHRUN = "there is no Ray, and torchrun sets the number of ranks"
_OWN_CACHE = "there is no SGLang, and --inference-dynamic-batching-* size our engine"
_BALANCED = "tokens are always balanced over replicas and micro-batches"

SETTLED_IN_SLIME = {
    "use_dynamic_batch_size": SETTLED["rl_use_sequence_packing"],
    "balance_data": Settled(_BALANCED),
    "balance_by_flops": Settled(_BALANCED),
    "kl_loss_type": Settled("the KL estimator is always k3", text, ("low_var_kl", "k3")),
    "kl_coef": Settled("KL is a term of the loss, set by --kl-loss-coef", real, (0.0,)),
    "opd_type": Settled("the teacher runs on the training ranks", text, ("megatron",)),
    "offload_rollout": Settled("the KV cache is freed for training"),
    "use_tensorboard": Settled("a run with --save always logs to TensorBoard"),
    "actor_num_nodes": Settled(_TORCHRUN, positive_int),
    "actor_num_gpus_per_node": Settled(_TORCHRUN, positive_int),
    "num_gpus_per_node": Settled(_TORCHRUN, positive_int),
    "sglang_mem_fraction_static": Settled(_OWN_CACHE, real),
    "sglang_cuda_graph_bs": Settled(_OWN_CACHE, positive_int, many=True),
    "sglang_cuda_graph_max_bs": Settled(_OWN_CACHE, positive_int),
    "sglang_server_concurrency": Settled(_OWN_CACHE, positive_int),
    "sglang_page_size": Settled(_OWN_CACHE, positive_int),
    "sglang_chunked_prefill_size": Settled(_OWN_CACHE, real),
    "sglang_max_total_tokens": Settled(_OWN_CACHE, positive_int),
}
ALL_SETTLED = SETTLED | SETTLED_IN_SLIME


@dataclass(frozen=True)
class Mapped:
    """`convert` makes our settings of the flag's value, and raises ValueError where it cannot."""

    target: str
    parse: Parse
    convert: Callable[[Any, Given], Given] | None = None

    def settings(self, value: Any, given: Given) -> Given:
        return self.convert(value, given) if self.convert else {self.target: value}


def _converted(target: str, parse: Parse, convert: Callable[[Any, Given], Any]) -> Mapped:
    return Mapped(target, parse, lambda value, given: {target: convert(value, given)})


def _batch(given: Given) -> BatchConfig:
    return BatchConfig(**{name: given[name] for name in BatchConfig().names() if name in given})


def _in_steps(samples: int, given: Given) -> int:
    """Megatron-LM counts a sample again in each pass over a step's rollouts."""
    batch = _batch(given)
    return -(-samples // (batch.samples_per_step * batch.grpo_iterations))


def _update_size(updates: int, given: Given) -> int:
    return -(-_batch(given).samples_per_step // updates)


def _engine_layout(ranks: int, given: Given) -> Given:
    """An engine of slime's has one stage, whatever the trainer has, unless it is told more."""
    depth = given.get(_GENERATOR_PP, 1)
    if ranks % depth:
        raise ValueError(f"is not a multiple of the generator's {depth} pipeline stages")
    return {_GENERATOR_TP: ranks // depth, _GENERATOR_PP: depth}


_GENERATOR_TP = "rl_inference_tensor_model_parallel_size"
_GENERATOR_PP = "rl_inference_pipeline_model_parallel_size"
_GENERATOR_EP = "rl_inference_expert_model_parallel_size"
_MAX_REQUESTS = "inference_dynamic_batching_max_requests"
_TRUNCATION = "rl_importance_sampling_truncation_coef"

# They apply in this order, and each sees what the earlier ones have set.
MAPPED_IN_SLIME = {
    "sglang_pp_size": Mapped(_GENERATOR_PP, positive_int),
    "rollout_num_gpus_per_engine": Mapped(_GENERATOR_TP, positive_int, _engine_layout),
    "sglang_ep_size": Mapped(_GENERATOR_EP, positive_int),
    "sglang_max_running_requests": Mapped(_MAX_REQUESTS, positive_int),
    "sglang_disable_cuda_graph": _converted("decode_graphs", None, lambda *_: False),
    "num_steps_per_rollout": _converted("global_batch_size", positive_int, _update_size),
    "tis_clip": Mapped(_TRUNCATION, positive),
    "use_tis": _converted(_TRUNCATION, None, lambda _, given: given.get(_TRUNCATION, 2.0)),
    "update_weight_buffer_size": _converted(
        "weight_sync_bucket_mb", positive_int, lambda size, _: size / 2**20
    ),
    "wandb_group": Mapped("wandb_exp_name", text),
}
MAPPED_IN_MEGATRON_LM = {
    "tokenizer_model": Mapped("hf_checkpoint", path),
    "inference_max_seq_length": Mapped("seq_length", positive_int),
    "inference_max_requests": Mapped(_MAX_REQUESTS, positive_int),
    "cuda_graph_impl": _converted("decode_graphs", text, lambda kind, _: kind != "none"),
    "rl_verify_model_weights_swap": Mapped("check_weight_update_equal", None),
    "train_samples": _converted("train_iters", positive_int, _in_steps),
    "lr_warmup_samples": _converted("lr_warmup_iters", whole_number, _in_steps),
    "lr_decay_samples": _converted("lr_decay_iters", positive_int, _in_steps),
}
MAPPED = MAPPED_IN_SLIME | MAPPED_IN_MEGATRON_LM


@dataclass(frozen=True)
class _Peer:
    """`marks` are spellings that only it has, and `defaults` are those that are not ours."""

    name: str
    marks: Collection[str]
    defaults: Mapping[str, Any]


_PEERS = (
    _Peer(
        "slime",
        {
            *map(flag_name, [*SETTLED_IN_SLIME, *MAPPED_IN_SLIME]),
            *("--num-rollout", "--rollout-batch-size", "--n-samples-per-prompt", "--eps-clip"),
            *("--eps-clip-high", "--use-kl-loss", "--kl-loss-coef", "--entropy-coef"),
            *("--rollout-temperature", "--rollout-top-p", "--rollout-top-k"),
        },
        {
            "loss_aggregation": "seq-mean-token-mean",
            "grpo_group_size": 1,
            "apply_chat_template": False,
            "rollout_shuffle": False,
            "use_distributed_optimizer": True,
        },
    ),
    _Peer(
        "Megatron-LM",
        {
            *map(flag_name, MAPPED_IN_MEGATRON_LM),
            *("--perform-rl-step", "--rl-use-sequence-packing", "--rl-prompts-per-eval"),
        },
        {
            "grpo_group_size": 2,
            "grpo_iterations": 2,
            "grpo_clamp_eps_lower": 0.01,
            "grpo_clamp_eps_upper": 0.01,
            "grpo_kl_beta": 0.001,
            "lr_decay_style": "linear",
        },
    ),
)
_IMPLIES = {
    "calculate_per_token_loss": "loss_aggregation",
    "optimizer_cpu_offload": "use_distributed_optimizer",
}


def default_notes(typed: Collection[str], given: Given) -> Iterator[str]:
    """Yields what a script of a peer's leaves to a default that is another here."""
    if given.get("expert_data") and not given.get("prompt_data"):
        return  # The peers' defaults are those of their RL runs.
    decided = {*given, *(implied for name, implied in _IMPLIES.items() if given.get(name))}
    ours = {n: value for section in Config().sections for n, value in vars(section).items()}
    for peer in _PEERS:
        differences = [
            f"{as_typed(name, value)} (here {_shown(ours[name])})"
            for name, value in peer.defaults.items()
            if name not in decided
        ]
        if differences and not set(typed).isdisjoint(peer.marks):
            yield (
                f"these flags are spelled as in {peer.name}, but our defaults hold; to train as "
                f"{peer.name} would, add {', '.join(differences)}"
            )
    if not given.get("grpo_kl_beta"):
        return
    if "--use-kl-loss" in typed and "kl_loss_type" not in given:
        yield "the KL estimator is k3 (--kl-loss-type low_var_kl), where slime's default is k1"
    if "--kl-loss-coef" in typed and "--use-kl-loss" not in typed:
        yield "--kl-loss-coef turns the KL term on, where slime has none without --use-kl-loss"


def as_typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return f"{flag_name(name)} {value}"


def _shown(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
