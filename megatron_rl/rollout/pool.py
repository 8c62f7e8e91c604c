"""The pool of rollouts, which lasts the run and is saved with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_rl.batch.share import SampleShare
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.stateful import PendingSave
from megatron_rl.data.stream import Stream
from megatron_rl.errors import OnEveryRank
from megatron_rl.metrics.performance import EngineCounts, Stopwatch
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.metrics import episode_metrics
from megatron_rl.rollout.policies import PoolPolicy
from megatron_rl.rollout.recorder import write_shared
from megatron_rl.rollout.recordings import read_shared
from megatron_rl.rollout.sources import Rollouts, RolloutSource
from megatron_rl.rollout.worker import Prompts, RolloutWorker, Round
from megatron_rl.runtime.job import Job
from megatron_rl.samples import Sample, SamplingParams

AHEAD_FILE = "generated_ahead.parquet"
Rounds = tuple[Round, ...]


@dataclass
class RolloutPool(RolloutSource):
    """Groups go from waiting, through the generator and the rewards, to finished.

    A rank that only trains has neither `prompts` nor `worker`, and gets the finished groups' table.
    A checkpoint saves a shallow copy of the pool, so its fields are replaced and never changed.
    """

    policy: PoolPolicy
    prompts: Stream[Sample] | None
    worker: RolloutWorker | None
    group_size: int
    sampling: SamplingParams
    behaviour: BehaviourPolicy
    provenance: Mapping[str, Any]
    _waiting: range = field(default=range(0), init=False)  # The prompts' numbers in the stream.
    _finished: Rounds = field(default=(), init=False)
    _ahead: Rollouts | None = field(default=None, init=False)  # The next step, under lag.
    _failure_ahead: OnEveryRank | None = field(default=None, init=False)

    def fill(self, count: int, state: RunState) -> None:
        first = state.prompts_drawn + _count_groups(self._finished)
        self._waiting = range(first, first + len(self._waiting) + count)

    def advance(self, state: RunState, *, scored: bool = True) -> None:
        """Collective over the generating ranks. Generates and scores the waiting groups."""
        assert self.prompts and self.worker
        prompts = Prompts(self.prompts.row, self._waiting, self.group_size)
        self._waiting = range(0)
        self._finished += (self.worker.run(prompts, self.sampling, state.step, scored=scored),)

    def take_finished(self, version: int) -> Rollouts:
        """Returns the groups that the policy selects, and drops the others."""
        rounds, self._finished = self._finished, ()
        everything = SampleShare.joined([one.samples for one in rounds])
        samples, metrics = self.policy.select(everything, len(rounds))
        metadata = {"policy_version": version, **self.provenance}
        metrics = _metrics(rounds, version) | metrics
        return Rollouts(samples, metadata, metrics, _count_groups(rounds))

    def collect(self, state: RunState, watch: Stopwatch, *, scored: bool = True) -> Rollouts:
        if self._failure_ahead:
            raise self._failure_ahead
        if (rollouts := self._ahead) is None:
            rollouts = self._finish_step(self._start_step(state, watch, scored), state, watch)
        self._ahead = None
        state.prompts_drawn += rollouts.prompts_drawn
        return rollouts

    @contextmanager
    def meanwhile(self, state: RunState, watch: Stopwatch) -> Iterator[None]:
        """Generates ahead under lag, after the last step too, so that a longer run is the same."""
        pending = self._start_step(state, watch, True) if self.policy.lag else None
        yield
        try:
            self._ahead = self._finish_step(pending, state, watch) if pending else None
        except OnEveryRank as failure:
            self._failure_ahead = failure  # It is the next step's, and this one is sound.

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        if ahead := self._ahead:
            rest = {name: value for name, value in vars(ahead).items() if name != "samples"}
            write_shared(folder / AHEAD_FILE, ahead.samples, rest, state.step, job.everyone)
        return self.behaviour.prepare_save(state, folder, job, copy=copy)

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        state, path = checkpoint.manifest.run_state, checkpoint.folder / AHEAD_FILE
        if not path.exists():
            if self.policy.lag and state.step:
                note("the checkpoint has no batch generated ahead, so the next step has no lag")
                state.generator_version = None
        elif self.policy.lag:
            samples, rest = read_shared(path, self.behaviour.job.everyone)
            self._ahead = Rollouts(samples, **rest)
        else:
            note("without lag, the batch that was generated ahead is generated anew")
        self.behaviour.load(checkpoint, note)

    def _start_step(self, state: RunState, watch: Stopwatch, scored: bool) -> Callable[[], Rounds]:
        """Ranks that only train return at once, and wait for the others in the call returned."""
        with watch("sync_weight"):
            self.behaviour.sync_if_due(state)
        return self.behaviour.job.start_on_generators(
            lambda: self._generate_step(state, scored),
            for_trainers=lambda rounds: tuple(one.table_alone() for one in rounds),
        )

    def _generate_step(self, state: RunState, scored: bool) -> Rounds:
        while count := self.policy.prompts_wanted(self._finished):
            self.fill(count, state)
            self.advance(state, scored=scored or self.policy.needs_rewards)
        return self._finished

    def _finish_step(
        self, wait: Callable[[], Rounds], state: RunState, watch: Stopwatch
    ) -> Rollouts:
        self._finished = wait()
        for one in self._finished:
            watch.add(one.seconds)
        return self.take_finished(state.generator_version or 0)


def _count_groups(rounds: Rounds) -> int:
    return sum(len(one.samples.table.groups()) for one in rounds)


def _metrics(rounds: Rounds, version: int) -> dict[str, float]:
    tokens = sum(int(one.samples.table.sampled_length.sum()) for one in rounds)
    speed = tokens / sum(one.seconds["rollout"] for one in rounds)
    own = {"model_version": version, "tokens_per_second": speed}
    own |= vars(EngineCounts.combined([one.counts for one in rounds]))
    means = [one.reward_means for one in rounds]
    own |= {name: fmean(m[name] for m in means if name in m) for one in means for name in one}
    counts = sum((one.episode_counts for one in rounds), Counter[str]())
    metrics = {f"rollout/{name}": value for name, value in (own | episode_metrics(counts)).items()}
    if counts:
        metrics["experience_pipeline/episode_failures"] = counts["failures"]
    return metrics
