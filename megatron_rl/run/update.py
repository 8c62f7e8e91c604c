"""Turns one step's experiences into optimizer updates."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

import torch

from megatron_rl.algorithms.advantages import Experience
from megatron_rl.algorithms.aggregation import token_weights
from megatron_rl.algorithms.losses import PolicyLoss
from megatron_rl.algorithms.mix import ExpertLoss, expert_weight
from megatron_rl.backends.protocols import Trainer, UpdateResult, Work, add_up
from megatron_rl.batch.packing import MicroBatch, pack, share_out, trained_places
from megatron_rl.config import Config, LossConfig, MixConfig
from megatron_rl.errors import RunError
from megatron_rl.samples import Sample, SampleMixin

_PROBES = 4


def train_step(
    trainer: Trainer,
    experiences: Sequence[Experience],
    config: Config,
    experts: Sequence[Sample] = (),
    steps_done: int = 0,
    sampled: Sequence[Sample] = (),
) -> dict[str, float]:
    """Collective; every rank passes all of the step's experiences. Returns `actor/` metrics.

    `sampled` are the step's samples before any filtering.
    """
    size = config.batch.global_batch_size or len(experiences) or 1
    parts = SampleMixin.split_evenly(experiences, math.ceil(len(experiences) / size) or 1)
    # With nothing to learn, a few samples still show whether generator and trainer agree.
    probes = []
    if not any(_has_gradient(e, config.loss) and _trained_tokens(e) for e in experiences):
        probes = [s for s in sampled or [e.sample for e in experiences] if trained_places(s)]
        probes = probes[:: len(probes) // _PROBES or 1][:_PROBES]
    weights_move = len(parts) * config.batch.grpo_iterations > 1
    weight = expert_weight(config.mix, steps_done) if config.mix.expert_data else 0.0
    updates = [
        (
            _policy_work(trainer, part, [] if place else probes, config, weights_move, 1 - weight),
            _expert_work(trainer, expert_part, config.mix, weight),
        )
        for place, (part, expert_part) in enumerate(
            zip(parts, SampleMixin.split_evenly(experts, len(parts)), strict=True)
        )
    ]
    # Other terms would hide a policy gradient that is broken.
    measures_apart = config.saving.audit_trail and (config.loss.has_regularisers or experts)
    results, policy_norms = [], []
    for policy, expert in updates * config.batch.grpo_iterations:
        if measures_apart:
            alone = [(batch, loss.without_regularisers()) for batch, loss in policy]
            policy_norms.append(trainer.gradient_norm(alone))
        # An empty micro-batch is only there so that its rank joins the collectives.
        work: Work = [*policy, *expert]
        results.append(trainer.update([item for item in work if len(item[0].rows)] or work[:1]))
        if not math.isfinite(results[-1].grad_norm):
            raise RunError(
                f"the gradient's norm is {results[-1].grad_norm}: training diverged; lower --lr"
            )
    trainer.end_step()
    if not trainer.has_finite_weights():
        raise RunError(
            f"step {steps_done + 1} left weights that are not finite, so it is not saved; check "
            "--lr and --adam-eps"
        )

    metrics = _metrics(results, weight if config.mix.expert_data else None)
    computed = sum(_trained_tokens(e) for e in experiences if _has_gradient(e, config.loss))
    if total := sum(map(_trained_tokens, experiences)):
        metrics["computed_token_share"] = computed / total
    if config.loss.rl_importance_sampling_truncation_coef is None:
        metrics.pop("importance_weight", None)
    if config.saving.audit_trail:
        metrics["policy_grad_norm"] = statistics.fmean(policy_norms or [metrics["grad_norm"]])
    return {f"actor/{name}": value for name, value in metrics.items()}


def _trained_tokens(experience: Experience) -> int:
    return len(trained_places(experience.sample))


def _has_gradient(experience: Experience, config: LossConfig) -> bool:
    return bool(experience.advantage or config.has_regularisers or config.custom_loss_function_path)


def _policy_work(
    trainer: Trainer,
    experiences: Sequence[Experience],
    probes: Sequence[Sample],
    config: Config,
    weights_move: bool,
    loss_share: float,
) -> list[tuple[MicroBatch, PolicyLoss]]:
    """This replica's share of one update. Probes have a weight of 0, and so no gradient."""
    all_weights = token_weights(
        config.loss.loss_aggregation,
        list(map(_trained_tokens, experiences)),
        config.sampling.rollout_max_response_len,
    )
    replicas, device = trainer.replicas, trainer.device
    needed = [place for place, e in enumerate(experiences) if _has_gradient(e, config.loss)]
    needed += range(len(experiences), len(experiences) + len(probes))
    experiences = [*experiences, *(Experience(probe, 0.0) for probe in probes)]
    all_weights = [*all_weights, *[0.0] * len(probes)]
    samples = [experiences[place].sample for place in needed]
    share = [needed[n] for n in share_out(samples, trainer.packing, replicas.size)[replicas.rank]]
    batches = pack(
        [experiences[place].sample for place in share],
        trainer.packing,
        device,
        config.train_sampling.log_prob_temperature,
    )
    advantages, weights = (
        torch.tensor([values[place] for place in share], dtype=torch.float32, device=device)
        for values in ([experience.advantage for experience in experiences], all_weights)
    )

    absent = [None] * len(batches)
    old = trainer.log_probs(batches) if weights_move else absent
    reference = trainer.reference_log_probs(batches) if config.loss.grpo_kl_beta else absent
    losses = [
        PolicyLoss(
            config=config.loss,
            advantages=advantages[batch.owners],
            sample_ids=batch.owners,
            weights=weights[batch.owners],
            rollout_log_probs=batch.rollout_log_probs,
            old_log_probs=old[place],
            reference_log_probs=reference[place],
            share=loss_share,
        )
        for place, batch in enumerate(batches)
    ]
    return list(zip(batches, losses, strict=True))


