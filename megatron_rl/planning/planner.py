"""Makes a run's plan, and refuses what cannot work, before the weights load."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

from megatron_rl.backends.megatron.libraries import library_notes
from megatron_rl.backends.vllm import requirements as vllm
from megatron_rl.config import Config, Mode
from megatron_rl.config.checks import check_for_planning
from megatron_rl.config.flags import read_flags
from megatron_rl.config.implied import without_reward
from megatron_rl.config.settings import flag_name
from megatron_rl.config.tasks import of_task
from megatron_rl.data.demonstrations import Demonstrations
from megatron_rl.models.export import is_fp32_export
from megatron_rl.models.hub import find_folder
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.adapters import plan_adapter
from megatron_rl.planning.chat_format import plan_codec
from megatron_rl.planning.critic import plan_critic
from megatron_rl.planning.frozen_models import check_length, plan_frozen_models
from megatron_rl.planning.images import (
    check_flags_apply,
    image_refusal,
    with_image_settings,
    with_warm_ups_processor,
)
from megatron_rl.planning.inputs import response_room
from megatron_rl.planning.output_checks import check_export_folders
from megatron_rl.planning.plan import Plan
from megatron_rl.planning.preflight import (
    Machine,
    check_inputs,
    check_logs,
    check_model,
    fit_to_machine,
    problems_with_steps,
    with_stand_ins,
)
from megatron_rl.planning.recordings import with_recordings
from megatron_rl.planning.tasks import TaskPlan, naming_task
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import ALONE, Job
from megatron_rl.runtime.ranks import THIS_PROCESS, Node
from megatron_rl.util.problems import Problems, refuse
from megatron_rl.util.user_code import load_function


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
    return with_recordings(plan, job.everyone)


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
