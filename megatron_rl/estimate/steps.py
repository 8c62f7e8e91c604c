"""A step under typical lengths: its forward passes, its least time, and whether its pool fits."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from megatron_rl.config import Config, Mode
from megatron_rl.engine.capacity import SIZE_FLAG, Blocks
from megatron_rl.estimate.estimator import Estimator
from megatron_rl.estimate.generation import CachePlan
from megatron_rl.estimate.parts import GB, Estimate, Hardware
from megatron_rl.estimate.responses import ResponseLengths
from megatron_rl.estimate.seconds import TokenCosts, rollout_seconds, training_seconds
from megatron_rl.estimate.state import Models
from megatron_rl.estimate.ticks import Load, Numbers, Pool, Rollouts
from megatron_rl.estimate.workload import workload_of
from megatron_rl.runtime.cards import Ceilings


@dataclass(frozen=True)
class StepTime:
    """Means over steps. The seconds are a lower bound, and are None without the ceilings."""

    passes: float  # The fullest replica's, through the whole model.
    prefilled_again: float  # For each token that is sampled.
    rollout_seconds: float | None = None
    training_seconds: float | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class StepEstimator:
    """Adds to an estimate of memory, which is for the longest responses, what typical ones give."""

    estimator: Estimator
    hardware: Hardware
    responses: ResponseLengths
    ceilings: Ceilings | None
    _played: dict[tuple[Pool, int], Rollouts] = field(default_factory=dict)

    @property
    def why_not(self) -> str:
        """Says why this run's steps are not estimated, if they are not."""
        if not isinstance(self.estimator.models, Models):
            return "under --train-backend hf"
        spec = self.estimator.plan.spec
        if spec.mode is Mode.SUPERVISED:
            return "for a supervised run; MIX also needs --prompt-data"
        return "" if spec.generates else "without rollouts"

    def estimate(self, config: Config, ranks: int) -> Estimate:
        """Returns the estimate of memory, with a pool that would thrash as its problem."""
        estimate = self.estimator.estimate(config, ranks, self.hardware)
        decoding = estimate.decoding
        if self.why_not or not config.batch.partial_rollout or not decoding or decoding.problem:
            return estimate
        problem = self._thrashing(config, ranks, decoding.blocks)
        return replace(estimate, decoding=replace(decoding, problem=problem))

    def time(self, config: Config, ranks: int, estimate: Estimate | None = None) -> StepTime:
        """Without an estimate, the cache is taken to be as large as any step needs."""
        spec, on, played = config.spec, self.ceilings, self.rollouts(config)
        cache, load = self._load(config, ranks)
        waves = np.maximum(load.live / config.sampling.inference_dynamic_batching_max_requests, 1)
        if estimate and estimate.decoding:  # What the cache cannot hold takes its turn.
            waves = np.maximum(waves, _fill(load, estimate.decoding.blocks))
        ticks = (played.ticks / load.live.shape[-1])[:, None, None]
        passes = ticks * waves * (load.live > 0)
        counts = StepTime(float(passes.sum(-1).max(1).mean()), played.prefilled_again)
        if not on:
            return counts
        read = ticks * (load.blocks @ np.mean(cache.block_bytes, 0))
        wave = replace(load, live=load.live / waves)
        rollout = rollout_seconds(
            self._costs, spec.generator, on, wave, passes, read, played.prompt
        )
        training = 0.0
        if spec.trains:
            shown = self.estimator.lengths.demonstrations
            training = training_seconds(
                self._costs, self._models, spec, ranks, on, played, (shown and shown.mean) or 0
            )
        overlaps = spec.placement.rollout_num_gpus and spec.placement.rl_generation_lag
        seconds = max(rollout, training) if overlaps else rollout + training
        return replace(counts, rollout_seconds=rollout, training_seconds=training, seconds=seconds)

    def rollouts(self, config: Config) -> Rollouts:
        one = workload_of(config, self.estimator.lengths, self.estimator.plan.limit).rollouts[0]
        if (key := (Pool.of(config), one.response)) not in self._played:
            prompts = self.estimator.lengths.prompts
            prompt = (prompts and prompts.mean) or one.prompt
            lengths = self.responses, one.group_size, prompt, one.response
            self._played[key] = Rollouts(key[0], *lengths)
        return self._played[key]

    def _thrashing(self, config: Config, ranks: int, blocks: Blocks) -> str:
        """An overflow in a rare step only costs some preemptions, so the median step decides."""
        if (fill := self._typical_fill(config, ranks, blocks)) <= 1:
            return ""
        cache, _ = self._load(config, ranks)
        held = max(float(np.dot(blocks, own)) for own in cache.block_bytes) / GB
        mends = ["turn off --partial-rollout"]
        for size in smaller_pools(config):
            smaller = config.changed(over_sampling_batch_size=size)
            if self._typical_fill(smaller, ranks, blocks) <= 1:
                mends = [f"lower --over-sampling-batch-size to {size}"]
                break
        mends.append(self._larger_cache(config))
        return (
            f"the pool of {config.batch.groups_at_once:,} groups would thrash the KV cache: a "
            f"replica's share needs {fill:.2f} times the {held:.3g} GB that a rank has, so every "
            f"slice would compute evicted sequences again; {', or '.join(mends)}"
        )

    def _larger_cache(self, config: Config) -> str:
        if config.sampling.inference_dynamic_batching_buffer_size_gb or self.hardware.is_cpu:
            return f"raise {SIZE_FLAG}"
        return "choose a layout that leaves the cache more room"

    def _typical_fill(self, config: Config, ranks: int, blocks: Blocks) -> float:
        _, load = self._load(config, ranks)
        return float(np.median(_fill(load, blocks).max((1, 2))))

    def _load(self, config: Config, ranks: int) -> tuple[CachePlan, Load]:
        work = workload_of(config, self.estimator.lengths, self.estimator.plan.limit)
        cache = CachePlan(self._models.trained, config.spec, ranks, self.hardware, work)
        return cache, self.rollouts(config).load(cache.footprint, cache.replicas)

    @property
    def _models(self) -> Models:
        assert isinstance(self.estimator.models, Models)
        return self.estimator.models

    @cached_property
    def _costs(self) -> TokenCosts:
        return TokenCosts(self._models.trained)


def smaller_pools(config: Config) -> list[int]:
    """Returns up to three sizes between the pool's and a step's, the largest first."""
    step, now = config.batch.grpo_prompts_per_step, config.batch.groups_at_once
    sizes = {step + (now - step) * quarters // 4 for quarters in (1, 2, 3)}
    return sorted(sizes - {step}, reverse=True)


def _fill(load: Load, blocks: Blocks) -> Numbers:
    """Returns the share of the cache that is needed at each moment, of its scarcest kind."""
    return (load.blocks / np.maximum(blocks, 1)).max(-1)
