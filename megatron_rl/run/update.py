"""Scores a step's tokens, and runs the policy's updates on them."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from megatron_rl.algorithms.columns import (
    IS_FRESH,
    KEPT_LOG_PROB,
    LOG_PROB,
    OLD,
    OLD_KEPT,
    LossReport,
)
from megatron_rl.algorithms.losses import PolicyLoss
from megatron_rl.algorithms.mix import DemonstrationLoss, demonstration_weight
from megatron_rl.backends.frozen import score_ends_as_one
from megatron_rl.backends.protocols import Trainer, UpdateResult, Work
from megatron_rl.batch.packing import MicroBatchPlan, pack
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import LossConfig, Mode, RunSpec
from megatron_rl.errors import DivergedError
from megatron_rl.record import (
    KEPT_FLOOR,
    KEPT_LOG_MASS,
    TOP_LOG_PROBS,
    TOP_TOKENS,
    WEIGHT_VERSIONS,
)
from megatron_rl.run.step_batches import StepBatches, UpdateBatch

_POLICY_METRICS = ("pg_loss", "kl_loss", "usual/")


# The end tokens that count as one, by the column of a frozen model that ends turns otherwise.
EndIds = Mapping[str, tuple[int, ...]]


def train_step(
    trainer: Trainer, step: StepBatches, spec: RunSpec, end_ids: EndIds, steps_done: int
) -> dict[str, float]:
    """Collective over the training ranks. Returns the `actor/` metrics."""
    passes, mix = spec.policy.batch.grpo_iterations, spec.mix
    own_steps = steps_done - spec.ppo.num_critic_only_steps
    weight = demonstration_weight(mix, own_steps) if mix.expert_data else None
    weight = 1.0 if spec.mode is Mode.SUPERVISED else weight
    marks_fresh = spec.loss.is_corrected or spec.loss.use_opsm
    loss = PolicyLoss(spec.loss, len(step.updates) * passes > 1, 1 - (weight or 0.0), marks_fresh)
    for own in step.updates if marks_fresh else ():
        own.rollouts.token_columns[IS_FRESH] = _of_version(own.rollouts, steps_done)
    # All columns are filled first, as the old policy is the one before any update.
    updates = [
        (
            _policy_work(trainer, own.rollouts, loss, spec, end_ids),
            _demonstration_work(trainer, own, weight or 0.0, mix.expert_token_weighting),
        )
        for own in step.updates
    ]
    # Other terms would hide a policy gradient that is broken.
    has_other_terms = spec.loss.has_regularisers or weight is not None
    results, policy_norms = [], []
    for policy, demonstrations in updates * passes:
        if spec.saving.audit_trail and has_other_terms:
            alone = [(plan, own.without_regularisers()) for plan, own in policy]
            policy_norms.append(trainer.gradient_norm(alone))
        results.append(update(trainer, [*policy, *demonstrations], "--lr"))
    end_step(trainer, steps_done, "--lr")

    metrics = _metrics(results, weight)
    if spec.mode is Mode.SUPERVISED:
        metrics = {name: v for name, v in metrics.items() if not name.startswith(_POLICY_METRICS)}
    if step.computed_token_share is not None:
        metrics["computed_token_share"] = step.computed_token_share
    if spec.saving.audit_trail:
        metrics["policy_grad_norm"] = statistics.fmean(policy_norms or [metrics["grad_norm"]])
    return {f"actor/{name}": value for name, value in metrics.items()}


def update(trainer: Trainer, work: Work, rate_flag: str) -> UpdateResult:
    # An empty micro-batch is only there so that its rank joins the collectives.
    result = trainer.update([item for item in work if item[0].trained_tokens] or work[:1])
    if not math.isfinite(result.grad_norm):
        raise DivergedError(
            f"the gradient's norm is {result.grad_norm}: training diverged; lower {rate_flag}"
        )
    return result


def end_step(trainer: Trainer, steps_done: int, rate_flag: str) -> None:
    trainer.end_step()
    if not trainer.has_finite_weights():
        raise DivergedError(
            f"step {steps_done + 1} left weights that are not finite, so it is not saved; check "
            f"{rate_flag} and --adam-eps"
        )


def add_log_probs(
    trainer: Trainer, batch: TokenBatch, names: Iterable[str], spec: RunSpec, end_ids: EndIds
) -> list[MicroBatchPlan]:
    """Fills those of the columns that a model scores. Returns the policy's micro-batches."""
    plans = pack(batch, trainer.packing, trainer.device, spec.sampling.log_prob_temperature)
    asked = _with_sampled_columns(batch, plans, spec.loss)
    scorers = trainer.scorers
    for name in [name for name in names if name in scorers and name not in batch.scored]:
        if ends := end_ids.get(name):
            column = score_ends_as_one(scorers[name], scorers[OLD], plans, ends)
            found = {} if column is None else {name: column}
        elif name == OLD and KEPT_FLOOR in batch.token_columns:
            scores = scorers[OLD](asked, [LOG_PROB, KEPT_LOG_PROB])
            found = dict(zip((OLD, OLD_KEPT), scores.values(), strict=False))
        else:
            found = dict(zip([name], scorers[name](plans, [LOG_PROB]).values(), strict=False))
        batch.token_columns |= found
        batch.scored.add(name)
    return asked


