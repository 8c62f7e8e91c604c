"""Scores the current weights on held-out prompts."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb

from megatron_rl.checkpoint.run_state import RunState
from megatron_rl.config import Config
from megatron_rl.errors import SharedRunError
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout.behaviour import BehaviourPolicy
from megatron_rl.rollout.recorder import Recorder
from megatron_rl.samples import Sample, by_group, make_groups
from megatron_rl.util.keys import derive_seed


@dataclass(frozen=True)
class Evaluation:
    step: int
    samples: dict[str, list[Sample]]


class Evaluator:
    """Has noise of its own, the same at every evaluation, so it never disturbs training."""

    def __init__(
        self,
        config: Config,
        sets: Mapping[str, Sequence[Sample]],
        policy: BehaviourPolicy,
        scorer: Scorer,
        recorder: Recorder,
    ) -> None:
        self._settings = config.evaluation
        self._sampling = config.eval_sampling
        self._sets = sets
        self._policy = policy
        self._scorer = scorer
        self._recorder = recorder
        self.first: Evaluation | None = None
        self.latest: Evaluation | None = None

    def is_due(self, step: int, last_step: int) -> bool:
        if step == 0:
            return not self._settings.skip_eval_before_train
        return step == last_step or step % (self._settings.eval_interval or last_step) == 0

    def evaluate(self, state: RunState) -> dict[str, float]:
        with self._policy.current(state):
            scored, metrics = self._policy.job.on_generators(lambda: self._score_sets(state.step))
        self._recorder.record_evaluation(state.step, scored)
        self.latest = Evaluation(state.step, scored)
        self.first = self.first or self.latest
        return metrics

    def _score_sets(self, step: int) -> tuple[dict[str, list[Sample]], dict[str, float]]:
        n = self._settings.n_samples_per_eval_prompt
        scored: dict[str, list[Sample]] = {}
        metrics: dict[str, float] = {}
        for name, prompts in self._sets.items():
            sampling = replace(self._sampling, seed=derive_seed(self._sampling.seed, "eval", name))
            samples = self._policy.generator.generate(make_groups(prompts, n), sampling)
            try:
                scored[name], means = self._scorer.score(samples, step)
            except SharedRunError as error:
                raise SharedRunError(f"in the evaluation {name} at step {step}, {error}") from None
            metrics |= {
                f"eval/{name}/{k}": v for k, v in (_summarise(scored[name], n) | means).items()
            }
        return scored, metrics


def pass_at_k(n: int, passed: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, include a pass."""
    return 1 - comb(n - passed, k) / comb(n, k)


def mean_reward(samples: Sequence[Sample]) -> float:
    return statistics.fmean(sample.reward for sample in samples if sample.reward is not None)


def _summarise(samples: Sequence[Sample], n: int) -> dict[str, float]:
    passes = [sum((sample.reward or 0) >= 1 for sample in group) for group in by_group(samples)]
    metrics = {f"reward/mean@{n}": mean_reward(samples)}
    metrics["reward_failures"] = sum(sample.reward is None for sample in samples)
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        metrics[f"pass@{k}"] = statistics.fmean(pass_at_k(n, passed, k) for passed in passes)
    return metrics
