"""A run's plan: its model, data and length, all checked before the weights load."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.megatron.libraries import library_notes
from megatron_rl.backends.vllm import requirements as vllm
from megatron_rl.config import BatchConfig, Config, Mode, RunSpec
from megatron_rl.config.checks import check_for_planning
from megatron_rl.config.flags import read_flags
from megatron_rl.config.implied import with_importance_correction, without_reward
from megatron_rl.config.notes import correction_note
from megatron_rl.config.settings import flag_name
from megatron_rl.data.demonstrations import Demonstrations, with_trained_marked
from megatron_rl.episodes.host import Toolkit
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
from megatron_rl.planning.episodes import EpisodePlan, plan_episodes
from megatron_rl.planning.frozen_models import FrozenPlan, check_length, plan_frozen_models
from megatron_rl.planning.inputs import Inputs, InputSummary, load_inputs, with_response_room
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
from megatron_rl.replay.provenance import differing_settings, provenance
from megatron_rl.replay.recording import oldest_version
from megatron_rl.rollout.injection import require_log_probs
from megatron_rl.rollout.recordings import Recordings
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import ALONE, Job
from megatron_rl.runtime.ranks import THIS_PROCESS, Node, Ranks
from megatron_rl.samples import MAX_REWARD, Sample, SamplingParams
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
    summary: InputSummary | None = None  # A run that generates nothing has no prompts or rewards.
    inputs: Inputs | None = None  # Only a rank that generates has those themselves.
    demonstrations: Demonstrations | None = None
    held_out: dict[str, Demonstrations] = field(default_factory=dict)
    episodes: EpisodePlan | None = None
    adapter: Adapter | None = None
    frozen: dict[str, FrozenPlan] = field(default_factory=dict)  # By the column that each fills.
    notes: list[str] = field(default_factory=list)

    @property
    def spec(self) -> RunSpec:
        return self.config.spec

    def steps_under(self, batch: BatchConfig) -> int:
        """Returns the length that those settings give a run on this data."""
        if self.spec.mode is Mode.SUPERVISED and self.demonstrations:
            return count_steps(batch, len(self.demonstrations), batch.rows_per_supervised_step)
        if self.summary and self.summary.prompts:
            return count_steps(batch, self.summary.prompts.count, batch.grpo_prompts_per_step)
        return batch.train_iters or self.steps

    def longest_requests(self) -> Iterator[tuple[int, int]]:
        """Yields the longest prompt and the longest response of each set, in tokens."""
        if self.summary and self.summary.prompts:
            yield self.summary.prompts.longest, self.config.train_sampling.max_new_tokens
        for held_out in self.summary.eval_sets.values() if self.summary else ():
            yield held_out.longest, self.config.eval_sampling.max_new_tokens

    def longest_sequence(self) -> float:
        """Returns the most tokens that the generator will see in one."""
        if self.episodes:
            return self.episodes.runner.context_limit(self.limit)
        return max(map(sum, self.longest_requests()), default=0)

    def provenance(self, sampling: SamplingParams, world_size: int) -> dict[str, Any]:
        layout, bf16, vllm = self.spec.generator.layout, self.config.model.bf16, self.spec.runs_vllm
        return provenance(sampling, self.codec, layout, world_size, bf16=bf16, from_vllm=vllm)

    def describe(self) -> Iterator[tuple[str, str]]:
        batch, summary = self.config.batch, self.summary
        prompts, eval_sets = (summary.prompts, summary.eval_sets) if summary else (None, {})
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
        if self.recordings:
            yield "replay", f"{self.recordings.flag} {self.recordings.template}"
        if prompts:
            yield "prompts", prompts.description
        for name, held_out in eval_sets.items():
            yield f"eval {name}", held_out.description
        sets = [rows for rows in (prompts, *eval_sets.values()) if rows]
        if summary:
            yield "example", excerpt(sets[0].example, 400)
            yield from self.episodes.describe(self.codec, self.limit) if self.episodes else ()
            yield "reward", summary.reward
        if self.spec.mode is Mode.SUPERVISED:
            rows = counted(batch.rows_per_supervised_step, "row")
            yield "steps", f"{self.steps:,} supervised, of {rows}"
        elif self.steps:
            groups = counted(batch.grpo_prompts_per_step, "prompt")
            groups += f" x {counted(batch.grpo_group_size, 'sample')}"
            yield "steps", f"{self.steps:,}, of {groups if prompts else 'one recording each'}"
        for note in (*self.notes, *(note for rows in sets for note in rows.notes)):
            yield "note", note


def make_plan(config: Config, world_size: int, job: Job = ALONE) -> Plan:
    """Collective over `job`. One process alone may also plan for any `world_size`."""
    node, problems = Node.among(job.everyone), Problems()
    check_logs(config, problems)
    plan = _plan_model(config, world_size, job, node, problems)
    has_reward = config.reward.count or not plan.episodes or plan.episodes.toolkit.gives_reward
    if not has_reward:  # Only now is it known whether an environment has one.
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
    for name in ("custom_advantage_function_path", "custom_loss_function_path"):
        if function := getattr(config.loss, name):
            load_function(function, flag_name(name))
    refuse(problems_with_steps(config, plan.steps))
    check_export_folders(config, plan.steps, plan.source.folder, plan.frozen)
    return _with_recordings(plan, job.everyone)


def make_evaluation_plan(config: Config, world_size: int, job: Job = ALONE) -> Plan:
    node = Node.among(job.everyone)
    plan = _with_held_out(_plan_model(config, world_size, job, node, Problems()), node)
    return _with_inputs(plan, job) if config.evaluation.eval_prompt_data else plan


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
    if episodes := plan_episodes(config.episodes, config.data.system_prompt, job):
        if schemas := episodes.toolkit.schemas:  # Prompts and demonstrations then both show them.
            plan = replace(plan, codec=plan_codec(config, plan.source, [], tools=schemas))
        episodes.runner.parser(plan.codec)
    return replace(plan, episodes=episodes)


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
        limit, notes = check_model(config, source, world_size, problems)
        plan = Plan(config, source, plan_codec(config, source, notes), limit, steps, notes=notes)
        with problems.caught():
            plan = replace(plan, adapter=plan_adapter(config, source, notes))
        with problems.caught():
            plan = replace(
                plan, frozen=plan_frozen_models(config.spec, config.loss, plan.codec, node.ranks)
            )
        for own in (source, *(frozen.origin.source for frozen in plan.frozen.values())):
            if config.model.bf16 and is_fp32_export(own):
                notes.append(
                    f"{own.name} was exported in fp32, and bf16 rounds a small update of it away; "
                    "pass --fp32, or start from its adapter with --lora-adapter-path"
                )
        return plan
    return None


def _check_exports(plan: Plan | None, problems: Problems) -> None:
    """A run that counts its length in epochs is checked later, once its rows are read."""
    with problems.caught():
        if plan and plan.steps:
            check_export_folders(plan.config, plan.steps, plan.source.folder, plan.frozen)


def _check_frozen_lengths(plan: Plan) -> None:
    frozen = plan.frozen
    if plan.episodes:
        longest = plan.episodes.runner.context_limit(plan.limit)
        check_length(frozen, longest, "lower --rollout-max-context-len")
    elif plan.summary and plan.summary.prompts:
        longest = sum(next(plan.longest_requests()))
        check_length(
            frozen, longest, "lower --rollout-max-response-len or --rollout-max-prompt-len"
        )


def _with_inputs(plan: Plan, job: Job) -> Plan:
    toolkit = plan.episodes.toolkit if plan.episodes else Toolkit()
    config, notes = with_response_room(plan.config, plan.codec, plan.limit, job)
    plan = replace(plan, config=config, notes=plan.notes + notes)
    inputs, summary = load_inputs(
        plan.config, plan.codec, plan.limit, toolkit, job, _tightest(plan)
    )
    if plan.episodes:
        plan.episodes.check_room(summary, plan.limit)
    plan = replace(plan, inputs=inputs, summary=summary)
    return replace(plan, steps=plan.steps_under(plan.config.batch) if summary.prompts else 0)


def _tightest(plan: Plan) -> float:
    """Returns the most tokens that a prompt may have under the limits that are checked later."""
    if plan.episodes:
        return plan.episodes.runner.context_limit(plan.limit) - 1
    scored = min((frozen.limit.tokens for frozen in plan.frozen.values()), default=math.inf)
    return scored - plan.config.train_sampling.max_new_tokens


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
        plan.limit.check(
            len(sample.prompt_tokens),
            len(sample.response_tokens),
            "use the model that it was recorded with",
        )
        length = len(sample.prompt_tokens) + len(sample.response_tokens)
        check_length(plan.frozen, length, "use one that takes this recording's samples")
        if abs(sample.reward or 0) > MAX_REWARD:
            raise InputError(f"its reward of {sample.reward:g} is beyond ±{MAX_REWARD:g}")
        if replay.ci_inject_rollout_data_max_logprob_diff is not None:
            require_log_probs(sample, "--ci-inject-rollout-data-max-logprob-diff")
        if plan.config.loss.rl_importance_sampling_truncation_coef:
            require_log_probs(sample, "--rl-importance-sampling-truncation-coef")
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
    _, metadata = recordings.load(first)
    if plan.spec.mode is Mode.REPLAY:
        ours = plan.provenance(plan.config.train_sampling, ranks.size)
        for name, difference in differing_settings(ours, metadata).items():
            if name in ("temperature", "tokenizer_fingerprint"):
                raise InputError(
                    f"{flag}: this run has {difference} in the recording, so its log-probs would "
                    "be of another distribution; use the recording's"
                )
        is_corrected = plan.config.loss.rl_importance_sampling_truncation_coef
        from_vllm = metadata.get("rollout_backend") == "vllm"
        if not is_corrected and (from_vllm or _are_stale(recordings, plan.steps)):
            config = with_importance_correction(plan.config)
            note = correction_note(config, are_stale=not from_vllm)
            plan = replace(plan, config=config, notes=[*plan.notes, note])
    return replace(plan, recordings=recordings)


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
