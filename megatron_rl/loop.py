"""The RL loop. Every rank runs it, and holds all of a step's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_rl.algorithms.advantages import build_experiences
from megatron_rl.algorithms.updates import train_step
from megatron_rl.backends.base import Generator, Trainer
from megatron_rl.config import Config
from megatron_rl.data.stream import Stream
from megatron_rl.evaluation import Evaluator
from megatron_rl.metrics.rollout import rollout_metrics
from megatron_rl.metrics.sinks import Sink
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.replay.recorder import Recorder
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.samples import make_groups


@dataclass
class RunState:
    """The only record of progress."""

    step: int = 0
    prompts_drawn: int = 0


@dataclass(kw_only=True)
class Loop:
    config: Config
    steps: int
    prompts: Stream
    generator: Generator
    scorer: Scorer
    recorder: Recorder
    trainer: Trainer
    evaluator: Evaluator
    sinks: Sequence[Sink] = ()
    state: RunState = field(default_factory=RunState)

    def run(self) -> None:
        if self.state.step == 0 and self.evaluator.is_due(0, self.steps):
            watch = Stopwatch("eval")
            with watch("eval"):
                metrics = self.evaluator.evaluate(0)
            self._log(metrics | watch.metrics())
        while self.state.step < self.steps:
            self._log(self._step())

    def _step(self) -> dict[str, float]:
        config, state = self.config, self.state
        watch = Stopwatch(
            "step", "sync_weight", "rollout", "reward", "train", "save_checkpoint", "eval"
        )
        with watch("step"):
            prompts = self.prompts.take(state.prompts_drawn, config.batch.grpo_prompts_per_step)
            samples = make_groups(prompts, config.batch.grpo_group_size, state.prompts_drawn)
            with watch("sync_weight"):
                self.generator.sync_weights(state.step)
            with watch("rollout"):
                samples = self.generator.generate(samples, config.train_sampling)
            with watch("reward"):
                samples = self.scorer.score(samples)
            self.recorder.record_step(state.step, samples)

            experiences, metrics = build_experiences(
                samples, drop_constant_groups=config.loss.grpo_filter_groups_with_same_reward
            )
            with watch("train"):
                metrics |= train_step(self.trainer, experiences, config)
            state.step += 1
            state.prompts_drawn += len(prompts)

            if self.evaluator.is_due(state.step, self.steps):
                with watch("eval"):
                    metrics |= self.evaluator.evaluate(state.step)
        return rollout_metrics(samples, watch.seconds["rollout"]) | metrics | watch.metrics()

    def _log(self, metrics: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(self.state.step, metrics)
