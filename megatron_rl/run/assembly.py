"""Builds a run's parts from its plan."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from torch import Tensor

from megatron_rl.backends.frozen import CriticOrigin, ModelOrigin
from megatron_rl.backends.protocols import Actor
from megatron_rl.backends.towers import load_frozen_towers
from megatron_rl.backends.vllm.backend import with_vllm
from megatron_rl.checkpoint.resume import weights_folder
from megatron_rl.checkpoint.store import Store
from megatron_rl.config import DataConfig, Mode, ModelSettings, RunSpec
from megatron_rl.console import Console
from megatron_rl.data.shares import Shares
from megatron_rl.data.stream import Stream
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.precision import Precision
from megatron_rl.planning.adapters import check_base_copies, check_end_tokens
from megatron_rl.planning.identity import sample_identity
from megatron_rl.planning.images import may_meet_images
from megatron_rl.planning.plan import Plan
from megatron_rl.planning.tasks import naming_task
from megatron_rl.rewards.scorer import Scorer, TaskRewards
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.evaluation import EvalSet, Evaluator
from megatron_rl.rollout.injection import InjectedRollouts
from megatron_rl.rollout.partial_pool import PartialPool
from megatron_rl.rollout.policies import Partial, pool_policy
from megatron_rl.rollout.pool import RolloutPool
from megatron_rl.rollout.prompt_stream import PromptStream
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.sources import ReplayedRollouts, RolloutSource
from megatron_rl.rollout.tasks import RolloutTask
from megatron_rl.rollout.worker import RolloutWorker
from megatron_rl.run.critic import Critic
from megatron_rl.run.held_out_loss import HeldOutLoss
from megatron_rl.run.loop import RunParts
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Node
from megatron_rl.util.keys import derive_seed


class BackendModule(Protocol):
    def build_actor(
        self,
        spec: RunSpec,
        codec: Codec,
        steps: int,
        job: Job,
        weights: Path | None = None,
        adapter: Adapter | None = None,
        others: Mapping[str, ModelOrigin] | None = None,
        critic: CriticOrigin | None = None,
    ) -> Actor: ...

    def read_hf_tensors(
        self, checkpoint: Path, settings: ModelSettings, source: ModelSource, precision: Precision
    ) -> Iterator[tuple[str, Tensor]]: ...

    def read_merged_tensors(
        self,
        origin: ModelOrigin,
        adapter: Adapter,
        settings: ModelSettings,
        check: Callable[[str], None],
        precision: Precision,
    ) -> Iterator[tuple[str, Tensor]]: ...


def backend_module(name: str) -> BackendModule:
    """Imports it only now, as that is slow and the other backend's library is not needed."""
    if name == "hf":
        from megatron_rl.backends.hf import backend as hf

        return hf
    from megatron_rl.backends.megatron import backend as megatron

    return megatron


def assemble(
    plan: Plan, job: Job, note: Callable[[str], None] = print, *, starts_to_learn: bool = False
) -> RunParts:
    """Collective. Loads the model. A resumed run, or an evaluation, does not start to learn."""
    config, actor = plan.config, _build_actor(plan, job, note, starts_to_learn)
    for text in actor.notes:
        note(text)
    folder = "vllm_generator" if plan.spec.runs_vllm else "generator"  # Their forms differ.
    behaviour = BehaviourPolicy(
        actor.sync_weights, actor.generator_weights, config.placement, job, folder
    )
    worker, recorder = _build_worker(plan, actor, job), _build_recorder(plan, job)
    evaluator = demonstrations = held_out_loss = None
    if plan.held_out:
        held_out_loss = HeldOutLoss(
            config.evaluation, plan.held_out, actor, job.everyone, plan.spec.trains
        )
    if sets := dict(_eval_sets(plan)):
        evaluator = Evaluator(sets, worker, behaviour, recorder)
    if plan.demonstrations:
        seed = derive_seed(config.model.seed, "experts")
        demonstrations = Stream(plan.demonstrations, shuffle=config.data.rollout_shuffle, seed=seed)
    return RunParts(
        spec=plan.spec,
        source=_build_source(plan, worker, behaviour, note),
        demonstrations=demonstrations,
        recorder=recorder,
        trainer=actor.trainer,
        critic=Critic(actor.critic, job.role, plan.spec) if actor.critic else None,
        evaluator=evaluator,
        held_out_loss=held_out_loss,
        fingerprints=actor.fingerprints,
        end_ids={column: model.end_ids for column, model in plan.frozen.items()},
    )


def _eval_sets(plan: Plan) -> Iterator[tuple[str, EvalSet]]:
    for task, own in plan.tasks.items():
        for name in own.summary.eval_sets if own.summary else ():
            rows = own.inputs.eval_sets[name] if own.inputs else None
            yield name, EvalSet(task, own.config.evaluation, own.config.eval_sampling, rows)


