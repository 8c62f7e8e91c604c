"""Joins the state, the recording and the log into a verdict on one step."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.audit.adamw import Movement
from megatron_rl.util.text import counted

USEFUL, INCONSISTENT = "useful", "inconsistent evidence"
DEMONSTRATIONS_ONLY, TEACHER_ONLY = "expert data only", "teacher only"
CRITIC_ONLY = "critic only"
_NOT_IN_OLDER_LOGS = ("experience_pipeline/zero_variance_ratio",)
_FAILED, _UNSCORED = "experience_pipeline/reward_failures", "experience_pipeline/unscored"
_NEEDED = ("actor/grad_norm", "actor/policy_grad_norm", "actor/updates", "actor/lr")
_NEEDED_OF_CRITIC = ("critic/grad_norm", "critic/updates", "critic/lr")
_MUTE_AT_1 = ("expert/weight", "forced_token_share")
_NORM_TOLERANCE = 1e-3
LogLine = Mapping[str, Any]


@dataclass
class Span:
    """From one checkpoint to the next: a step, unless some have been deleted."""

    ends: tuple[int, int]
    settings: Mapping[str, Any]
    movement: Movement
    updates: int = 0  # By the optimizer's own count.
    rates: Sequence[float] = ()
    problems: list[str] = field(default_factory=list)
    critic: "Span | None" = None  # Where both checkpoints have one.
    critic_only: Collection[int] = ()  # The steps in which the policy is to stand still.

    @property
    def is_fresh(self) -> bool:
        return bool(self.movement.fresh_moments)

    def clipped(self, norm: float) -> float:
        limit = self.settings.get("clip-grad")
        return norm * min(1, limit / (norm + 1e-6)) if limit else norm


@dataclass(frozen=True)
class Signal:
    """What the step's recording gives the policy to learn from."""

    mixed_groups: int = 0
    tokens_with_advantage: int = 0  # In those groups.
    has_any_advantage: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    problem: str | None = None
    critics_reward: float | None = None  # The mean that a critic's targets end with.
    staleness: tuple[int, int] | None = None  # The least and the most of any trained token.
    staleness_bound: int | None = None  # A replay has none.


