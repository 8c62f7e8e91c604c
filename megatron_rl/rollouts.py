"""Where a step's samples come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from megatron_rl.backends.base import Generator
from megatron_rl.config import BatchConfig
from megatron_rl.data.stream import Stream
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.replay.store import Recordings
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.run_state import RunState
from megatron_rl.samples import Sample, SamplingParams, make_groups


@dataclass(frozen=True)
class Rollouts:
    samples: list[Sample]
    metadata: Mapping[str, Any]  # For their recording.
    metrics: dict[str, float] = field(default_factory=dict)


class RolloutSource(Protocol):
    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        """Collective. The next step's scored samples; moves the state's cursor past them."""


@dataclass(frozen=True)
class GeneratedRollouts:
    prompts: Stream
    batch: BatchConfig
    sampling: SamplingParams
    generator: Generator
    scorer: Scorer
    provenance: Mapping[str, Any]

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        rollouts = self.generate(state, watch)
        with watch("reward"):
            samples, means = self.scorer.score(rollouts.samples)
        metrics = rollouts.metrics | {f"rollout/{name}": mean for name, mean in means.items()}
        return replace(rollouts, samples=samples, metrics=metrics)

    def generate(self, state: RunState, watch: Stopwatch) -> Rollouts:
        prompts = self.prompts.take(state.prompts_drawn, self.batch.grpo_prompts_per_step)
        samples = make_groups(prompts, self.batch.grpo_group_size, state.prompts_drawn)
        state.prompts_drawn += len(prompts)
        with watch("sync_weight"):
            self.generator.sync_weights(state.policy_version)
        with watch("rollout"):
            samples = self.generator.generate(samples, self.sampling)
        tokens = sum(len(sample.response_tokens) for sample in samples)
        return Rollouts(
            samples,
            {"policy_version": state.policy_version, **self.provenance},
            {
                "rollout/model_version": state.policy_version,
                "rollout/tokens_per_second": tokens / watch.seconds["rollout"],
            },
        )


@dataclass(frozen=True)
class ReplayedRollouts:
    recordings: Recordings

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        with watch("rollout"):
            samples, metadata = self.recordings.load(state.step)
        version = metadata.get("policy_version")
        metrics = {"rollout/model_version": float(version)} if isinstance(version, int) else {}
        return Rollouts(samples, metadata, metrics)
