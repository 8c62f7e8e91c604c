"""The training loop. Every rank runs it, with the step's table and its own share of the samples."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.protocols import Trainer
from megatron_rl.batch.advantages import Advantages, estimate_advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.store import RESCUED_MARK, TIMED_MARK
from megatron_rl.config import SavingConfig
from megatron_rl.data.stream import Stream
from megatron_rl.metrics.performance import Stopwatch
from megatron_rl.metrics.sinks import Sink
from megatron_rl.record import Record
from megatron_rl.rollout.evaluation import Evaluator, is_evaluation_due
from megatron_rl.rollout.metrics import rollout_metrics
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.sources import RolloutSource
from megatron_rl.run.held_out_loss import HeldOutLoss
from megatron_rl.run.performance import step_performance, training_performance
from megatron_rl.run.saver import ROLLOUTS, Saver
from megatron_rl.run.update import StepBatches, UpdateSettings, receive_batches, train_step
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.rescue import Rescue
from megatron_rl.samples import SampleMixin

_PHASES = ("step", "sync_weight", "rollout", "reward", "train", "save_checkpoint", "eval")


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a step is made with. A rank that only generates has no trainer."""

    source: RolloutSource
    demonstrations: Stream[Record] | None
    recorder: Recorder
    trainer: Trainer | None
    evaluator: Evaluator | None
    settings: UpdateSettings
    learns: bool  # Whether any rank has a trainer.
    held_out_loss: HeldOutLoss | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # Of the frozen weights.


@dataclass(frozen=True)
class _StepEnd:
    """What a checkpoint needs of the last finished step, and the next step changes early on."""

    state: RunState
    source: RolloutSource
    metrics: dict[str, float]


