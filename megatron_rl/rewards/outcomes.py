"""The one place where an attempt's scores become its outcome, and its outcome a reward.

Training, evaluation, the logs and recordings, and so the report and the audit, all take the reward
that is set here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from megatron_rl.record import Record
from megatron_rl.rewards.scores import Score, SummedScore
from megatron_rl.samples import Fault, Outcome, Sample
from megatron_rl.util.secrets import masked

# Of two failures the earlier stands, since an answer that one function fails on needs no other.
_PRECEDENCE: tuple[Fault, ...] = ("error", "limit", "unscorable")


def total_score(record: Record, scores: Sequence[tuple[str, float, Score]]) -> Score:
    """Takes each function's name, weight and score. The total has a reward or else a failure."""
    if failure := episode_failure(record):
        return failure
    # The worker that worded a cause does not know the run's secrets.
    failures = [
        replace(score, failure=masked(f"{name} {score.failure}"))
        for name, _, score in scores
        if score.failure
    ]
    if failures:
        return min(failures, key=lambda score: _PRECEDENCE.index(score.fault))
    if terms := [weight * score.reward for _, weight, score in scores if score.reward is not None]:
        parts = tuple((float(weight), score.reward) for _, weight, score in scores)
        return SummedScore(sum(terms), terms=parts) if len(parts) > 1 else Score(sum(terms))
    if record.episode and record.info.finish_reason == "length":
        # Left out, it would never be trained against.
        return Score(failure="the episode reached a limit, and got no reward", fault="limit")
    return Score(failure="every reward function returned None", fault="unscorable")


def episode_failure(record: Record) -> Score | None:
    if record.episode and record.info.failure:
        return Score(failure=record.info.failure, fault=record.episode.fault)
    return None


def outcome_of(sample: Sample, fault: Fault | None) -> Outcome:
    if fault == "unscorable":
        return "unscorable"
    if sample.finish_reason == "length" and fault != "error":
        return "truncated"
    return "failed" if fault else "scored"


def lowest_or_0(rewards: Iterable[float]) -> float:
    return min([0.0, *rewards])


@dataclass(frozen=True, kw_only=True)
class FailureReward:
    """`given` is --failure-reward, and `lowest` the lowest score of the step or the evaluation."""

    given: float | None
    lowest: float
    covers_unscorable: bool  # Or else an unscorable sample gets no reward, and is left out.

    def settle(self, group: Sequence[Record], totals: Sequence[Score]) -> list[Record]:
        """A group without any score has no lowest, and must not come out above those with one."""
        scores = [total.reward for total in totals if total.reward is not None]
        reward = lowest_or_0(scores or [self.lowest]) if self.given is None else self.given
        return [self._settled(s, total, reward) for s, total in zip(group, totals, strict=True)]

    def _settled(self, record: Record, total: Score, failure_reward: float) -> Record:
        if total.failure is None:
            outcome = outcome_of(record.info, None)
            terms = total.terms if isinstance(total, SummedScore) else None
            return record.with_info(reward=total.reward, reward_terms=terms, outcome=outcome)
        is_left_out = total.fault == "unscorable" and not self.covers_unscorable
        return record.with_info(
            reward=None if is_left_out else failure_reward,
            outcome=outcome_of(record.info, total.fault),
            failure=total.failure,
        )
