"""The RL loop. Every rank runs it, and holds all of a step's samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megatron_rl.algorithms.advantages import Experience, build_experiences
from megatron_rl.algorithms.mix import expert_count
from megatron_rl.algorithms.updates import train_step
from megatron_rl.backends.base import Trainer
from megatron_rl.checkpoint.saver import Saver
from megatron_rl.config import Config
from megatron_rl.data.stream import Stream
from megatron_rl.evaluation import Evaluator
from megatron_rl.metrics.performance import step_performance, training_performance
from megatron_rl.metrics.rollout import rollout_metrics
from megatron_rl.metrics.sinks import Sink
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.replay.recorder import Recorder
from megatron_rl.rollouts import RolloutSource
from megatron_rl.run_state import RunState
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample

_PHASES = ("step", "sync_weight", "rollout", "reward", "train", "save_checkpoint", "eval")


@dataclass(kw_only=True)
class Loop:
    config: Config
    steps: int
    ranks: Ranks
    source: RolloutSource
    experts: Stream | None
    recorder: Recorder
    trainer: Trainer | None
    evaluator: Evaluator | None
    saver: Saver | None = None
    export: Callable[[int], None] = lambda step: None
    should_exit: Callable[[int], bool] = lambda step: False
    sinks: Sequence[Sink] = ()
    state: RunState = field(default_factory=RunState)

    def run(self) -> None:
        if self.state.step == 0:
            watch = Stopwatch("eval")
            if metrics := self._evaluate_if_due(watch):
                self._log(metrics | watch.metrics())
        if self.state.step >= self.steps:
            self.export(self.state.step)  # The run may have died after its last checkpoint.
        is_last = self.state.step >= self.steps
        while not is_last:
            watch = Stopwatch(*_PHASES)
            with watch("step"):
                metrics = self._step(watch)
                metrics |= self._evaluate_if_due(watch)
                is_last = self.should_exit(self.state.step) or self.state.step >= self.steps
                self._save_if_due(metrics, watch, is_last)
            self._log(metrics | watch.metrics())

    def _step(self, watch: Stopwatch) -> dict[str, float]:
        config, state = self.config, self.state
        rollouts = self.source.collect(state, watch)
        self.recorder.record_step(state.step, rollouts.samples, rollouts.metadata)
        experiences, metrics = build_experiences(rollouts.samples, config)
        if not config.replay.debug_rollout_only:
            experts = self._draw_experts(len(rollouts.samples))
            with self.source.meanwhile(state, watch):
                metrics |= self._train(experiences, experts, watch)
            state.policy_version += 1
        state.step += 1
        metrics |= step_performance(rollouts.samples, watch.metrics()["time/step"], self.ranks)
        return rollout_metrics(rollouts.samples) | rollouts.metrics | metrics

    def _train(
        self, experiences: Sequence[Experience], experts: Sequence[Sample], watch: Stopwatch
    ) -> dict[str, float]:
        if self.trainer is None:  # This rank only generates.
            return {}
        with watch("train"):
            metrics = train_step(self.trainer, experiences, self.config, experts, self.state.step)
        self.state.learning_rates += [metrics["actor/lr"]] * int(metrics["actor/updates"])
        trainer, seconds = self.trainer, watch.seconds["train"]
        flops = trainer.take_flops()
        return metrics | training_performance(flops, seconds, trainer.device, trainer.dtype)

    def _draw_experts(self, rollouts: int) -> list[Sample]:
        if self.experts is None:
            return []
        count = expert_count(rollouts, self.config.mix.expert_data_ratio)
        self.state.experts_drawn += count
        return self.experts.take(self.state.experts_drawn - count, count)

    def _evaluate_if_due(self, watch: Stopwatch) -> dict[str, float]:
        if not (self.evaluator and self.evaluator.is_due(self.state.step, self.steps)):
            return {}
        with watch("eval"):
            return self.evaluator.evaluate(self.state)

    def _save_if_due(self, metrics: dict[str, float], watch: Stopwatch, is_last: bool) -> None:
        if self.saver:
            self.saver.raise_if_failed()
        interval = self.config.saving.save_interval
        is_due = is_last or (interval and self.state.step % interval == 0)
        if not (is_due or self.config.saving.audit_trail):
            return
        with watch("save_checkpoint"):
            if self.saver:
                self.saver.save(self.state, metrics | watch.metrics())
                if is_last:
                    self.saver.wait()
            if is_due:
                self.export(self.state.step)

    def _log(self, metrics: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(self.state.step, metrics)