def _expert_work(
    trainer: Trainer, experts: Sequence[Sample], config: MixConfig, weight: float
) -> Work:
    """In micro-batches of their own, since they are scored at temperature 1."""
    tokens = sum(len(trained_places(expert)) for expert in experts)
    loss = ExpertLoss(weight, 1 / max(tokens, 1), config.expert_token_weighting == "chord")
    places = share_out(experts, trainer.packing, trainer.replicas.size)[trainer.replicas.rank]
    share = [experts[place] for place in places]
    return [(batch, loss) for batch in pack(share, trainer.packing, trainer.device)]


def _metrics(results: Sequence[UpdateResult], weight: float | None) -> dict[str, float]:
    """Losses and the norm are means over updates. A mean over no tokens is left out."""
    sums = Counter(add_up(result.sums for result in results))  # A missing term reads as 0.

    def means(count: str, *names: str) -> dict[str, float]:
        return {name: sums[name] / sums[count] for name in names if sums[count]}

    metrics = {name: sums[name] / len(results) for name in ("loss", "pg_loss", "kl_loss")}
    metrics |= means("tokens", "pg_clipfrac", "ppo_kl", "entropy")
    metrics |= means("rollout_tokens", "rollout_logprob_diff")
    if weight is not None:
        metrics |= {f"usual/{name}": value for name, value in metrics.items()}
        metrics |= {name: sums[name] / len(results) for name in ("usual/loss", "expert/loss")}
        metrics |= means("expert/tokens", "expert/nll", "expert/entropy")
        metrics["expert/weight"] = weight
    metrics |= means("tokens", "importance_weight")
    if sums["routes"]:
        metrics["routing_disagreement"] = sums["other_routes"] / sums["routes"]
    metrics["updates"] = len(results)
    metrics["grad_norm"] = statistics.fmean(result.grad_norm for result in results)
    metrics["lr"] = results[0].lr
    return metrics
