"""Scores the current weights on held-out prompts."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb

from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import SampleTable
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.config import EvalConfig
from megatron_rl.data.prompts import PromptSet
from megatron_rl.errors import SharedRunError
from megatron_rl.record import Record
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.metrics import episode_metrics
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.worker import Prompts, RolloutWorker, Round
from megatron_rl.samples import SamplingParams
from megatron_rl.util.keys import derive_seed

_EXAMPLES = 3


@dataclass(frozen=True)
class EvalSet:
    task: str
    settings: EvalConfig
    sampling: SamplingParams
    rows: PromptSet | None  # A rank that only trains has none.


@dataclass(frozen=True)
class ScoredSet:
    step: int
    table: SampleTable
    examples: list[Record]  # Of the first few prompts, on the first rank alone.


@dataclass
class Evaluator:
    """Has noise of its own, the same at every evaluation, so it never disturbs training.

    A rank that only trains has no `worker`.
    """

    sets: Mapping[str, EvalSet]
    worker: RolloutWorker | None
    behaviour: BehaviourPolicy
    recorder: Recorder
    first: dict[str, ScoredSet] = field(default_factory=dict)
    latest: dict[str, ScoredSet] = field(default_factory=dict)

    def due(self, step: int, last_step: int) -> list[str]:
        return [
            n for n, own in self.sets.items() if is_evaluation_due(own.settings, step, last_step)
        ]

    def evaluate(self, state: RunState, names: Sequence[str]) -> dict[str, float]:
        """Collective over the job."""
        with self.behaviour.current(state):
            rounds = self.behaviour.job.on_generators(
                lambda: {name: self._run_set(name, state.step) for name in names},
                lambda rounds: {name: one.table_alone() for name, one in rounds.items()},
            )
        scored = {name: one.samples for name, one in rounds.items()}
        self.recorder.record_evaluation(state.step, state.policy_version, scored)
        self.latest |= {name: self._to_show(state.step, own) for name, own in scored.items()}
        self.first = self.latest | self.first
        return {
            f"eval/{name}/{key}": value
            for name, one in rounds.items()
            for key, value in _metrics_of(one, self.sets[name]).items()
        }

    def _run_set(self, name: str, step: int) -> Round:
        own, worker, rows = self.sets[name], self.worker, self.sets[name].rows
        assert worker and rows
        sampling = replace(own.sampling, seed=derive_seed(own.sampling.seed, "eval", name))
        rewards = {own.task: worker.scorer.tasks[own.task]}
        worker = replace(
            worker,
            tasks={own.task: replace(worker.tasks[own.task], sampling=sampling)},
            scorer=replace(worker.scorer, tasks=rewards, counts_unscorable=True),
        )
        prompts = Prompts(
            lambda place: replace(rows[place], task=own.task),
            range(len(rows))[: own.settings.most_prompts],
            own.settings.n_samples_per_eval_prompt,
            lambda _: own.task,
        )
        try:
            return worker.run(prompts, step)
        except SharedRunError as error:
            raise SharedRunError(f"in the evaluation {name} at step {step}, {error}") from None

    def _to_show(self, step: int, samples: SampleShare) -> ScoredSet:
        ranks = self.behaviour.job.everyone
        groups = samples.table.groups()[:_EXAMPLES] if ranks.rank == 0 else []
        found = samples.fetch([group[0] for group in groups], ranks)
        return ScoredSet(step, samples.table, [found[group[0]] for group in groups])


def is_evaluation_due(settings: EvalConfig, step: int, last_step: int) -> bool:
    if step == 0:
        return not settings.skip_eval_before_train
    return step == last_step or step % (settings.eval_interval or last_step) == 0


def pass_at_k(n: int, passed: int, k: int) -> float:
    """Returns the chance that k of the n samples, drawn without replacement, include a pass."""
    return 1 - comb(n - passed, k) / comb(n, k)


def _metrics_of(scored: Round, own: EvalSet) -> dict[str, float]:
    metrics = _summarise(scored.samples.table, own.settings.n_samples_per_eval_prompt)
    metrics |= scored.reward_means[own.task]
    if counts := scored.episode_counts.get(own.task):
        metrics |= episode_metrics(counts) | {"episode_failures": counts["failures"]}
    return metrics


def _summarise(table: SampleTable, n: int) -> dict[str, float]:
    has_passed = (table.reward >= 1) & ~table.has_failed & ~table.is_unscorable
    passes = [int(has_passed[group].sum()) for group in table.groups()]
    metrics = {f"reward/mean@{n}": table.mean_reward()}
    metrics["reward_failures"] = int(table.has_failed.sum())
    metrics["unscored"] = int(table.is_unscorable.sum())
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        metrics[f"pass@{k}"] = statistics.fmean(pass_at_k(n, passed, k) for passed in passes)
    return metrics
