"""The RL loop. Every rank runs it, and holds all of a step's samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megatron_rl.algorithms.advantages import Experience, build_experiences
from megatron_rl.algorithms.mix import expert_count
from megatron_rl.backends.protocols import Trainer
from megatron_rl.checkpoint.run_state import RunState
from megatron_rl.config import Config
from megatron_rl.data.stream import Stream
from megatron_rl.errors import OnEveryRank
from megatron_rl.metrics.rollout import rollout_metrics
from megatron_rl.metrics.sinks import Sink
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.rollout.evaluation import Evaluator
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.sources import RolloutSource
from megatron_rl.run.performance import step_performance, training_performance
from megatron_rl.run.saver import Saver
from megatron_rl.run.update import train_step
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
    # The metrics of the step that a resume starts after, if the last run died before logging them.
    unlogged: dict[str, float] | None = None
    _saved_step: int = 0
    _metrics: dict[str, float] = field(default_factory=dict)  # The last finished step's.

    def run(self) -> None:
        self._saved_step = self.state.step
        try:
            self._catch_up()
            is_last = self.state.step >= self.steps
            while not is_last:
                is_last = self._run_step()
        except OnEveryRank as failure:
            if self.saver and self.state.step:
                self._save(wait=True)
                raise type(failure)(f"{failure}; step {self.state.step} is saved") from None
            raise

    def _catch_up(self) -> None:
        """Does what comes before the first step, or what the last run left undone after a save."""
        is_unfinished = self.state.step >= self.steps or self.unlogged is not None
        if is_unfinished and self._exports_at(self.state.step):
            self.export(self.state.step)
        if self.state.step == 0 or self.unlogged is not None:
            watch = Stopwatch("eval")
            scores = self._evaluate_if_due(watch)
            if metrics := (self.unlogged or {}) | (scores | watch.metrics() if scores else {}):
                self._log(metrics)

    def _run_step(self) -> bool:
        """Returns whether the run ends here. It saves first, since all that follows can fail."""
        watch = Stopwatch(*_PHASES)
        with watch("step"):
            metrics = self._step(watch)
            self._metrics = metrics | watch.metrics()
            is_last = self.should_exit(self.state.step) or self.state.step >= self.steps
            self._save_if_due(watch, is_last)
            scores = self._evaluate_if_due(watch)
            if scores and not is_last and self.should_exit(self.state.step):
                is_last = True  # The signal or the time limit came during the evaluation.
                self._save_if_due(watch, is_last)
        self._log(metrics | scores | watch.metrics())
        return is_last

    def _step(self, watch: Stopwatch) -> dict[str, float]:
        config, state = self.config, self.state
        prompts_drawn = state.prompts_drawn
        try:
            rollouts = self.source.collect(state, watch)
            self.recorder.record_step(state.step, rollouts.samples, rollouts.metadata)
        except OnEveryRank:
            state.prompts_drawn = prompts_drawn  # The state that is saved is the last step's.
            raise
        experiences, metrics = build_experiences(rollouts.samples, config)
        if not config.replay.debug_rollout_only:
            experts = self._draw_experts(len(rollouts.samples))
            with self.source.meanwhile(state, watch):
                metrics |= self._train(experiences, experts, rollouts.samples, watch)
            state.policy_version += 1
        state.step += 1
        metrics |= step_performance(rollouts.samples, watch.metrics()["time/step"], self.ranks)
        return rollout_metrics(rollouts.samples) | rollouts.metrics | metrics

    def _train(
        self,
        experiences: Sequence[Experience],
        experts: Sequence[Sample],
        sampled: Sequence[Sample],
        watch: Stopwatch,
    ) -> dict[str, float]:
        if self.trainer is None:  # This rank only generates.
            return {}
        with watch("train"):
            metrics = train_step(
                self.trainer, experiences, self.config, experts, self.state.step, sampled
            )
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

    def _save_if_due(self, watch: Stopwatch, is_last: bool) -> None:
        if self.saver:
            self.saver.raise_if_failed()
        saving = self.config.saving
        is_due = is_last or (saving.save_interval and self.state.step % saving.save_interval == 0)
        if not (is_due or saving.audit_trail):
            return
        exports = is_due and self._exports_at(self.state.step)
        with watch("save_checkpoint"):
            self._save(wait=bool(is_last or exports))
            if exports:
                self.export(self.state.step)

    def _save(self, *, wait: bool) -> None:
        if self.saver and self._saved_step < self.state.step:
            self.saver.save(self.state, self._metrics)
            self._saved_step = self.state.step
        if self.saver and wait:
            self.saver.wait()

    def _exports_at(self, step: int) -> bool:
        """At the end of the run; and where the path has a place for the step, at every save."""
        template = self.config.saving.save_hf
        return bool(template and (step >= self.steps or "{rollout_id}" in template))

    def _log(self, metrics: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(self.state.step, metrics)
