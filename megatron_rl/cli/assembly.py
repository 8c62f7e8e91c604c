"""Builds the loop and its parts from a plan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_rl.backends.base import Generator
from megatron_rl.checkpoint.resume import weights_folder
from megatron_rl.cli.plan import Plan
from megatron_rl.data.stream import Stream
from megatron_rl.evaluation import Evaluator
from megatron_rl.keys import derive_seed
from megatron_rl.loop import Loop
from megatron_rl.replay.injection import InjectedRollouts
from megatron_rl.replay.provenance import provenance
from megatron_rl.replay.recorder import Recorder
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollouts import GeneratedRollouts, ReplayedRollouts, RolloutSource
from megatron_rl.runtime.ranks import Ranks


def assemble(plan: Plan, world: Ranks, note: Callable[[str], None] = print) -> Loop:
    config = plan.config
    backend, recorder = build_backend(plan, world), build_recorder(plan, world)
    shuffle, seed = config.data.rollout_shuffle, derive_seed(config.model.seed, "experts")
    return Loop(
        config=config,
        steps=plan.steps,
        source=_rollout_source(plan, backend, world, note),
        experts=Stream(plan.experts, shuffle=shuffle, seed=seed) if plan.experts else None,
        recorder=recorder,
        trainer=backend.trainer,
        evaluator=build_evaluator(plan, backend, recorder, world, note),
    )


def backend_class(name: str) -> Any:
    """Imported only now: it is slow, and the other backend's library is not needed."""
    if name == "hf":
        from megatron_rl.backends.hf.backend import HFBackend

        return HFBackend
    from megatron_rl.backends.megatron.backend import MegatronBackend

    return MegatronBackend


def build_backend(plan: Plan, world: Ranks) -> Any:
    model = plan.config.model
    pretrained = model.pretrained_checkpoint
    weights = weights_folder(Path(pretrained), None, world) if pretrained else None
    backend = backend_class(model.train_backend)(plan.config, plan.codec, plan.steps, weights)
    for prompt_tokens, response_tokens in plan.longest_requests():
        backend.check_fits(prompt_tokens, response_tokens)
    return backend


def build_recorder(plan: Plan, world: Ranks) -> Recorder:
    config = plan.config
    return Recorder(
        config.replay.save_debug_rollout_data if world.rank == 0 else None,
        provenance(config, plan.codec, world.size, config.eval_sampling),
    )


def build_evaluator(
    plan: Plan, generator: Generator, recorder: Recorder, world: Ranks, note: Callable[[str], None]
) -> Evaluator | None:
    if not (plan.rewards and plan.eval_sets):
        return None
    held_out = {name: [rows[n] for n in range(len(rows))] for name, rows in plan.eval_sets.items()}
    scorer = Scorer(plan.rewards.rewards, world, note)
    return Evaluator(plan.config, held_out, generator, scorer, recorder)


def _rollout_source(
    plan: Plan, generator: Generator, world: Ranks, note: Callable[[str], None]
) -> RolloutSource:
    config = plan.config
    if plan.prompts is None or plan.rewards is None:
        assert plan.recordings is not None
        return ReplayedRollouts(plan.recordings)
    generated = GeneratedRollouts(
        prompts=Stream(plan.prompts, shuffle=config.data.rollout_shuffle, seed=config.model.seed),
        batch=config.batch,
        sampling=config.train_sampling,
        generator=generator,
        scorer=Scorer(plan.rewards.rewards, world, note),
        provenance=provenance(config, plan.codec, world.size, config.train_sampling),
    )
    if plan.recordings is None:
        return generated
    return InjectedRollouts(generated, plan.recordings, config.replay, note)
