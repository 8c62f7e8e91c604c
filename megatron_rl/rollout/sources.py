"""Where a step's samples come from."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from megatron_rl.algorithms.dynamic_sampling import best_groups, is_filled
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import SampleTable
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.run_state import RunState
from megatron_rl.checkpoint.stateful import PendingSave, Stateful
from megatron_rl.config import BatchConfig
from megatron_rl.data.stream import Stream
from megatron_rl.errors import OnEveryRank
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.metrics import episode_metrics, rollout_metrics
from megatron_rl.rollout.recorder import write_shared
from megatron_rl.rollout.recordings import Recordings, read_shared
from megatron_rl.rollout.worker import Prompts, RolloutWorker, Round
from megatron_rl.runtime.job import Job
from megatron_rl.samples import SamplingParams

AHEAD_FILE = "generated_ahead.parquet"


@dataclass(frozen=True)
class Rollouts:
    samples: SampleShare
    metadata: Mapping[str, Any]  # For their recording.
    metrics: dict[str, float] = field(default_factory=dict)
    prompts_drawn: int = 0


class RolloutSource(Stateful, Protocol):
    """Every method is collective over the job."""

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        """Returns the next step's scored samples, and moves the state's cursor past them."""

    def meanwhile(self, state: RunState, watch: Stopwatch) -> AbstractContextManager[None]:
        """Returns the context in which the step trains, for work that the source does beside it."""


@dataclass
class GeneratedRollouts:
    """A rank that only trains has neither `prompts` nor `worker`."""

    prompts: Stream | None
    worker: RolloutWorker | None
    batch: BatchConfig
    sampling: SamplingParams
    policy: BehaviourPolicy
    provenance: Mapping[str, Any]
    ahead: Rollouts | None = None
    _failure_ahead: OnEveryRank | None = None

    def collect(self, state: RunState, watch: Stopwatch, *, scored: bool = True) -> Rollouts:
        if self._failure_ahead:
            raise self._failure_ahead
        rollouts, self.ahead = self.ahead or self._start(state, watch, scored)(), None
        state.prompts_drawn += rollouts.prompts_drawn
        return rollouts

    @contextmanager
    def meanwhile(self, state: RunState, watch: Stopwatch) -> Iterator[None]:
        """Generates ahead under lag, after the last step too, so that a longer run is the same."""
        finish = self._start(state, watch, True) if self.policy.config.rl_generation_lag else None
        yield
        try:
            self.ahead = finish() if finish else None
        except OnEveryRank as failure:
            self._failure_ahead = failure  # It is the next step's, and this one is sound.

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        if self.ahead:
            rest = {name: value for name, value in vars(self.ahead).items() if name != "samples"}
            write_shared(folder / AHEAD_FILE, self.ahead.samples, rest, state.step, job.everyone)
        return self.policy.prepare_save(state, folder, job, copy=copy)

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        state, path = checkpoint.manifest.run_state, checkpoint.folder / AHEAD_FILE
        if not path.exists():
            if self.policy.config.rl_generation_lag and state.step:
                note("the checkpoint has no batch generated ahead, so the next step has no lag")
                state.generator_version = None
        elif self.policy.config.rl_generation_lag:
            samples, rest = read_shared(path, self.policy.job.everyone)
            self.ahead = Rollouts(samples, **rest)
        else:
            note("without lag, the batch that was generated ahead is generated anew")
        self.policy.load(checkpoint, note)

    def _start(self, state: RunState, watch: Stopwatch, scored: bool) -> Callable[[], Rollouts]:
        """Ranks that only train return at once. The call returned waits for the others."""
        with watch("sync_weight"):
            self.policy.sync_if_due(state)
        pending = self.policy.job.start_on_generators(
            lambda: self._generate(state, scored),
            lambda rounds: [one.table_alone() for one in rounds],
        )
        version = state.generator_version or 0

        def finish() -> Rollouts:
            rounds = pending()
            for one in rounds:
                watch.add(one.seconds)
            return self._combine(rounds, version)

        return finish

    def _generate(self, state: RunState, scored: bool) -> list[Round]:
        """Returns one round, or under dynamic sampling as many as it takes to fill the step."""
        assert self.prompts and self.worker
        batch, limit = self.batch, self.batch.dynamic_sampling_max_rounds
        rounds: list[Round] = []
        rewards: list[list[float | None]] = []
        while len(rounds) < (limit or 1) and not is_filled(rewards, batch.grpo_prompts_per_step):
            first = state.prompts_drawn + len(rounds) * self._round_size
            numbers = range(first, first + self._round_size)
            prompts = Prompts(self.prompts.row, numbers, batch.grpo_group_size)
            rounds.append(
                self.worker.run(prompts, self.sampling, state.step, scored=scored or bool(limit))
            )
            rewards += rounds[-1].samples.table.group_rewards()
        return rounds

    def _combine(self, rounds: list[Round], version: int) -> Rollouts:
        samples = SampleShare.joined([one.samples for one in rounds])
        table, drawn = samples.table, len(rounds) * self._round_size
        speed = int(table.sampled_length.sum()) / sum(one.seconds["rollout"] for one in rounds)
        own = {"model_version": version, "tokens_per_second": speed}
        own |= vars(EngineCounts.combined([one.counts for one in rounds]))
        means = [one.reward_means for one in rounds]
        own |= {name: fmean(m[name] for m in means if name in m) for one in means for name in one}
        counts = sum((one.episode_counts for one in rounds), Counter[str]())
        own |= episode_metrics(counts)
        metrics = {f"rollout/{name}": value for name, value in own.items()}
        if counts:
            metrics["experience_pipeline/episode_failures"] = counts["failures"]
        if self.batch.dynamic_sampling_max_rounds:
            wanted, groups = self.batch.grpo_prompts_per_step, table.groups()
            metrics |= rollout_metrics(table)  # Of all, since those that are kept are biased.
            metrics["experience_pipeline/sampling_rounds"] = len(rounds)
            metrics["experience_pipeline/discarded_groups"] = drawn - wanted
            kept = best_groups(table.group_rewards(), wanted)
            samples = samples.select([place for number in kept for place in groups[number]])
        return Rollouts(samples, {"policy_version": version, **self.provenance}, metrics, drawn)

    @property
    def _round_size(self) -> int:
        return self.batch.over_sampling_batch_size or self.batch.grpo_prompts_per_step


@dataclass(frozen=True)
class ReplayedRollouts:
    recordings: Recordings

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        with watch("rollout"):
            samples, metadata = self.recordings.load(state.step)
        version = metadata.get("policy_version")
        metrics = {"rollout/model_version": float(version)} if isinstance(version, int) else {}
        return Rollouts(samples, metadata, metrics)

    def meanwhile(self, state: RunState, watch: Stopwatch) -> AbstractContextManager[None]:
        return nullcontext()

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        return PendingSave()

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        checkpoint.manifest.run_state.generator_version = None


class NoRollouts:
    """A supervised step has none, and trains on its demonstrations alone."""

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        return Rollouts(SampleShare(SampleTable.of([], 0), {}), {})

    def meanwhile(self, state: RunState, watch: Stopwatch) -> AbstractContextManager[None]:
        return nullcontext()

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        return PendingSave()

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        """Its only state is the demonstrations' cursor, which the run's state has."""
