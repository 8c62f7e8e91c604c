"""The checks that need no weights, no rows of data and none of the user's code."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

from megatron_rl.backends.megatron.layout import check_experts, placement_problems
from megatron_rl.backends.megatron.libraries import flags_needing_engine, problem_with
from megatron_rl.backends.vllm import requirements as vllm
from megatron_rl.checkpoint.store import find_checkpoint
from megatron_rl.config import BatchConfig, Config, SavingConfig
from megatron_rl.config.sections import in_any_task
from megatron_rl.config.settings import flag_name
from megatron_rl.data.sources import check_present
from megatron_rl.metrics.sinks import login_problems
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.architecture_flags import check_flags
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.output_checks import foreign_files
from megatron_rl.runtime.device import has_native_bf16
from megatron_rl.util.files import check_writable, fill_template
from megatron_rl.util.problems import Problems
from megatron_rl.util.python_objects import is_lost


@dataclass(frozen=True)
class Machine:
    """What the choice of precision and layers depends on."""

    has_bf16: bool
    engine_problem: str  # Why Transformer Engine cannot be used. Empty if it can.

    @classmethod
    def here(cls) -> "Machine":
        return cls(has_native_bf16(), problem_with("transformer_engine"))

    @classmethod
    def with_gpus(cls) -> "Machine":
        return cls(has_bf16=True, engine_problem="")


def fit_to_machine(config: Config, machine: Machine, problems: Problems) -> Config:
    """Returns the config with its precision and its layers chosen."""
    bf16 = config.model.bf16 or (not config.model.fp32 and machine.has_bf16)
    if "grad_reduce_in_bf16" in config.megatron and not bf16:
        problems.add("--grad-reduce-in-bf16 needs --bf16")
    if config.placement.rl_offload_optimizer_during_inference and not bf16:
        problems.add(
            "--rl-offload-optimizer-during-inference needs --bf16: in fp32, the optimizer holds "
            "the very weights that generate"
        )
    impl, why = None, machine.engine_problem
    if config.model.train_backend == "megatron":
        impl = config.model.transformer_impl or ("local" if why else "transformer_engine")
        for flag in flags_needing_engine(config.spec.policy) if why else ():
            problems.add(f"{flag} cannot work here: Transformer Engine cannot be used: {why}")
    return config.changed(bf16=bf16, fp32=not bf16, transformer_impl=impl)


def check_model(
    config: Config, source: ModelSource, world_size: int, problems: Problems
) -> tuple[LengthLimit, list[str]]:
    """Returns the limit on a sequence's length, and notes for start-up."""
    limit, notes = source.length_limit, []
    if config.model.train_backend == "megatron":
        model = Architecture.of(source)
        limit = model.length_limit
        with problems.caught():
            check_flags(model, config.megatron)
        problems.add(*placement_problems(model, config.layout, config.placement, world_size))
        with problems.caught():
            replays = config.spec.replays_routes
            notes += check_experts(model, config.layout, replays_routes=replays)
    if config.spec.runs_vllm:
        problems.add(*vllm.layout_problems(config, world_size))
    if source.quantization:
        notes.append(source.quantization.note)
    problems.add(*in_any_task(config, lambda own: _length_problems(own, limit)))
    if tokens := config.model.seq_length:
        limit = LengthLimit("--seq-length", tokens)
    return limit, notes


def _length_problems(config: Config, limit: LengthLimit) -> Iterator[str]:
    total, context = config.model.seq_length, config.episodes.rollout_max_context_len
    if total and total > limit.tokens:
        yield f"--seq-length {total} is above {limit}"
    elif context and context > limit.tokens:
        yield f"--rollout-max-context-len {context} is above {limit}"
    has_prompts = config.data.prompt_data or config.evaluation.eval_prompt_data
    only_scores_answers = config.mix.eval_expert_data and not has_prompts
    if config.episodes.is_on or not config.spec.generates or only_scores_answers:
        return
    responses = {"--rollout-max-response-len": config.train_sampling.max_new_tokens}
    if config.evaluation.eval_prompt_data and (own := config.evaluation.eval_max_response_len):
        trains = config.data.prompt_data
        responses = (responses if trains else {}) | {"--eval-max-response-len": own}
    for flag, tokens in responses.items():
        room = LengthLimit("--seq-length", total) if total else limit
        if tokens != total and tokens >= room.tokens:
            yield f"{flag} {tokens} leaves a prompt no room within {room}; lower it"


