"""Scores the current weights on held-out prompts."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import comb

from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import SampleTable
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.config import EvalConfig
from megatron_rl.data.stream import IndexedRows
from megatron_rl.errors import SharedRunError
from megatron_rl.record import Record
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.metrics import episode_metrics
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.rollout.worker import Prompts, RolloutWorker, Round
from megatron_rl.samples import Sample, SamplingParams
from megatron_rl.util.keys import derive_seed

_EXAMPLES = 3


@dataclass(frozen=True)
class ScoredSet:
    table: SampleTable
    examples: list[Record]  # Of the first few prompts, on the first rank alone.


@dataclass(frozen=True)
class Evaluation:
    step: int
    sets: dict[str, ScoredSet]


@dataclass
class Evaluator:
    """Has noise of its own, the same at every evaluation, so it never disturbs training.

    A rank that only trains has no `sets` and no `worker`.
    """

    settings: EvalConfig
    sampling: SamplingParams
    sets: Mapping[str, IndexedRows[Sample]]
    worker: RolloutWorker | None
    behaviour: BehaviourPolicy
    recorder: Recorder
    first: Evaluation | None = None
    latest: Evaluation | None = None

    def evaluate(self, state: RunState) -> dict[str, float]:
        """Collective over the job."""
        with self.behaviour.current(state):
            rounds = self.behaviour.job.on_generators(
                lambda: {name: self._run_set(name, state.step) for name in self.sets},
                lambda rounds: {name: one.table_alone() for name, one in rounds.items()},
            )
        scored = {name: one.samples for name, one in rounds.items()}
        self.recorder.record_evaluation(state.step, state.policy_version, scored)
        self.latest = Evaluation(state.step, {n: self._to_show(s) for n, s in scored.items()})
        self.first = self.first or self.latest
        n = self.settings.n_samples_per_eval_prompt
        return {
            f"eval/{name}/{key}": value
            for name, one in rounds.items()
            for key, value in _metrics_of(one, n).items()
        }

    def _run_set(self, name: str, step: int) -> Round:
        assert self.worker
        rows, n = self.sets[name], self.settings.n_samples_per_eval_prompt
        sampling = replace(self.sampling, seed=derive_seed(self.sampling.seed, "eval", name))
        places = range(len(rows))[: self.settings.rl_prompts_per_eval]
        worker = replace(self.worker, scorer=replace(self.worker.scorer, counts_unscorable=True))
        try:
            return worker.run(Prompts(rows.__getitem__, places, n), sampling, step)
        except SharedRunError as error:
            raise SharedRunError(f"in the evaluation {name} at step {step}, {error}") from None

    def _to_show(self, samples: SampleShare) -> ScoredSet:
        ranks = self.behaviour.job.everyone
        groups = samples.table.groups()[:_EXAMPLES] if ranks.rank == 0 else []
        found = samples.fetch([group[0] for group in groups], ranks)
        return ScoredSet(samples.table, [found[group[0]] for group in groups])


def is_evaluation_due(settings: EvalConfig, step: int, last_step: int) -> bool:
    if step == 0:
        return not settings.skip_eval_before_train
    return step == last_step or step % (settings.eval_interval or last_step) == 0


def pass_at_k(n: int, passed: int, k: int) -> float:
    """Returns the chance that k of the n samples, drawn without replacement, include a pass."""
    return 1 - comb(n - passed, k) / comb(n, k)


def _metrics_of(scored: Round, n: int) -> dict[str, float]:
    metrics = _summarise(scored.samples.table, n) | scored.reward_means
    if counts := scored.episode_counts:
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
