"""Generates groups of samples, and scores each on a rank of the replica that generated it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from megatron_rl.backends.protocols import Generator
from megatron_rl.backends.rollouts import roll_out
from megatron_rl.batch.share import SampleShare
from megatron_rl.data.compact import CompactSample
from megatron_rl.engine.feed import Requests
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.errors import SharedInputError
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.metrics.stopwatch import Stopwatch
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.samples import Episode, EpisodeResult, Sample, SamplingParams, make_groups


@dataclass(frozen=True)
class Prompts:
    """A group for each number, of `group_size` samples of that number's prompt."""

    draw: Callable[[int], Sample]
    numbers: range
    group_size: int

    def group(self, place: int) -> list[Sample]:
        number = self.numbers[place]
        return make_groups([self.draw(number)], self.group_size, number)


@dataclass(frozen=True)
class Round:
    samples: SampleShare
    reward_means: dict[str, float]  # Of each function.
    counts: EngineCounts
    seconds: dict[str, float]  # By phase.
    episode_counts: Counter[str]  # Summed over the episodes.

    def table_alone(self) -> "Round":
        return replace(self, samples=self.samples.table_alone())


@dataclass(frozen=True)
class RolloutWorker:
    """Only generating ranks have one. `first_rank` is the first of those, in the whole job."""

    generator: Generator
    scorer: Scorer
    first_rank: int = 0
    episodes: EpisodeRunner | None = None

    def run(
        self, prompts: Prompts, sampling: SamplingParams, steps_done: int, *, scored: bool = True
    ) -> Round:
        """Collective. A rank scores as soon as its own replica has finished."""
        ranks, watch = self.generator.ranks, Stopwatch("rollout", "reward")
        refusals: list[tuple[int, str]] = []
        with watch("rollout"):
            if len(prompts.numbers) < self.generator.replicas.size:
                own = self._generate_split_groups(prompts, sampling)
            else:
                own = self._generate(prompts, sampling, refusals)
        means: dict[str, float] = {}
        with watch("reward"):
            if scored:
                samples, means = self.scorer.score(list(own.values()), steps_done)
                own = dict(zip(own, samples, strict=True))
            if refusals := ranks.concatenate(refusals):
                raise SharedInputError(min(refusals)[1])
        # The slowest replica sets the rollout's time. The others spent it waiting for rewards.
        times = ranks.gather(watch.seconds)
        rollout = max(seconds["rollout"] for seconds in times)
        reward = max(sum(seconds.values()) for seconds in times) - rollout
        counts: Counter[str] = Counter()
        for place, sample in own.items():
            if isinstance(sample, Episode):
                counts.update(sample.result.counts)
                own[place] = replace(sample, result=EpisodeResult())  # Its work is done.
        return Round(
            SampleShare.gather(_compact(own), ranks, self.first_rank),
            means,
            EngineCounts.combined(self.generator.replicas.gather(self.generator.counts)),
            {"rollout": rollout, "reward": reward},
            sum(ranks.gather(counts), Counter()) if self.episodes else counts,
        )

    def _generate(
        self, prompts: Prompts, sampling: SamplingParams, refusals: list[tuple[int, str]]
    ) -> dict[int, Sample]:
        """Returns this rank's samples by place. A bad row waits until all ranks can refuse it."""

        def draw(place: int) -> list[Sample]:
            try:
                return prompts.group(place)
            except SharedInputError as refusal:
                refusals.append((place, str(refusal)))
                return []

        size = prompts.group_size
        requests = Requests([size] * len(prompts.numbers), draw)
        groups = roll_out(self.generator, requests, sampling, self.episodes)
        return {
            place: sample
            for number in sorted(groups)
            for place, sample in enumerate(groups[number], number * size)
        }

    def _generate_split_groups(
        self, prompts: Prompts, sampling: SamplingParams
    ) -> dict[int, Sample]:
        """Lets replicas share a group, which is then put together again for the rewards."""
        ranks, size = self.generator.ranks, prompts.group_size
        samples = [one for place in range(len(prompts.numbers)) for one in prompts.group(place)]
        requests = Requests([1] * len(samples), lambda place: [samples[place]])
        groups = roll_out(self.generator, requests, sampling, self.episodes)
        own = {place: one for place, (one,) in groups.items()}
        wanted = [place for place in range(len(samples)) if place // size == ranks.rank]
        found = SampleShare.gather(_compact(own), ranks).fetch(wanted, ranks)
        return {place: found[place].whole() for place in wanted}


def _compact(samples: Mapping[int, Sample]) -> dict[int, CompactSample]:
    return {place: CompactSample.of(sample) for place, sample in samples.items()}
