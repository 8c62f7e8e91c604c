"""Where a step's samples come from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from megatron_rl.algorithms.dynamic_sampling import is_filled, keep_best_groups
from megatron_rl.checkpoint.run_state import RunState
from megatron_rl.config import BatchConfig
from megatron_rl.data.stream import Stream
from megatron_rl.errors import OnEveryRank
from megatron_rl.metrics.rollout import EngineCounts, rollout_metrics
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.replay.recording import load_rollouts, save_rollouts
from megatron_rl.replay.store import Recordings
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.recorder import recordable
from megatron_rl.runtime.job import Job
from megatron_rl.samples import Sample, SamplingParams, make_groups

AHEAD_FILE = "generated_ahead.parquet"


@dataclass(frozen=True)
class Rollouts:
    samples: list[Sample]
    metadata: Mapping[str, Any]  # For their recording.
    metrics: dict[str, float] = field(default_factory=dict)
    prompts_drawn: int = 0


class RolloutSource(Protocol):
    """Every method is collective over the job."""

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        """The next step's scored samples; moves the state's cursor past them."""

    def meanwhile(self, state: RunState, watch: Stopwatch) -> AbstractContextManager[None]:
        """What the source does while the step trains."""
        return nullcontext()

    def prepare_save(
        self, state: RunState, folder: Path, job: Job, *, copy: bool
    ) -> Callable[[], None]:
        return lambda: None

    def load(self, state: RunState, folder: Path, note: Callable[[str], None]) -> None:
        state.generator_version = None


@dataclass
class GeneratedRollouts(RolloutSource):
    prompts: Stream
    batch: BatchConfig
    sampling: SamplingParams
    policy: BehaviourPolicy
    scorer: Scorer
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
        """After the last step too, so that a lengthened run is the same run."""
        finish = self._start(state, watch, True) if self.policy.config.rl_generation_lag else None
        yield
        try:
            self.ahead = finish() if finish else None
        except OnEveryRank as failure:
            self._failure_ahead = failure  # It is the next step's, and this one is sound.

    def prepare_save(
        self, state: RunState, folder: Path, job: Job, *, copy: bool
    ) -> Callable[[], None]:
        if self.ahead and job.everyone.rank == 0:
            rest = {name: value for name, value in vars(self.ahead).items() if name != "samples"}
            path, samples = folder / AHEAD_FILE, recordable(self.ahead.samples)
            save_rollouts(path, samples, rollout_id=state.step, metadata=rest)
        return self.policy.prepare_save(state, folder, job, copy=copy)

    def load(self, state: RunState, folder: Path, note: Callable[[str], None]) -> None:
        if not (folder / AHEAD_FILE).exists():
            if self.policy.config.rl_generation_lag and state.step:
                note("the checkpoint has no batch generated ahead, so the next step has no lag")
                state.generator_version = None
        elif self.policy.config.rl_generation_lag:
            samples, rest = load_rollouts(folder / AHEAD_FILE)
            self.ahead = Rollouts(samples, **rest)
        else:
            note("without lag, the batch that was generated ahead is generated anew")
        self.policy.load(state, folder, note)

    def _start(self, state: RunState, watch: Stopwatch, scored: bool) -> Callable[[], Rollouts]:
        """Ranks that only train return at once. The call returned waits for the others."""
        with watch("sync_weight"):
            self.policy.sync_if_due(state)
        pending = self.policy.job.start_on_generators(lambda: self._generate(state, scored))

        def finish() -> Rollouts:
            rollouts, seconds = pending()
            watch.add(seconds)
            return rollouts

        return finish

    def _generate(self, state: RunState, scored: bool) -> tuple[Rollouts, dict[str, float]]:
        watch, version = Stopwatch("rollout", "reward"), state.generator_version or 0
        wanted, limit = self.batch.grpo_prompts_per_step, self.batch.dynamic_sampling_max_rounds
        size = self.batch.over_sampling_batch_size or wanted
        samples: list[Sample] = []
        means: dict[str, list[float]] = {}
        counts = []
        for rounds in range(1, (limit or 1) + 1):
            first = state.prompts_drawn + (rounds - 1) * size
            fresh = make_groups(self.prompts.take(first, size), self.batch.grpo_group_size, first)
            with watch("rollout"):
                fresh = self.policy.generator.generate(fresh, self.sampling)
                counts.append(self.policy.generator.rollout_counts())
            if scored or limit:
                with watch("reward"):
                    fresh, by_function = self.scorer.score(fresh, state.step)
                for name, mean in by_function.items():
                    means.setdefault(name, []).append(mean)
            samples += fresh
            if is_filled(samples, wanted):
                break

        tokens = sum(len(sample.response_tokens) for sample in samples)
        own = {"model_version": version, "tokens_per_second": tokens / watch.seconds["rollout"]}
        own |= vars(EngineCounts.combined(counts))
        metrics = {f"rollout/{name}": value for name, value in own.items()}
        metrics |= {f"rollout/{name}": fmean(values) for name, values in means.items()}
        if limit:
            metrics |= rollout_metrics(samples)  # Of all, since those that are kept are biased.
            metrics["experience_pipeline/sampling_rounds"] = rounds
            metrics["experience_pipeline/discarded_groups"] = rounds * size - wanted
            samples = keep_best_groups(samples, wanted)
        metadata = {"policy_version": version, **self.provenance}
        return Rollouts(samples, metadata, metrics, rounds * size), watch.seconds


@dataclass(frozen=True)
class ReplayedRollouts(RolloutSource):
    recordings: Recordings

    def collect(self, state: RunState, watch: Stopwatch) -> Rollouts:
        with watch("rollout"):
            samples, metadata = self.recordings.load(state.step)
        version = metadata.get("policy_version")
        metrics = {"rollout/model_version": float(version)} if isinstance(version, int) else {}
        return Rollouts(samples, metadata, metrics)
