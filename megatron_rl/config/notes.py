"""What start-up says of settings that are accepted, such as those that change nothing."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import Config, Mode
from megatron_rl.config.peer_flags import IGNORED, ONLY_IN_MEGATRON_LM, ONLY_IN_SLIME
from megatron_rl.config.peer_kinds import Given
from megatron_rl.config.sections import in_any_task
from megatron_rl.config.settings import as_typed, flag_name, names_in
from megatron_rl.config.tasks import TASK_SETTINGS

# These set the log-probs, the divisor of one loss aggregation, and the importance correction.
_USED_IN_REPLAY = ("rl_default_temperature", "rollout_max_response_len", "update_weights_interval")
_USED_BY_DEMONSTRATIONS = (
    "apply_chat_template",
    "apply_chat_template_kwargs",
    "chat_template",
    "data_encoding",
    "input_key",
    "response_key",
    "prompt_template",
    "system_prompt",
    "rollout_shuffle",
    "tools",
    "environment",
)
_RECORDED_FOR_THE_LOSS = ("rollout_sampling_replay", "use_score_centering", "score_centering_top_k")
EVALUATION_SCHEDULE = ("eval_interval", "skip_eval_before_train")
_SIZES_OF_ROLLOUTS = (
    "grpo_prompts_per_step",
    "grpo_group_size",
    "dynamic_sampling_max_rounds",
    "over_sampling_batch_size",
)
_LIMITS_OF_THE_POOL = ("partial_rollout_slice_len", "max_weight_staleness", "partial_rollout_clock")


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
            *map(flag_name, ONLY_IN_SLIME),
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
            *map(flag_name, ONLY_IN_MEGATRON_LM),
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


def start_notes(config: Config) -> Iterator[str]:
    yield from in_any_task(config, _notes_of_task)
    if config.tasks and config.spec.generates:
        has_demonstrations = config.mix.expert_data or config.mix.eval_expert_data
        used = {*_USED_BY_DEMONSTRATIONS, *EVALUATION_SCHEDULE} if has_demonstrations else set()
        for own in config.by_task.values():
            used |= {name for name in TASK_SETTINGS if own.get(name) == config.get(name)}
        if config.sampling.rollout_max_response_len == config.model.seq_length:
            used.add("rollout_max_response_len")
        unused = (name for name in TASK_SETTINGS if name not in used)
        yield from idle_notes(config, dict.fromkeys(unused, "each task has its own, or needs none"))


def _notes_of_task(config: Config) -> Iterator[str]:
    spec, optimizer, batch = config.spec, config.optimizer, config.batch
    idle = {name: entry.why for name, entry in IGNORED.items()}
    for section in config.sections:
        idle |= section.idle()
    if spec.mode is Mode.REPLAY:
        unused = names_in(config.data, config.sampling, config.reward, config.evaluation)
        unused += names_in(config.placement, config.episodes)
        has_demonstrations = config.mix.expert_data or config.mix.eval_expert_data
        used = [*_USED_IN_REPLAY, *(_USED_BY_DEMONSTRATIONS if has_demonstrations else ())]
        unused = [name for name in unused if name not in used]
        unused += [
            "vllm_engine_kwargs",
            "vllm_max_logprob_diff",
            *_SIZES_OF_ROLLOUTS,
            *_LIMITS_OF_THE_POOL,
        ]
        idle |= dict.fromkeys(unused, "a replay generates and scores nothing")
    if not spec.trains:
        unused = [
            *names_in(optimizer, config.loss, config.critic, config.mix),
            "global_batch_size",
            "grpo_iterations",
            "update_weights_interval",
            "rl_offload_optimizer_during_inference",
        ]
        unused = [name for name in unused if name not in _RECORDED_FOR_THE_LOSS]
        idle |= dict.fromkeys(unused, "--debug-rollout-only trains nothing")
    if spec.mode is Mode.RL and not config.train_sampling.truncates:
        idle["rollout_sampling_replay"] = "neither top-p nor top-k leaves a choice of tokens"
    if spec.mode is Mode.RL and not (config.has_stale_tokens or batch.updates_per_step > 1):
        idle["use_opsm"] = "with one update a step and no lag, no sample is off-policy"
    if spec.mode is Mode.SUPERVISED:
        idle["log_samples"] = "a supervised step has no samples"
        idle |= {} if spec.generates else idle_without_prompts(config)
        idle |= dict.fromkeys(_SIZES_OF_ROLLOUTS, "a supervised step is --global-batch-size rows")
    if config.mix.eval_expert_data:
        used = ["eval_expert_data", *EVALUATION_SCHEDULE]
        idle = {name: why for name, why in idle.items() if name not in used}
    if not (config.mix.expert_data or config.mix.eval_expert_data):
        idle["response_key"] = "there are no demonstrations; a reward's answer is --label-key"
    if not config.saving.has_logs:
        idle["log_samples"] = "there is no --save, --tensorboard-dir or --wandb-project"
    yield from idle_notes(config, idle)
    if not spec.trains:
        return

    if batch.updates_per_step > 1 and spec.mode is not Mode.SUPERVISED:
        yield (
            f"a step has {batch.updates_per_step} optimizer updates; --train-iters and the "
            "learning-rate flags count steps, where Megatron-LM counts updates"
        )
    if config.needs_correction and config.loss.rl_importance_sampling_truncation_coef:
        yield correction_note(config, are_stale=config.has_stale_tokens)
    are_alike = batch.grpo_group_size == 1 or config.train_sampling.is_greedy
    if spec.critic and config.critic.num_critic_only_steps >= (batch.train_iters or math.inf):
        yield "--num-critic-only-steps covers the whole run, so the policy will not change"
    needs_groups = not (spec.mode is Mode.SUPERVISED or config.loss.opd_teacher_only or spec.critic)
    if are_alike and needs_groups:
        yield "the samples of a group cannot differ, so every advantage will be 0"
    if not (config.saving.save or config.saving.exports):
        yield "without --save or --save-hf, only a run of ten minutes or more keeps its weights"


def correction_note(config: Config, *, are_stale: bool) -> str:
    stale = "samples may come from older weights than the trainer's"
    cause = stale if are_stale else "vLLM rounds otherwise than the trainer"
    cap = config.loss.rl_importance_sampling_truncation_coef
    return f"{cause}; importance weights correct for that, up to {cap:g}"


def idle_without_prompts(config: Config) -> dict[str, str]:
    """Returns what changes nothing where all the data are demonstrations."""
    unused = names_in(config.data, config.sampling, config.reward, config.evaluation)
    unused += [*names_in(config.placement, config.episodes), "save_debug_rollout_data"]
    if config.sampling.rollout_max_response_len == config.model.seq_length:
        unused.remove("rollout_max_response_len")  # That is its default under --seq-length.
    return {
        name: "without --prompt-data or --eval-prompt-data, nothing is generated"
        for name in unused
        if name not in (*_USED_BY_DEMONSTRATIONS, *EVALUATION_SCHEDULE)
    }


def idle_notes(config: Config, idle: dict[str, str]) -> Iterator[str]:
    for why in dict.fromkeys(idle.values()):
        given = [flag_name(name) for name in idle if idle[name] == why and config.is_set(name)]
        if given:
            yield f"{', '.join(given)} change{'s' if len(given) == 1 else ''} nothing: {why}"


def default_notes(typed: Collection[str], given: Given, *, has_tasks: bool) -> Iterator[str]:
    """For a script that was written for a peer, names the defaults that differ from ours."""
    if given.get("expert_data") and not (given.get("prompt_data") or has_tasks):
        return  # The peers' defaults are those of their RL runs.
    decided = {*given, *(implied for name, implied in _IMPLIES.items() if given.get(name))}
    ours = Config()
    for peer in _PEERS:
        differences = [
            f"{as_typed(name, value)} (here {_shown(ours.get(name))})"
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


def _shown(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