def _build_actor(plan: Plan, job: Job, note: Callable[[str], None], starts_to_learn: bool) -> Actor:
    config, pretrained = plan.config, plan.config.model.pretrained_checkpoint
    weights = weights_folder(Path(pretrained), None, job.everyone) if pretrained else None
    module = backend_module(config.model.train_backend)
    # First, so that the KV cache is sized by the memory that is then free.
    for inputs in filter(None, (task.inputs for task in plan.tasks.values())):
        inputs.rewards.load()
    others = {column: frozen.origin for column, frozen in plan.frozen.items()}
    base = ModelOrigin(plan.source, weights)
    critic = plan.critic.origin if plan.critic else None
    for origin in filter(None, (base, *others.values(), critic.model if critic else None)):
        if job.trains and not origin.checkpoint:
            # One rank of each node downloads them, and the others then find them there.
            Node.among(job.role).once(origin.source.weight_files)
    if adapter := plan.adapter:
        first = Node(job.everyone, tuple(range(job.everyone.size)))  # It trains, so it has them.
        first.once(lambda: check_base_copies(adapter, base))
        if starts_to_learn:
            first.once(
                lambda: check_end_tokens(
                    adapter, config.adapter, base, plan.codec, plan.demonstrations, note
                )
            )
    job.everyone.barrier()
    actor = module.build_actor(
        plan.spec, plan.codec, plan.steps, job, weights, plan.adapter, others, critic
    )
    if not plan.codec.images.refusal and (plan.has_images or may_meet_images(config)):
        models = (own.source for own in (plan, *plan.other_models.values()))
        for source in models:
            load_frozen_towers(source.with_frozen_tower)
    if plan.spec.runs_vllm:
        longest = max(task.longest_sequence() for task in plan.tasks.values())
        actor = with_vllm(actor, plan.spec, plan.codec, plan.adapter, plan.limit, longest, job)
    for name, task in plan.tasks.items():
        with naming_task(name):
            if actor.generator and task.episodes:
                task.episodes.runner.check_fits(actor.generator.check_fits, plan.limit)
            elif actor.generator:
                for prompt_tokens, response_tokens in task.longest_requests():
                    actor.generator.check_fits(prompt_tokens, response_tokens)
    return actor


def _build_worker(plan: Plan, actor: Actor, job: Job) -> RolloutWorker | None:
    tasks, rewards = {}, {}
    for name, task in plan.tasks.items():
        if task.inputs:
            episodes = task.episodes.runner if task.episodes else None
            if episodes:
                episodes.saves_environments = task.inputs.rewards.takes_environments
            tasks[name] = RolloutTask(task.config.train_sampling, task.codec, episodes)
            rewards[name] = TaskRewards(
                task.inputs.rewards.rewards, task.config.reward.failure_reward
            )
    if not (tasks and actor.generator):
        return None
    console = Console(0, enabled=job.role.rank == 0)  # The first generating rank has the notes.
    teaches = bool(plan.config.loss.opd_teacher_only)
    scorer = Scorer(rewards, job.role, console.note, plan.steps, counts_unscorable=teaches)
    reason = actor.generator.info.lockstep_reason
    if reason and any(task.episodes for task in tasks.values()):
        console.note(f"episodes take their turns together, so that timing changes no bit: {reason}")
    return RolloutWorker(actor, scorer, tasks, job.first_generator)


def _build_recorder(plan: Plan, job: Job) -> Recorder:
    config, saving = plan.config, plan.config.saving
    return Recorder(
        config.replay.save_debug_rollout_data,
        plan.provenance(job.everyone.size, held_out=True),
        Store(Path(saving.save)).trail_template if saving.save and saving.audit_trail else None,
        job.everyone,
    )


def _build_source(
    plan: Plan,
    worker: RolloutWorker | None,
    behaviour: BehaviourPolicy,
    note: Callable[[str], None],
) -> RolloutSource:
    config, shares = plan.config, plan.shares
    if plan.spec.mode is Mode.SUPERVISED:
        return RolloutSource()
    if plan.recordings and plan.spec.mode is Mode.REPLAY:
        return ReplayedRollouts(plan.recordings)
    policy = pool_policy(config.batch, shares)
    parts = (
        prompt_stream(plan, shares),
        worker,
        config.batch.grpo_group_size,
        behaviour,
        plan.provenance(behaviour.job.everyone.size),
        behaviour.job.on_generators(lambda: sample_identity(config)),
        plan.steps,
    )
    pool = (
        PartialPool(policy, *parts) if isinstance(policy, Partial) else RolloutPool(policy, *parts)
    )
    if plan.recordings is None:
        return pool
    return InjectedRollouts(pool, plan.recordings, config.replay, note)


def prompt_stream(plan: Plan, shares: Shares) -> PromptStream | None:
    streams, curricula, seed = {}, dict[str, DataConfig](), plan.config.model.seed
    for name, task in plan.tasks.items():
        if task.inputs and task.inputs.prompts:
            own = derive_seed(seed, "task", name) if name else seed
            streams[name] = Stream(task.inputs.prompts, task.config.data.rollout_shuffle, own)
            curricula |= {name: task.config.data} if task.config.data.has_curriculum else {}
    return PromptStream(shares, streams, curricula) if streams else None