def _with_sampled_columns(
    batch: TokenBatch, plans: list[MicroBatchPlan], loss: LossConfig
) -> list[MicroBatchPlan]:
    """Whatever the sampler has listed is replayed, so a recording trains as its own run did."""
    replays = loss.rollout_sampling_replay is not False and batch.has_recorded(KEPT_FLOOR)
    names = [KEPT_FLOOR, KEPT_LOG_MASS] * replays
    names += [TOP_LOG_PROBS] * (loss.use_score_centering and batch.has_recorded(TOP_LOG_PROBS))
    if not names:
        return plans
    for name in {TOP_TOKENS, *names} - batch.token_columns.keys():
        batch.fill_recorded(name)
    asked = (TOP_TOKENS, *[KEPT_FLOOR] * replays)
    return [replace(plan, target_columns=asked) for plan in plans]


def _of_version(batch: TokenBatch, version: int) -> torch.Tensor:
    """Returns whether each trained token is known to come from those weights."""
    parts = [np.empty(0, np.bool_)]
    for one in batch.records:
        versions = one.columns.get(WEIGHT_VERSIONS, np.full(len(one.response), -1))
        parts.append(versions[one.trained_mask()] == version)
    return torch.from_numpy(np.concatenate(parts))


def _policy_work(
    trainer: Trainer, batch: TokenBatch, loss: PolicyLoss, spec: RunSpec, end_ids: EndIds
) -> list[tuple[MicroBatchPlan, PolicyLoss]]:
    plans = add_log_probs(trainer, batch, loss.columns, spec, end_ids)
    columns = batch.token_columns
    loss = replace(loss, replays_sampling=KEPT_FLOOR in columns, centres=TOP_LOG_PROBS in columns)
    return [(plan, loss) for plan in plans]


def _demonstration_work(
    trainer: Trainer, update: UpdateBatch, weight: float, token_weighting: str
) -> Work:
    """They go in micro-batches of their own, since they are scored at temperature 1."""
    loss = DemonstrationLoss(
        weight, 1 / max(update.demonstrated_tokens, 1), token_weighting == "chord"
    )
    return [(plan, loss) for plan in pack(update.demonstrations, trainer.packing, trainer.device)]


def _metrics(results: Sequence[UpdateResult], weight: float | None) -> dict[str, float]:
    """Losses and the norm are means over updates. `weight` is the demonstrations', under MIX."""
    report = LossReport.sum(result.report for result in results)

    def terms(*names: str) -> dict[str, float]:
        return {name: report.terms.get(name, 0) / len(results) for name in names}

    metrics = terms("loss", "pg_loss", "kl_loss") | report.means()
    if weight is not None:
        usual = ("pg_loss", "kl_loss", "pg_clipfrac", "ppo_kl", "entropy", "rollout_logprob_diff")
        metrics |= {f"usual/{name}": metrics[name] for name in usual if name in metrics}
        metrics |= terms("usual/loss", "expert/loss") | {"expert/weight": weight}
    metrics["updates"] = len(results)
    metrics["grad_norm"] = statistics.fmean(result.grad_norm for result in results)
    metrics["lr"] = results[0].lr
    return metrics
