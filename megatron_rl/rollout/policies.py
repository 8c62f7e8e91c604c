"""The pool's policies: how many prompts a step draws, when it starts, and what it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from megatron_rl.algorithms.advantages import rewards_vary
from megatron_rl.batch.share import SampleShare
from megatron_rl.config import BatchConfig
from megatron_rl.rollout.metrics import rollout_metrics
from megatron_rl.rollout.worker import Round

Selection = tuple[SampleShare, dict[str, float]]  # With the policy's own metrics.


class PoolPolicy(Protocol):
    """It decides from the samples' table alone, so every rank decides alike."""

    @property
    def lag(self) -> int:
        """The steps by which generation runs ahead of training."""

    @property
    def needs_rewards(self) -> bool: ...

    def prompts_wanted(self, finished: Sequence[Round]) -> int:
        """Returns how many the pool draws next, or 0 once it holds a step."""

    def select(self, samples: SampleShare, rounds: int) -> Selection:
        """Returns those that the step trains on."""


@dataclass(frozen=True)
class Synchronous:
    """A step draws its prompts, waits for all of their samples, and trains on them all."""

    groups: int
    lag, needs_rewards = 0, False

    def prompts_wanted(self, finished: Sequence[Round]) -> int:
        return 0 if finished else self.groups

    def select(self, samples: SampleShare, rounds: int) -> Selection:
        return samples, {}


@dataclass(frozen=True)
class DynamicSampling:
    """DAPO's: a step keeps drawing prompts until enough of its groups have rewards that vary."""

    groups: int
    round_size: int
    max_rounds: int
    lag, needs_rewards = 0, True

    def prompts_wanted(self, finished: Sequence[Round]) -> int:
        rewards = (group for one in finished for group in one.samples.table.group_rewards())
        is_full = sum(map(rewards_vary, rewards)) >= self.groups
        return 0 if is_full or len(finished) >= self.max_rounds else self.round_size

    def select(self, samples: SampleShare, rounds: int) -> Selection:
        """Takes the first groups that vary. Others make up a shortfall, to keep the step's size."""
        groups, rewards = samples.table.groups(), samples.table.group_rewards()
        ranked = sorted(range(len(groups)), key=lambda number: not rewards_vary(rewards[number]))
        kept = [place for number in sorted(ranked[: self.groups]) for place in groups[number]]
        metrics = rollout_metrics(samples.table)  # Of all, since those that are kept are biased.
        metrics["experience_pipeline/sampling_rounds"] = rounds
        metrics["experience_pipeline/discarded_groups"] = len(groups) - self.groups
        return samples.select(kept), metrics


@dataclass(frozen=True)
class Lagged:
    """Another policy's steps, each generated while the one before it trains."""

    policy: PoolPolicy
    lag: int

    @property
    def needs_rewards(self) -> bool:
        return self.policy.needs_rewards

    def prompts_wanted(self, finished: Sequence[Round]) -> int:
        return self.policy.prompts_wanted(finished)

    def select(self, samples: SampleShare, rounds: int) -> Selection:
        return self.policy.select(samples, rounds)


def pool_policy(batch: BatchConfig, lag: int) -> PoolPolicy:
    groups = batch.grpo_prompts_per_step
    policy: PoolPolicy = Synchronous(groups)
    if rounds := batch.dynamic_sampling_max_rounds:
        policy = DynamicSampling(groups, batch.over_sampling_batch_size or groups, rounds)
    return Lagged(policy, lag) if lag else policy