class Loop:
    def __init__(
        self,
        parts: Parts,
        steps: int,
        ranks: Ranks,
        *,
        state: RunState | None = None,
        saving: SavingConfig | None = None,
        saver: Saver | None = None,
        spare_saver: Callable[[], Saver | None] | None = None,
        rescue: Rescue | None = None,
        is_off_policy: bool = False,
        export: Callable[[int], None] = lambda step: None,
        should_exit: Callable[[int], bool] = lambda step: False,
        sinks: Sequence[Sink] = (),
        unlogged: dict[str, float] | None = None,
        log_samples: Callable[[int, SampleShare, Advantages], None] = lambda *_: None,
        around_step: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`unlogged` are the metrics of the state's step, if its run died before logging them."""
        self.state, self.saver = state or RunState(), saver
        self._parts, self._steps, self._ranks = parts, steps, ranks
        self._saving, self._export = saving or SavingConfig(), export
        self._should_exit, self._sinks, self._unlogged = should_exit, sinks, unlogged
        self._log_samples, self._around_step = log_samples, around_step
        self._rescue, self._is_off_policy = rescue or Rescue(), is_off_policy
        self._spare_saver, self._saved_step = spare_saver, self.state.step
        self._saved_at = self._clock_read_at = time.monotonic()
        self._end = self._step_end({})
        if parts.trainer:
            parts.trainer.before_change = self._rescue.hold

    @property
    def finished_step(self) -> int:
        return self._end.state.step

    def run(self) -> None:
        self._catch_up()
        is_last = self.state.step >= self._steps
        while not is_last:
            self._rescue.raise_if_stopped()
            with self._around_step(self.state.step + 1):
                is_last = self._run_step()

    def save_finished_step(self) -> None:
        """Collective. Any thread may call it, until the next step changes the weights."""
        if not self.saver and self._spare_saver and self._saved_step < self.finished_step:
            self.saver = self._spare_saver()
        self._save(RESCUED_MARK)
        self.wait_for_save()

    def wait_for_save(self) -> None:
        if self.saver:
            self.saver.wait()

    def _step_end(self, metrics: dict[str, float]) -> _StepEnd:
        if self._parts.trainer:
            self._parts.trainer.keep_rng()
        state = replace(self.state, learning_rates=list(self.state.learning_rates))
        return _StepEnd(state, copy(self._parts.source), metrics)

    def _catch_up(self) -> None:
        """Does what comes before the first step, or what the last run left undone after a save."""
        is_unfinished = self.state.step >= self._steps or self._unlogged is not None
        if is_unfinished and self._exports_at(self.state.step):
            self._export(self.state.step)
        if self.state.step == 0 or self._unlogged is not None:
            watch = Stopwatch("eval")
            scores = self._evaluate_if_due(watch)
            if metrics := (self._unlogged or {}) | (scores | watch.metrics() if scores else {}):
                self._log(metrics)

    def _run_step(self) -> bool:
        """Returns whether the run ends here. It saves first, since all that follows can fail."""
        watch = Stopwatch(*_PHASES)
        with watch("step"):
            metrics = self._step(watch)
            self._rescue.hold()
            self._end = self._step_end(metrics | watch.metrics())
            is_last = self._should_exit(self.state.step) or self.state.step >= self._steps
            self._save_if_due(watch, is_last)
            scores = self._evaluate_if_due(watch)
            if scores and not is_last and self._should_exit(self.state.step):
                is_last = True  # The signal or the time limit came during the evaluation.
                self._save_if_due(watch, is_last)
        self._log(metrics | scores | watch.metrics())
        return is_last

    def _step(self, watch: Stopwatch) -> dict[str, float]:
        parts, settings, state, ranks = self._parts, self._parts.settings, self.state, self._ranks
        rollouts = parts.source.collect(state, watch)
        if not settings.is_supervised:
            parts.recorder.record_step(state.step, rollouts.samples, rollouts.metadata)
        samples = rollouts.samples
        advantages = estimate_advantages(samples, settings.loss, settings.max_response_len, ranks)
        metrics: dict[str, float] = {}
        if not settings.is_supervised:
            metrics = rollout_metrics(samples.table) | rollouts.metrics | advantages.metrics
            # Before the update, so that the samples of a step that diverges can be read.
            self._log_samples(state.step + 1, samples, advantages)
        shown = None
        if parts.learns:
            with watch("train"):
                shown = self._draw_demonstrations(len(samples.table))
                batches = receive_batches(
                    samples, advantages, shown, parts.trainer, settings, ranks
                )
            with parts.source.meanwhile(state, watch):
                metrics |= self._train(batches, watch)
            state.policy_version += 1
        state.step += 1
        table = shown.table if shown and settings.is_supervised else samples.table
        return metrics | step_performance(table, watch.metrics()["time/step"], ranks)

    def _train(self, batches: StepBatches, watch: Stopwatch) -> dict[str, float]:
        if (trainer := self._parts.trainer) is None:
            return {}
        with watch("train"):
            metrics = train_step(trainer, batches, self._parts.settings, self.state.step)
        self.state.learning_rates += [metrics["actor/lr"]] * int(metrics["actor/updates"])
        flops, seconds = trainer.take_flops(), watch.seconds["train"]
        return metrics | training_performance(flops, seconds, trainer.device, trainer.dtype)

    def _draw_demonstrations(self, rollouts: int) -> SampleShare | None:
        if (stream := self._parts.demonstrations) is None:
            return None
        first, ranks, settings = self.state.experts_drawn, self._ranks, self._parts.settings
        if settings.is_supervised:
            count = settings.batch.rows_per_supervised_step
        else:
            count = demonstration_count(rollouts, settings.mix.expert_data_ratio)
        self.state.experts_drawn += count
        own = SampleMixin.split_evenly(range(count), ranks.size)[ranks.rank]
        return SampleShare.gather({n: stream.row(first + n) for n in own}, ranks)

    def _evaluate_if_due(self, watch: Stopwatch) -> dict[str, float]:
        scores: dict[str, float] = {}
        for evaluator in (self._parts.held_out_loss, self._parts.evaluator):
            if evaluator and is_evaluation_due(evaluator.settings, self.state.step, self._steps):
                self._rescue.raise_if_stopped()
                with watch("eval"), self._lending_weights():
                    scores |= evaluator.evaluate(self.state)
        return scores

    @contextmanager
    def _lending_weights(self) -> Iterator[None]:
        """An evaluation puts the trainer's weights in the place of the generator's own."""
        if not self._is_off_policy:
            yield
            return
        self._rescue.hold()
        try:
            yield
        finally:
            self._rescue.release()

    def _save_if_due(self, watch: Stopwatch, is_last: bool) -> None:
        """A rescue waits for it, or a checkpoint that is due could be one that is not kept."""
        self._rescue.hold()
        if self.saver:
            self.saver.raise_if_failed()
        saving = self._saving
        is_due = is_last or (saving.save_interval and self.state.step % saving.save_interval == 0)
        exports = is_due and self._exports_at(self.state.step)
        is_kept = is_due or saving.audit_trail
        if self._is_time_to_save() or is_kept:
            with watch("save_checkpoint"):
                self._save(None if is_kept else TIMED_MARK)
                if is_last or exports:
                    self.wait_for_save()
        self._rescue.release()
        if exports:
            with watch("save_checkpoint"):
                self._export(self.state.step)

    def _is_time_to_save(self) -> bool:
        """Collective. It saves early if one more step like the last would end too late."""
        if not (self.saver and (minutes := self._saving.minutes_between_saves)):
            return False
        last, self._clock_read_at = self._clock_read_at, time.monotonic()
        next_end = 2 * self._clock_read_at - last
        return self._ranks.broadcast(next_end - self._saved_at >= 60 * minutes, 0)

    def _save(self, mark: str | None) -> None:
        end = self._end
        if self.saver and self._saved_step < end.state.step:
            self.saver.save(end.state, end.metrics, mark, {ROLLOUTS: end.source})
            self._saved_step = end.state.step
            self._saved_at = self._clock_read_at = time.monotonic()

    def _exports_at(self, step: int) -> bool:
        return bool(self._saving.exports_due(is_last=step >= self._steps))

    def _log(self, metrics: dict[str, float]) -> None:
        for sink in self._sinks:
            sink.write(self.state.step, metrics)
