"""A run's plan: its model, data and length, all checked before the weights load."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.megatron.libraries import library_notes
from megatron_rl.backends.vllm import requirements as vllm
from megatron_rl.batch.share import SampleShare
from megatron_rl.config import BatchConfig, Config, LossConfig, Mode, RunSpec
from megatron_rl.config.checks import check_for_planning
from megatron_rl.config.flags import read_flags
from megatron_rl.config.implied import with_importance_correction, without_reward
from megatron_rl.config.notes import correction_note
from megatron_rl.config.settings import flag_name
from megatron_rl.config.tasks import of_task
from megatron_rl.data.demonstrations import Demonstrations, with_trained_marked
from megatron_rl.data.shares import Shares
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.export import is_fp32_export
from megatron_rl.models.hub import find_folder
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.adapters import plan_adapter
from megatron_rl.planning.chat_format import plan_codec
from megatron_rl.planning.critic import FLAG as CRITIC_FLAG
from megatron_rl.planning.critic import CriticPlan, plan_critic
from megatron_rl.planning.frozen_models import FLAGS, FrozenPlan, check_length, plan_frozen_models
from megatron_rl.planning.images import (
    check_flags_apply,
    image_refusal,
    with_image_settings,
    with_warm_ups_processor,
)
from megatron_rl.planning.inputs import response_room
from megatron_rl.planning.output_checks import check_export_folders
from megatron_rl.planning.preflight import (
    Machine,
    check_inputs,
    check_logs,
    check_model,
    count_steps,
    fit_to_machine,
    problems_with_steps,
    with_stand_ins,
)
from megatron_rl.planning.tasks import TaskPlan, naming_task
from megatron_rl.record import KEPT_FLOOR, TOP_LOG_PROBS
from megatron_rl.replay.provenance import differing_settings, provenance
from megatron_rl.replay.recording import oldest_version
from megatron_rl.rollout.injection import require_log_probs
from megatron_rl.rollout.recordings import Recordings
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import ALONE, Job
from megatron_rl.runtime.ranks import THIS_PROCESS, Node, Ranks
from megatron_rl.samples import MAX_REWARD, Sample
from megatron_rl.util.files import fill_template
from megatron_rl.util.problems import Problems, refuse
from megatron_rl.util.text import counted, excerpt
from megatron_rl.util.user_code import load_function


@dataclass(frozen=True)
class Plan:
    config: Config
    source: ModelSource
    codec: Codec
    limit: LengthLimit
    steps: int = 0
    recordings: Recordings | None = None
    tasks: dict[str, TaskPlan] = field(default_factory=dict)  # An outline has none.
    demonstrations: Demonstrations | None = None
    held_out: dict[str, Demonstrations] = field(default_factory=dict)
    adapter: Adapter | None = None
    frozen: dict[str, FrozenPlan] = field(default_factory=dict)  # By the column that each fills.
    critic: CriticPlan | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def spec(self) -> RunSpec:
        return self.config.spec

    @property
    def other_models(self) -> dict[str, FrozenPlan | CriticPlan]:
        """Returns those that a flag names, by that flag."""
        critic = {CRITIC_FLAG: self.critic} if self.critic and self.critic.name else {}
        return {**{FLAGS[column]: own for column, own in self.frozen.items()}, **critic}

    @property
    def other_limits(self) -> dict[str, LengthLimit]:
        return {f"{flag} {own.name}": own.limit for flag, own in self.other_models.items()}

    @property
    def shares(self) -> Shares:
        return Shares({name: task.weight for name, task in self.config.tasks.items()})

    @property
    def prompt_count(self) -> int:
        return sum(task.prompts.count for task in self.tasks.values() if task.prompts)

    @property
    def has_images(self) -> bool:
        """Whether any of the data that has been read has one."""
        prompts = (rows for task in self.tasks.values() for rows in task.sets())
        shown = filter(None, (self.demonstrations, *self.held_out.values()))
        return any(rows.image_tokens for rows in prompts) or any(rows.has_images for rows in shown)

    def steps_under(self, batch: BatchConfig) -> int:
        """Returns the length that those settings give a run on this data."""
        if self.spec.mode is Mode.SUPERVISED and self.demonstrations:
            return count_steps(batch, len(self.demonstrations), batch.rows_per_supervised_step)
        if self.prompt_count:
            return count_steps(batch, self.prompt_count, batch.grpo_prompts_per_step)
        return batch.train_iters or self.steps

    def provenance(self, world_size: int, *, held_out: bool = False) -> dict[str, Any]:
        layout, bf16, vllm = self.spec.generator.layout, self.config.model.bf16, self.spec.runs_vllm
        sampling = attrgetter("eval_sampling" if held_out else "train_sampling")
        tasks = {name: sampling(own) for name, own in self.config.by_task.items()}
        parts = sampling(self.config), self.codec, layout, world_size
        return provenance(*parts, bf16=bf16, from_vllm=vllm, tasks=tasks)

    def describe(self) -> Iterator[tuple[str, str]]:
        batch, prompts = self.config.batch, self.prompt_count
        if self.demonstrations:
            rows = f"{counted(len(self.demonstrations), 'row')} from {self.config.mix.expert_data}"
            count = demonstration_count(batch.samples_per_step, self.config.mix.expert_data_ratio)
            yield "experts", rows + (f", {count} a step" if prompts else "")
            if self.spec.mode is Mode.SUPERVISED:
                yield (
                    "trained",
                    excerpt(with_trained_marked(self.demonstrations[0], self.codec), 400),
                )
        for name, path in self.config.mix.eval_expert_data:
            yield f"loss {name}", f"{counted(len(self.held_out[name]), 'held-out row')} from {path}"
        if self.critic:
            yield "critic", self.critic.describe()
        if self.recordings:
            yield "replay", f"{self.recordings.flag} {self.recordings.template}"
        for name, task in self.tasks.items():
            if name and task.summary:
                share = f", with {float(self.shares.share(name)):.1%} of the prompts"
                yield "task", name + share * bool(prompts)
            yield from task.describe()
        if self.spec.mode is Mode.SUPERVISED:
            rows = counted(batch.rows_per_supervised_step, "row")
            yield "steps", f"{self.steps:,} supervised, of {rows}"
        elif self.steps:
            groups = counted(batch.grpo_prompts_per_step, "prompt")
            groups += f" x {counted(batch.grpo_group_size, 'sample')}"
            yield "steps", f"{self.steps:,}, of {groups if prompts else 'one recording each'}"
        for note in (*self.notes, *(note for task in self.tasks.values() for note in task.notes())):
            yield "note", note


def make_plan(config: Config, world_size: int, job: Job = ALONE) -> Plan:
    """Collective over `job`. One process alone may also plan for any `world_size`."""
    node, problems = Node.among(job.everyone), Problems()
    check_logs(config, problems)
    plan = _plan_model(config, world_size, job, node, problems)
    tasks = plan.tasks.values()
    # Only now is it known whether an environment has a reward.
    if any(task.episodes for task in tasks) and not any(task.has_reward for task in tasks):
        plan = replace(plan, config=without_reward(plan.config))
    if config.spec.generates:
        plan = _with_inputs(plan, job)
    if path := config.mix.expert_data:
        is_alone = not config.spec.generates  # Then --prompt-template can be for nothing else.
        shown = Demonstrations(
            path, config.data, plan.codec, plan.limit, node, needs_template=is_alone
        )
        plan = replace(plan, demonstrations=shown, notes=plan.notes + shown.notes)
        if config.spec.mode is Mode.SUPERVISED:
            plan = replace(plan, steps=plan.steps_under(config.batch))
    plan = _with_held_out(plan, node)
    _check_frozen_lengths(plan)
    if plan.spec.mode is not Mode.REPLAY:
        check_flags_apply(config, has_images=plan.has_images)
    for name in ("custom_advantage_function_path", "custom_loss_function_path"):
        if function := getattr(config.loss, name):
            load_function(function, flag_name(name))
    refuse(problems_with_steps(config, plan.steps))
    check_export_folders(config, plan.steps, plan.source.folder, _named(plan))
    return _with_recordings(plan, job.everyone)


def make_evaluation_plan(config: Config, world_size: int, job: Job = ALONE) -> Plan:
    node = Node.among(job.everyone)
    plan = _with_held_out(_plan_model(config, world_size, job, node, Problems()), node)
    return _with_inputs(plan, job) if config.paths("eval_prompt_data") else plan


def make_outline(argv: Sequence[str], world_size: int, machine: Machine) -> Plan:
    """Checks train's flags as if on that machine. It reads no data, and runs no user's code."""
    problems, absent = Problems(), Problems()
    config, notes = check_for_planning(read_flags(argv, problems), problems)
    config, stood_in = with_stand_ins(config)
    plan = _outline(config, world_size, machine, problems) if config.model.hf_checkpoint else None
    problems.refuse(config.origin.spellings)
    assert plan
    check_inputs(config, absent)
    notes += (f"not checked, as it is not on this machine: {problem}" for problem in absent)
    return replace(plan, notes=plan.notes + notes + stood_in)


def check_alone(config: Config, world_size: int, problems: Problems) -> None:
    """Adds the problems that `make_plan` would start with, without waiting for other ranks."""
    plan = _outline(config, world_size, Machine.here(), problems)
    check_inputs(config, problems)
    check_logs(config, problems)
    _check_exports(plan, problems)


def _plan_model(config: Config, world_size: int, job: Job, node: Node, problems: Problems) -> Plan:
    plan = _outline(config, world_size, Machine.here(), problems, node)
    check_inputs(config, problems, generates=job.generates)
    on_gpus = current_device().type == "cuda"
    problems.add(*(vllm.problems_on_cpus(config) if config.spec.runs_vllm and not on_gpus else ()))
    _check_exports(plan, problems)
    problems.refuse(config.origin.spellings)
    assert plan
    if not plan.config.model.bf16:  # Transformer Engine would otherwise multiply in TF32.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    if config.model.train_backend == "megatron":
        plan.notes.extend(library_notes())
    if config.spec.runs_vllm and config.model.deterministic_mode:
        plan.notes.append(vllm.repeatability_note(on_gpus=on_gpus))
    tasks = {}
    for name, own in plan.config.by_task.items():
        with naming_task(name):
            tasks[name] = TaskPlan.of(own, plan.config, plan.codec, plan.limit, job)
    # Demonstrations then show the tools of the top level, as its tasks' prompts do.
    alike = (task.codec for task in tasks.values() if task.renders_as(plan.config))
    return replace(plan, tasks=tasks, codec=next(alike, plan.codec))


def _outline(
    config: Config, world_size: int, machine: Machine, problems: Problems, node: Node = THIS_PROCESS
) -> Plan | None:
    """Collective. Goes as far as it can, and returns None if the model cannot be read."""
    config, steps = fit_to_machine(config, machine, problems), config.batch.train_iters or 0
    problems.add(*(problems_with_steps(config, steps) if steps else ()))
    if max(config.monitoring.profile_ranks, default=0) >= world_size:
        problems.add(f"--profile-ranks must be below the world size of {world_size}")
    with problems.caught():
        name = config.model.hf_checkpoint
        source = ModelSource(name, node.once(lambda: find_folder(name)))
        inherited: list[str] = []
        config = with_warm_ups_processor(config, source, inherited)
        source = with_image_settings(source, config)
        limit, notes = check_model(config, source, world_size, problems)
        notes += inherited
        plan = Plan(config, source, plan_codec(config, source, notes), limit, steps, notes=notes)
        with problems.caught():
            plan = replace(plan, adapter=plan_adapter(config, source, notes))
        with problems.caught():
            plan = replace(
                plan, frozen=plan_frozen_models(config.spec, config.loss, plan.codec, node.ranks)
            )
        with problems.caught():
            plan = replace(plan, critic=plan_critic(config, plan.codec, plan.adapter, node.ranks))
        others = {flag: own.source for flag, own in plan.other_models.items()}
        plan.codec.images.refusal = plan.codec.images.refusal or image_refusal(config, others)
        for own in (source, *(frozen.origin.source for frozen in plan.frozen.values())):
            if config.model.bf16 and is_fp32_export(own):
                notes.append(
                    f"{own.name} was exported in fp32, and bf16 rounds a small update of it away; "
                    "pass --fp32, or start from its adapter with --lora-adapter-path"
                )
        return plan
    return None


def _named(plan: Plan) -> dict[str, str | None]:
    return {flag: own.name for flag, own in plan.other_models.items()}


def _check_exports(plan: Plan | None, problems: Problems) -> None:
    """A run that counts its length in epochs is checked later, once its rows are read."""
    with problems.caught():
        if plan and plan.steps:
            check_export_folders(plan.config, plan.steps, plan.source.folder, _named(plan))


def _check_frozen_lengths(plan: Plan) -> None:
    for name, task in plan.tasks.items():
        with naming_task(name):
            if task.episodes:
                check_length(
                    plan.other_limits, task.longest_sequence(), "lower --rollout-max-context-len"
                )
            elif task.prompts:
                mend = "lower --rollout-max-response-len or --rollout-max-prompt-len"
                check_length(plan.other_limits, sum(next(task.longest_requests())), mend)


def _with_inputs(plan: Plan, job: Job) -> Plan:
    lengths, notes, tasks = {}, list(plan.notes), dict(plan.tasks)
    for name, own in plan.config.by_task.items():
        with naming_task(name):
            lengths[name], found = response_room(own, tasks[name].codec, plan.limit, job)
        notes += (of_task(name, note) for note in found)
    config = plan.config.changed_by_task(lengths)
    scored = min((limit.tokens for limit in plan.other_limits.values()), default=math.inf)
    for name, own in config.by_task.items():
        with naming_task(name):
            if own.data.prompt_data or own.evaluation.eval_prompt_data:
                tasks[name] = tasks[name].with_inputs(own, scored, job)
    plan = replace(plan, config=config, tasks=tasks, notes=notes)
    return replace(plan, steps=plan.steps_under(config.batch) if plan.prompt_count else 0)


def _with_held_out(plan: Plan, node: Node) -> Plan:
    sets = {
        name: Demonstrations(path, plan.config.data, plan.codec, plan.limit, node, held_out=True)
        for name, path in plan.config.mix.eval_expert_data
    }
    notes = [note for rows in sets.values() for note in rows.notes]
    return replace(plan, held_out=sets, notes=plan.notes + notes)


def _with_recordings(plan: Plan, ranks: Ranks) -> Plan:
    """For a replay or an injection, checks that every recording is there, and reads the first."""
    replay = plan.config.replay
    if plan.spec.replays_routes:
        architecture = Architecture.of(plan.source)

    def check_sample(sample: Sample) -> None:
        plan.source.check_tokens(sample.prompt_tokens, "its prompt")
        if sample.response_tokens:
            plan.source.check_tokens(sample.response_tokens, "its response")
        plan.codec.images.check(sample.prompt_tokens + sample.response_tokens, sample.images)
        plan.limit.check(
            len(sample.prompt_tokens),
            len(sample.response_tokens),
            "use the model that it was recorded with",
        )
        length = len(sample.prompt_tokens) + len(sample.response_tokens)
        check_length(plan.other_limits, length, "use one that takes this recording's samples")
        if abs(sample.reward or 0) > MAX_REWARD:
            raise InputError(f"its reward of {sample.reward:g} is beyond ±{MAX_REWARD:g}")
        if replay.ci_inject_rollout_data_max_logprob_diff is not None:
            require_log_probs(sample, "--ci-inject-rollout-data-max-logprob-diff")
        if plan.config.loss.rl_importance_sampling_truncation_coef:
            require_log_probs(sample, "--rl-importance-sampling-truncation-coef")
        elif plan.config.loss.loss_name == "dppo":
            require_log_probs(sample, "--policy-loss dppo")
        if plan.spec.replays_routes and sample.response_tokens:
            architecture.check_routes(sample)

    if replay.load_debug_rollout_data:
        template, flag = replay.load_debug_rollout_data, "--load-debug-rollout-data"
    elif replay.ci_inject_rollout_data_path:
        template, flag = replay.ci_inject_rollout_data_path, "--ci-inject-rollout-data-path"
    else:
        return plan
    first = replay.ci_inject_rollout_data_start_rollout_id
    if first >= plan.steps:
        raise InputError(
            f"--ci-inject-rollout-data-start-rollout-id {first} would inject nothing: "
            f"this run's last id is {plan.steps - 1}"
        )
    recordings = Recordings(template, flag, check_sample, ranks)
    recordings.check_present(range(first, plan.steps))
    samples, metadata = recordings.load(first)
    _check_listed(plan.config.loss, samples, recordings)
    if plan.spec.mode is Mode.REPLAY:
        ours = plan.provenance(ranks.size)
        for name, difference in differing_settings(ours, metadata).items():
            if name in ("temperature", "tokenizer_fingerprint"):
                raise InputError(
                    f"{flag}: this run has {difference} in the recording, so its log-probs would "
                    "be of another distribution; use the recording's"
                )
        is_corrected = plan.config.loss.is_corrected
        from_vllm = metadata.get("rollout_backend") == "vllm"
        if not is_corrected and (from_vllm or _are_stale(recordings, plan.steps)):
            config = with_importance_correction(plan.config)
            note = correction_note(config, are_stale=not from_vllm)
            plan = replace(plan, config=config, notes=[*plan.notes, note])
    return replace(plan, recordings=recordings)


def _check_listed(loss: LossConfig, samples: SampleShare, recordings: Recordings) -> None:
    """Collective. Only the sampler knew what these losses need."""
    names = {name for record in samples.own.values() for name in record.columns}
    found = set(recordings.ranks.concatenate(sorted(names)))
    if loss.use_score_centering and TOP_LOG_PROBS not in found:
        raise InputError(
            f"{recordings.flag}: --use-score-centering needs the column {TOP_LOG_PROBS}; record "
            "with that flag"
        )
    if loss.rollout_sampling_replay and KEPT_FLOOR not in found:
        raise InputError(
            f"{recordings.flag}: --rollout-sampling-replay needs the column {KEPT_FLOOR}; record "
            "under top-p or top-k, or leave the flag out"
        )


def _are_stale(recordings: Recordings, steps: int) -> bool:
    """Collective. Any step may be the first with a stale token, so the ranks share them all out."""
    ranks = recordings.ranks

    def is_stale(step: int) -> bool:
        with suppress(InputError):  # If the run gets to that step, it refuses the recording then.
            oldest = oldest_version(fill_template(recordings.template, step))
            return oldest is not None and oldest < step
        return False

    for first in range(1, steps, ranks.size):
        step = first + ranks.rank
        if any(ranks.gather(step < steps and is_stale(step))):
            return True
    return False
