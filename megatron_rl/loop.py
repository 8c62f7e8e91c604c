"""The RL loop. Every rank runs it, and holds all of a step's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_rl.algorithms.advantages import build_experiences
from megatron_rl.algorithms.updates import train_step
from megatron_rl.backends.base import Trainer
from megatron_rl.config import Config
from megatron_rl.evaluation import Evaluator
from megatron_rl.metrics.rollout import rollout_metrics
from megatron_rl.metrics.sinks import Sink
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.replay.recorder import Recorder
from megatron_rl.rollouts import RolloutSource
from megatron_rl.run_state import RunState

_PHASES = ("step", "sync_weight", "rollout", "reward", "train", "save_checkpoint", "eval")


@dataclass(kw_only=True)
class Loop:
    config: Config
    steps: int
    source: RolloutSource
    recorder: Recorder
    trainer: Trainer | None
    evaluator: Evaluator | None
    sinks: Sequence[Sink] = ()
    state: RunState = field(default_factory=RunState)

    def run(self) -> None:
        if self.state.step == 0:
            watch = Stopwatch("eval")
            if metrics := self._evaluate_if_due(watch):
                self._log(metrics | watch.metrics())
        while self.state.step < self.steps:
            watch = Stopwatch(*_PHASES)
            with watch("step"):
                metrics = self._step(watch)
                metrics |= self._evaluate_if_due(watch)
            self._log(metrics | watch.metrics())

    def _step(self, watch: Stopwatch) -> dict[str, float]:
        config, state = self.config, self.state
        rollouts = self.source.collect(state, watch)
        self.recorder.record_step(state.step, rollouts.samples, rollouts.metadata)
        experiences, metrics = build_experiences(
            rollouts.samples, drop_constant_groups=config.loss.grpo_filter_groups_with_same_reward
        )
        if self.trainer:
            with watch("train"):
                metrics |= train_step(self.trainer, experiences, config)
            state.policy_version += 1
        state.step += 1
        return rollout_metrics(rollouts.samples) | rollouts.metrics | metrics

    def _evaluate_if_due(self, watch: Stopwatch) -> dict[str, float]:
        if not (self.evaluator and self.evaluator.is_due(self.state.step, self.steps)):
            return {}
        with watch("eval"):
            return self.evaluator.evaluate(self.state)

    def _log(self, metrics: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(self.state.step, metrics)
