"""Builds the loop and its parts from a plan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_rl.backends.protocols import Generator
from megatron_rl.checkpoint.resume import weights_folder
from megatron_rl.checkpoint.store import Store
from megatron_rl.data.stream import Stream
from megatron_rl.replay.provenance import provenance
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rewards.suite import RewardSuite
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.evaluation import Evaluator
from megatron_rl.rollout.injection import InjectedRollouts
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.sources import GeneratedRollouts, ReplayedRollouts, RolloutSource
from megatron_rl.run.console import Console
from megatron_rl.run.loop import Loop
from megatron_rl.run.plan import Plan
from megatron_rl.runtime.job import Job
from megatron_rl.util.keys import derive_seed


def assemble(plan: Plan, job: Job, note: Callable[[str], None] = print) -> Loop:
    config = plan.config
    backend, recorder = build_backend(plan, job), build_recorder(plan, job)
    shuffle, seed = config.data.rollout_shuffle, derive_seed(config.model.seed, "experts")
    return Loop(
        config=config,
        steps=plan.steps,
        ranks=job.everyone,
        source=_rollout_source(plan, backend, job, note),
        experts=Stream(plan.experts, shuffle=shuffle, seed=seed) if plan.experts else None,
        recorder=recorder,
        trainer=backend.trainer,
        evaluator=build_evaluator(plan, backend, recorder, job),
    )


def backend_class(name: str) -> Any:
    """Imported only now: it is slow, and the other backend's library is not needed."""
    if name == "hf":
        from megatron_rl.backends.hf.backend import HFBackend

        return HFBackend
    from megatron_rl.backends.megatron.backend import MegatronBackend

    return MegatronBackend


def build_backend(plan: Plan, job: Job) -> Any:
    config, pretrained = plan.config, plan.config.model.pretrained_checkpoint
    weights = weights_folder(Path(pretrained), None, job.everyone) if pretrained else None
    build = backend_class(config.model.train_backend)
    backend = build(config, plan.codec, plan.steps, job, weights)
    for prompt_tokens, response_tokens in plan.longest_requests() if job.generates else ():
        backend.check_fits(prompt_tokens, response_tokens)
    return backend


def build_recorder(plan: Plan, job: Job) -> Recorder:
    config, saving = plan.config, plan.config.saving
    return Recorder(
        config.replay.save_debug_rollout_data,
        provenance(config, plan.codec, job.everyone.size, config.eval_sampling),
        Store(Path(saving.save)).trail_template if saving.save and saving.audit_trail else None,
        job.everyone,
    )


def build_evaluator(
    plan: Plan, generator: Generator, recorder: Recorder, job: Job
) -> Evaluator | None:
    if not (plan.rewards and plan.eval_sets):
        return None
    held_out = {name: [rows[n] for n in range(len(rows))] for name, rows in plan.eval_sets.items()}
    policy = BehaviourPolicy(generator, plan.config.placement, job)
    return Evaluator(
        plan.config, held_out, policy, _scorer(plan.rewards, plan.steps, job), recorder
    )


def _rollout_source(
    plan: Plan, generator: Generator, job: Job, note: Callable[[str], None]
) -> RolloutSource:
    config = plan.config
    if plan.prompts is None or plan.rewards is None:
        assert plan.recordings is not None
        return ReplayedRollouts(plan.recordings)
    generated = GeneratedRollouts(
        prompts=Stream(plan.prompts, shuffle=config.data.rollout_shuffle, seed=config.model.seed),
        batch=config.batch,
        sampling=config.train_sampling,
        policy=BehaviourPolicy(generator, config.placement, job),
        scorer=_scorer(plan.rewards, plan.steps, job),
        provenance=provenance(config, plan.codec, job.everyone.size, config.train_sampling),
    )
    if plan.recordings is None:
        return generated
    return InjectedRollouts(generated, plan.recordings, config.replay, note)


def _scorer(suite: RewardSuite, steps: int, job: Job) -> Scorer:
    """It runs on the generator's ranks, so the first of those prints its notes."""
    return Scorer(suite.rewards, job.role, Console(0, enabled=job.role.rank == 0).note, steps)
