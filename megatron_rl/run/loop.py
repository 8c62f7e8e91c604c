"""The training loop. Every rank runs it, with the step's table and its own share of the samples."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.protocols import Trainer
from megatron_rl.batch.advantages import Advantages, estimate_advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.store import RESCUED_MARK, TIMED_MARK
from megatron_rl.config import Mode, RunSpec
from megatron_rl.data.stream import Stream
from megatron_rl.errors import SharedRunError
from megatron_rl.metrics.performance import Stopwatch
from megatron_rl.record import Record
from megatron_rl.rollout.evaluation import Evaluator, is_evaluation_due
from megatron_rl.rollout.metrics import rollout_metrics, staleness_metrics
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.shown_samples import ShownSamples
from megatron_rl.rollout.sources import RolloutSource
from megatron_rl.run.critic import Critic
from megatron_rl.run.held_out_loss import HeldOutLoss
from megatron_rl.run.performance import step_performance, training_performance
from megatron_rl.run.saver import ROLLOUTS, Saver
from megatron_rl.run.step_batches import StepBatches, receive_batches
from megatron_rl.run.update import EndIds, train_step
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.rescue import Rescue
from megatron_rl.samples import SampleMixin

_PHASES = ("step", "sync_weight", "rollout", "reward", "train", "save_checkpoint", "eval")


@dataclass(frozen=True, kw_only=True)
class RunParts:
    """What a step is made with. A rank that only generates has no trainer."""

    spec: RunSpec
    source: RolloutSource
    recorder: Recorder
    trainer: Trainer | None
    critic: Critic | None = None
    demonstrations: Stream[Record] | None = None
    evaluator: Evaluator | None = None
    held_out_loss: HeldOutLoss | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # Of the frozen weights.
    end_ids: EndIds = field(default_factory=dict)


@dataclass(frozen=True)
class _StepEnd:
    """What a checkpoint needs of the last finished step, and the next step changes early on."""

    state: RunState
    source: RolloutSource
    metrics: dict[str, float]


def _rates(metrics: Mapping[str, float], trainer: str) -> list[float]:
    return [metrics[f"{trainer}/lr"]] * int(metrics[f"{trainer}/updates"])


@contextmanager
def _sparing_old_objects() -> Iterator[None]:
    """A full collection would walk all that was imported, while the rank's peers wait."""
    gc.collect()  # Garbage from loading may hold a device's memory.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@dataclass(eq=False)