def check_inputs(config: Config, problems: Problems, *, generates: bool = True) -> None:
    """Looks whether the files are there. A rank that only trains needs no prompts or rewards."""
    names = ["expert_data", "eval_expert_data"]
    names += ["custom_advantage_function_path", "custom_loss_function_path"]
    if generates and config.spec.generates:
        names += ["prompt_data", "eval_prompt_data", "custom_rm_path"]
        names += ["tools", "environment", "custom_agent_function_path"]
        problems.add(*(vllm.installation_problems() if config.spec.runs_vllm else ()))
    for name in names:
        for path in config.paths(name):
            _check_path(flag_name(name), path, problems)
    with problems.caught():
        problems.add(*_missing_checkpoints(config.model.pretrained_checkpoint, config.saving))


def _check_path(flag: str, path: str, problems: Problems) -> None:
    if is_lost(path):
        problems.add(f"{flag} {path} was an object given to megatron_rl.train; give it again")
    elif flag.endswith("-data"):
        with problems.caught(f"{flag}: "):
            check_present(path)
    elif (file := path.rpartition(":")[0]).endswith(".py") and not Path(file).is_file():
        problems.add(f"cannot load {flag} {path}: there is no such file")


def _missing_checkpoints(weights: str | None, saving: SavingConfig) -> Iterator[str]:
    if weights and not find_checkpoint(Path(weights)):
        yield f"--pretrained-checkpoint {weights} holds no torch_dist checkpoint"
    # A requeued job goes on from --save, whatever has become of --load.
    folders = [Path(folder) for folder in (saving.load, saving.save) if folder]
    needs_one = saving.loads_another_run and saving.ckpt_step is None
    if needs_one and not any(map(find_checkpoint, folders)):
        yield f"--load {saving.load} holds no checkpoint"


def with_stand_ins(config: Config) -> tuple[Config, list[str]]:
    """Lets a plan go on without a file that only the cluster has, where the model's own will do."""
    template, notes = config.data.chat_template, []
    for name in ("ref_load", "critic_load"):
        if (path := config.get(name)) and path.startswith((".", "/")) and not Path(path).exists():
            config = config.changed(**{name: config.model.hf_checkpoint})
            flag = flag_name(name)
            notes.append(f"{flag} {path} is not on this machine, so it is sized as the model")
    if template and not Path(template).exists():
        config = config.changed(chat_template=None)
        notes.append(f"--chat-template {template} is not on this machine, so the model's is used")
    return config, notes


def check_logs(config: Config, problems: Problems) -> None:
    """Looks whether this machine can write what the run will."""
    saving, recordings = config.saving, config.replay.save_debug_rollout_data
    folders = {
        "--save": saving.save,
        "--tensorboard-dir": saving.tensorboard_dir,
        "--save-debug-rollout-data": recordings and fill_template(recordings, 0).parent,
    }
    for flag, folder in folders.items():
        with problems.caught():
            if folder:
                check_writable(Path(folder), flag)
    problems.add(*foreign_files(config))
    if saving.wandb_project and find_spec("wandb") is None:
        problems.add("--wandb-project needs the wandb library; pip install wandb")
    elif saving.wandb_project and os.environ.get("RANK", "0") == "0":  # Only that rank logs.
        problems.add(*login_problems())


def count_steps(batch: BatchConfig, rows: int, rows_a_step: int) -> int:
    if batch.train_iters:
        return batch.train_iters
    return math.ceil(Fraction(str(batch.num_epoch)) * rows / rows_a_step)


def problems_with_steps(config: Config, steps: int) -> Iterator[str]:
    optimizer, start = config.optimizer, config.monitoring.profile_step_start
    decay_steps = optimizer.lr_decay_iters or steps
    if optimizer.lr_decay_style != "constant" and optimizer.lr_warmup_iters >= decay_steps:
        yield (
            f"--lr-warmup-iters {optimizer.lr_warmup_iters} must be below the {decay_steps} steps "
            "of the decay; lower it or raise --lr-decay-iters"
        )
    if config.monitoring.profile and start >= steps:
        yield f"--profile-step-start {start} leaves none of the {steps} steps to trace; lower it"