def judge(span: Span, span_log: Mapping[int, LogLine], step: int, signal: Signal) -> dict[str, Any]:
    """`span_log` has the metrics of all the span's steps."""
    standing = dict.fromkeys(_NEEDED, 0.0)
    rows = {n: {**standing, **row} if n in span.critic_only else row for n, row in span_log.items()}
    log, lines, is_critic_only = rows[step], list(rows.values()), step in span.critic_only
    problems = [*span.problems, *filter(None, [signal.problem])]
    for name in (*_NEEDED, *(_NEEDED_OF_CRITIC if span.critic else ())):
        if not all(_is_number(row.get(name)) for row in lines):
            problems.append(f"{name} is not logged as a finite number")
    if not problems:
        problems += _state_problems(span, lines, "actor")
        problems += _signal_problems(span, log, signal, is_muted=is_critic_only)
        problems += [*_version_problems(signal), *_critic_problems(span, lines, log, signal)]
        if is_critic_only and log["actor/updates"]:
            problems.append("the policy was updated in a step that is the critic's alone")
    verdict = CRITIC_ONLY if is_critic_only else None
    verdict = INCONSISTENT if problems else verdict or _reason(span, log, signal)
    return {"verdict": verdict, "problems": problems, "evidence": _evidence(span, log, signal)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _reason(span: Span, log: LogLine, signal: Signal) -> str:
    if not span.updates:
        return "skipped"
    if not (span.is_fresh and log["actor/grad_norm"]):
        return "old momentum" if span.movement.had_momentum else "decay only"
    if log["actor/policy_grad_norm"]:
        return USEFUL if signal.tokens_with_advantage else "no reward signal"
    if span.settings.get("opd-teacher-load") and log.get("actor/teacher_kl"):
        return TEACHER_ONLY
    return DEMONSTRATIONS_ONLY if _has_experts(log) else "KL or entropy only"


def _has_experts(log: LogLine) -> bool:
    return bool(log.get("actor/expert/weight") and log.get("actor/expert/loss"))


def _state_problems(span: Span, log: Sequence[LogLine], trainer: str) -> Iterator[str]:
    moved = span.movement
    if moved.not_finite:
        yield f"{moved.not_finite:,} elements of the state are not finite"
    if moved.stale_weights:
        yield f"{moved.stale_weights:,} weights are not their fp32 masters, rounded"
    if not span.updates:
        if moved.masters_changed or moved.moments_changed:
            yield "the state changed, but the optimizer counts no update"
        return
    rates = [row[f"{trainer}/lr"] for row in log for _ in range(int(row[f"{trainer}/updates"]))]
    if span.updates != len(rates) or rates != list(span.rates):
        yield f"the optimizer's {span.updates} updates, or their learning rates, are not the logged"
        return

    norm = max(span.clipped(row[f"{trainer}/grad_norm"]) for row in log)
    resolution = math.sqrt(moved.resolution_squares)
    if span.is_fresh and not norm:
        yield "the moments took in a gradient, but its logged norm is 0"
    if not span.is_fresh and norm > resolution * span.updates:
        yield f"a gradient of norm {norm:.3g} is logged, but the moments took in none"
    if moved.fresh_masters and not (span.is_fresh or norm):
        yield f"{moved.fresh_masters:,} weights moved in a way that no update explains"
    if moved.should_move and not moved.masters_changed:
        yield "the moments call for a step, but no weight moved"
    if moved.unexplained_masters:
        yield f"{moved.unexplained_masters:,} weights did not move as the new moments imply"
    if span.updates > 1:
        return
    recovered = math.sqrt(moved.gradient_squares)
    if abs(recovered - norm) > _NORM_TOLERANCE * norm + resolution:
        yield f"the moments give a gradient norm of {recovered:.6g}, and the log {norm:.6g}"
    if moved.unexplained_second_moments:
        yield f"{moved.unexplained_second_moments:,} second moments do not fit the first"


def _critic_problems(
    span: Span, lines: Sequence[LogLine], log: LogLine, signal: Signal
) -> Iterator[str]:
    if critic := span.critic:
        found = critic.problems or _state_problems(critic, lines, "critic")
        yield from (f"in the critic, {problem}" for problem in found)
        if not critic.updates:
            yield "the critic took no update"
    if (reward := signal.critics_reward) is not None:
        logged = log.get("critic/reward/mean")
        if not (
            _is_number(logged) and math.isclose(log["critic/reward/mean"], reward, abs_tol=1e-9)
        ):
            yield f"the recorded rewards' mean is {reward:.6g}, which the critic did not get"


def _signal_problems(span: Span, log: LogLine, signal: Signal, *, is_muted: bool) -> Iterator[str]:
    settings, policy_norm = span.settings, log["actor/policy_grad_norm"]
    if _UNSCORED not in log:  # Older releases left every failed sample out.
        log = {**log, _UNSCORED: log.get(_FAILED, math.nan), _FAILED: 0}
    if "rollout/staleness/max" in log and not signal.staleness:
        yield "a staleness is logged, but the recording has no weight_versions"
    for name, value in signal.metrics.items():
        if name in _NOT_IN_OLDER_LOGS and name not in log:
            continue
        # Dynamic sampling logs the mean of more samples than it keeps.
        is_of_more = name == "rollout/reward/mean" and "experience_pipeline/sampling_rounds" in log
        if not (is_of_more or (_is_number(log.get(name)) and math.isclose(log[name], value))):
            yield f"the recording gives {name} {value:.6g}, which is not what was logged"

    is_custom = any(name.startswith(("custom-loss", "custom-advantage")) for name in settings)
    if policy_norm and not (signal.has_any_advantage or is_custom):
        yield "the policy term has a gradient, but the recording gives it no advantage"
    is_muted |= any(log.get(f"actor/{name}") == 1 for name in _MUTE_AT_1)
    is_muted |= settings.get("importance-sampling-mode") == "mask" or bool(settings.get("use-opsm"))
    is_muted |= settings.get("policy-loss") == "dppo" and bool(log.get("actor/pg_clipfrac"))
    if signal.tokens_with_advantage and not (policy_norm or is_muted or is_custom):
        yield "the recording has advantages, but the policy term has no gradient"
    others = ("grpo-kl-beta", "grpo-entropy-term-weight", "opd-teacher-load")
    has_others = any(settings.get(name) for name in others) or settings.get("policy-loss") == "dppo"
    if log["actor/grad_norm"] and not (policy_norm or has_others or _has_experts(log)):
        yield "there is a gradient, but no term of the loss could have given it"


def _version_problems(signal: Signal) -> Iterator[str]:
    least, most = signal.staleness or (0, 0)
    if least < 0:
        yield f"a trained token's weights are {counted(-least, 'step')} newer than the trainer's"
    if signal.staleness_bound is not None and most > signal.staleness_bound:
        yield (
            f"a trained token's weights are {counted(most, 'step')} old, and this run's "
            f"settings allow {signal.staleness_bound}"
        )


def _evidence(span: Span, log: LogLine, signal: Signal) -> dict[str, Any]:
    moved, elements = span.movement, max(span.movement.elements, 1)
    norm, policy_norm = (log[n] if _is_number(log.get(n)) else None for n in _NEEDED[:2])
    recovered = math.sqrt(moved.gradient_squares)
    return {
        "checkpoints": list(span.ends),
        "updates": span.updates,
        "differs_from_counterfactual": span.is_fresh,
        "fresh_moment_share": moved.fresh_moments / elements,
        "fresh_master_share": moved.fresh_masters / elements,
        "masters_changed_share": moved.masters_changed / elements,
        "weights_changed_share": moved.weights_changed / elements,
        "precision": "bf16" if span.settings.get("bf16") else "fp32",
        "recovered_grad_norm": recovered if span.updates == 1 and _is_number(recovered) else None,
        "clipped_grad_norm": None if norm is None else span.clipped(norm),
        "policy_grad_norm": policy_norm,
        "mixed_groups": signal.mixed_groups,
        "tokens_with_advantage": signal.tokens_with_advantage,
        "max_staleness": signal.staleness and signal.staleness[1],
        "staleness_bound": signal.staleness_bound,
        **(_critic_evidence(span.critic) if span.critic else {}),
    }


def _critic_evidence(span: Span) -> dict[str, Any]:
    recovered = math.sqrt(span.movement.gradient_squares)
    return {
        "critic_updates": span.updates,
        "critic_recovered_grad_norm": recovered
        if span.updates == 1 and _is_number(recovered)
        else None,
        "critic_masters_changed_share": span.movement.masters_changed
        / max(span.movement.elements, 1),
    }
