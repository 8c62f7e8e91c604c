"""Builds the loop and its parts from a plan."""

from collections.abc import Callable
from pathlib import Path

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
    from megatron_rl.backends.megatron.backend import MegatronBackend  # Slow, so after refusals.

    config = plan.config
    pretrained = config.model.pretrained_checkpoint
    weights = weights_folder(Path(pretrained), None, world) if pretrained else None
    backend = MegatronBackend(config, plan.codec, plan.steps, weights)
    for prompt_tokens, response_tokens in plan.longest_requests():
        backend.check_fits(prompt_tokens, response_tokens)
    recorder = Recorder(
        config.replay.save_debug_rollout_data if world.rank == 0 else None,
        provenance(config, plan.codec, world.size, config.eval_sampling),
    )
    evaluator = None
    if plan.grader and plan.eval_sets:
        held_out = {name: prompts.prompts for name, prompts in plan.eval_sets.items()}
        evaluator = Evaluator(config, held_out, backend, Scorer(plan.grader, world), recorder)
    shuffle, seed = config.data.rollout_shuffle, derive_seed(config.model.seed, "experts")
    return Loop(
        config=config,
        steps=plan.steps,
        source=_rollout_source(plan, backend, world, note),
        experts=Stream(plan.experts, shuffle=shuffle, seed=seed) if plan.experts else None,
        recorder=recorder,
        trainer=backend.trainer,
        evaluator=evaluator,
    )


def _rollout_source(
    plan: Plan, generator: Generator, world: Ranks, note: Callable[[str], None]
) -> RolloutSource:
    config = plan.config
    if plan.prompts is None or plan.grader is None:
        assert plan.recordings is not None
        return ReplayedRollouts(plan.recordings)
    generated = GeneratedRollouts(
        prompts=Stream(
            plan.prompts.prompts, shuffle=config.data.rollout_shuffle, seed=config.model.seed
        ),
        batch=config.batch,
        sampling=config.train_sampling,
        generator=generator,
        scorer=Scorer(plan.grader, world),
        provenance=provenance(config, plan.codec, world.size, config.train_sampling),
    )
    if plan.recordings is None:
        return generated
    return InjectedRollouts(generated, plan.recordings, config.replay, note)