class Loop:
    parts: RunParts
    steps: int
    ranks: Ranks
    _: KW_ONLY
    state: RunState = field(default_factory=RunState)
    saver: Saver | None = None
    spare_saver: Callable[[], Saver | None] | None = None
    rescue: Rescue = field(default_factory=Rescue)
    export: Callable[[int], None] = lambda step: None
    should_exit: Callable[[int], bool] = lambda step: False
    log: Callable[[int, dict[str, float]], None] | None = None
    # The metrics of the state's step, if its run died before logging them.
    unlogged: dict[str, float] | None = None
    show_samples: Callable[[int, SampleShare, Advantages], ShownSamples] = lambda *_: ShownSamples()
    around_step: Callable[[int], AbstractContextManager[object]] = nullcontext

    def __post_init__(self) -> None:
        self._spec, self._saved_step = self.parts.spec, self.state.step
        self._saved_at = self._clock_read_at = time.monotonic()
        self._end = self._step_end({})
        if self.parts.trainer:
            self.parts.trainer.before_change = self.rescue.hold
        if self.parts.critic:
            self.parts.critic.trainer.before_change = self.rescue.hold

    @property
    def finished_step(self) -> int:
        return self._end.state.step

    def run(self) -> None:
        self._catch_up()
        is_last = self.state.step >= self.steps
        with _sparing_old_objects():
            while not is_last:
                self.rescue.raise_if_stopped()
                with self.around_step(self.state.step + 1):
                    is_last = self._run_step()

    def save_finished_step(self) -> None:
        """Collective. Any thread may call it, until the next step changes the weights."""
        if not self.saver and self.spare_saver and self._saved_step < self.finished_step:
            self.saver = self.spare_saver()
        self._save(RESCUED_MARK)
        self.wait_for_save()

    def wait_for_save(self) -> None:
        if self.saver:
            self.saver.wait()

    def _step_end(self, metrics: dict[str, float]) -> _StepEnd:
        if self.parts.trainer:
            self.parts.trainer.keep_rng()
        state = replace(
            self.state,
            learning_rates=list(self.state.learning_rates),
            critic_learning_rates=list(self.state.critic_learning_rates),
        )
        return _StepEnd(state, copy(self.parts.source), metrics)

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
            self.rescue.hold()
            self._end = self._step_end(metrics | watch.metrics())
            is_last = self.should_exit(self.state.step) or self.state.step >= self.steps
            self._save_if_due(watch, is_last)
            scores = self._evaluate_if_due(watch)
            if scores and not is_last and self.should_exit(self.state.step):
                is_last = True  # The signal or the time limit came during the evaluation.
                self._save_if_due(watch, is_last)
        self._log(metrics | scores | watch.metrics())
        return is_last

    def _step(self, watch: Stopwatch) -> dict[str, float]:
        parts, spec, state, ranks = self.parts, self._spec, self.state, self.ranks
        is_supervised = spec.mode is Mode.SUPERVISED
        rollouts = parts.source.collect(state, watch)
        if not is_supervised:
            parts.recorder.record_step(state.step, rollouts.samples, rollouts.metadata)
        samples = rollouts.samples
        advantages = estimate_advantages(samples, spec.loss, spec.response_limits, ranks)
        metrics: dict[str, float] = {}
        readable = ShownSamples()
        if not is_supervised:
            metrics = rollout_metrics(samples.table) | rollouts.metrics | advantages.metrics
            trained = samples.table.select(advantages.places)
            metrics |= staleness_metrics(trained, state.policy_version)
            readable = self.show_samples(state.step + 1, samples, advantages)
        if not spec.critic:  # Before the update, so that those of a step that diverges can be read.
            readable.log()
        shown = None
        if spec.trains:
            self._require_correction(metrics.get("rollout/staleness/max", 0))
            with watch("train"):
                shown = self._draw_demonstrations(len(samples.table))
                batches = receive_batches(samples, advantages, shown, parts.trainer, spec, ranks)
            with parts.source.meanwhile(state, watch):
                metrics |= self._train(batches, readable, watch)
            state.critic_steps += bool(spec.critic)
            state.policy_version += 1
        state.step += 1
        table = shown.table if shown and is_supervised else samples.table
        return metrics | step_performance(table, watch.metrics()["time/step"], ranks)

    def _require_correction(self, staleness: float) -> None:
        if staleness > 0 and not self._spec.loss.is_corrected:
            raise SharedRunError(
                f"step {self.state.step + 1} has tokens from older weights than the trainer's, and "
                "no importance correction; pass --rl-importance-sampling-truncation-coef 2"
            )

    @property
    def _trains_policy(self) -> bool:
        return self.state.critic_steps >= self._spec.ppo.num_critic_only_steps

    def _train(
        self, batches: StepBatches, readable: ShownSamples, watch: Stopwatch
    ) -> dict[str, float]:
        parts, state, metrics = self.parts, self.state, dict[str, float]()
        if (trainer := parts.trainer) is None:
            return {}
        with watch("train"):
            if critic := parts.critic:
                metrics, values = critic.add_advantages(
                    batches, trainer, parts.end_ids, readable.places
                )
                readable.log(values)
            # The policy's comes first, as users' code may fail there while a rescue can still save.
            if self._trains_policy:
                metrics |= train_step(trainer, batches, self._spec, parts.end_ids, state.step)
                state.learning_rates += _rates(metrics, "actor")
            else:
                names = ["updates", *["policy_grad_norm"] * self._spec.saving.audit_trail]
                metrics |= {f"actor/{name}": 0 for name in names}
            if critic:
                metrics |= critic.train(batches, state.step)
                state.critic_learning_rates += _rates(metrics, "critic")
        flops, seconds = trainer.take_flops(), watch.seconds["train"]
        if critic and flops is not None:
            flops += critic.trainer.take_flops() or 0
        return metrics | training_performance(flops, seconds, trainer.device, trainer.dtype)

    def _draw_demonstrations(self, rollouts: int) -> SampleShare | None:
        if (stream := self.parts.demonstrations) is None or not self._trains_policy:
            return None
        first, ranks, spec = self.state.experts_drawn, self.ranks, self._spec
        if spec.mode is Mode.SUPERVISED:
            count = spec.policy.batch.rows_per_supervised_step
        else:
            count = demonstration_count(rollouts, spec.mix.expert_data_ratio)
        self.state.experts_drawn += count
        own = SampleMixin.split_evenly(range(count), ranks.size)[ranks.rank]
        return SampleShare.gather({n: stream.row(first + n) for n in own}, ranks)

    def _evaluate_if_due(self, watch: Stopwatch) -> dict[str, float]:
        scores: dict[str, float] = {}
        losses, evaluator, state = self.parts.held_out_loss, self.parts.evaluator, self.state
        due: list[Callable[[], dict[str, float]]] = []
        if losses and is_evaluation_due(losses.settings, state.step, self.steps):
            due.append(partial(losses.evaluate, state))
        if evaluator and (names := evaluator.due(state.step, self.steps)):
            due.append(partial(evaluator.evaluate, state, names))
        for evaluate in due:
            self.rescue.raise_if_stopped()
            with watch("eval"), self._lending_weights():
                scores |= evaluate()
        return scores

    @contextmanager
    def _lending_weights(self) -> Iterator[None]:
        """An evaluation puts the trainer's weights in the place of the generator's own."""
        if not self._spec.placement.is_off_policy:
            yield
            return
        self.rescue.hold()
        try:
            yield
        finally:
            self.rescue.release()

    def _save_if_due(self, watch: Stopwatch, is_last: bool) -> None:
        """A rescue waits for it, or a checkpoint that is due could be one that is not kept."""
        self.rescue.hold()
        if self.saver:
            self.saver.raise_if_failed()
        saving = self._spec.saving
        is_due = is_last or (saving.save_interval and self.state.step % saving.save_interval == 0)
        exports = is_due and self._exports_at(self.state.step)
        is_kept = is_due or saving.audit_trail
        if self._is_time_to_save() or is_kept:
            with watch("save_checkpoint"):
                self._save(None if is_kept else TIMED_MARK)
                if is_last or exports:
                    self.wait_for_save()
        self.rescue.release()
        if exports:
            with watch("save_checkpoint"):
                self.export(self.state.step)

    def _is_time_to_save(self) -> bool:
        """Collective. It saves early if one more step like the last would end too late."""
        if not (self.saver and (minutes := self._spec.saving.minutes_between_saves)):
            return False
        last, self._clock_read_at = self._clock_read_at, time.monotonic()
        next_end = 2 * self._clock_read_at - last
        return self.ranks.broadcast(next_end - self._saved_at >= 60 * minutes, 0)

    def _save(self, mark: str | None) -> None:
        end = self._end
        if self.saver and self._saved_step < end.state.step:
            self.saver.save(end.state, end.metrics, mark, {ROLLOUTS: end.source})
            self._saved_step = end.state.step
            self._saved_at = self._clock_read_at = time.monotonic()

    def _exports_at(self, step: int) -> bool:
        return bool(self._spec.saving.exports_at(step, self.steps))

    def _log(self, metrics: dict[str, float]) -> None:
        if self.log:
            self.log(self.state.step, metrics)
