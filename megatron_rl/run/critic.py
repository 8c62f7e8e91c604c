"""The critic's part in a step: values become each token's advantage, and then it trains."""

import statistics
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from megatron_rl.algorithms.columns import (
    ADVANTAGE,
    OLD,
    OLD_VALUE,
    REFERENCE,
    VALUE,
    VALUE_TARGET,
    LossReport,
)
from megatron_rl.algorithms.critic import Numbers, Spread, ValueLoss, advantages_and_targets
from megatron_rl.backends.protocols import Trainer
from megatron_rl.batch.packing import pack
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import RunSpec
from megatron_rl.errors import DivergedError
from megatron_rl.record import TURNS
from megatron_rl.rollout.shown_samples import TokenValues
from megatron_rl.run.step_batches import PLACE, SEGMENT, StepBatches
from megatron_rl.run.update import EndIds, add_log_probs, end_step, update
from megatron_rl.runtime.ranks import Ranks

_CONSTANT = 1e-12  # Targets of so little variance leave nothing to explain.


class _Episode(NamedTuple):
    """Each array has its trained tokens, in the order in which they were sampled."""

    place: int
    rows: np.ndarray  # In the batch's columns.
    values: Numbers
    log_ratios: Numbers  # To the reference.
    advantages: Numbers
    targets: Numbers


@dataclass(frozen=True)
class Critic:
    """Every method is collective over `ranks`, which are all that train."""

    trainer: Trainer
    ranks: Ranks
    spec: RunSpec

    def add_advantages(
        self, step: StepBatches, policy: Trainer, end_ids: EndIds, shown: Collection[int] = ()
    ) -> tuple[dict[str, float], dict[int, TokenValues]]:
        """Fills the columns. Returns metrics, and the values of the samples at those places."""
        batches, config = [own.rollouts for own in step.updates], self.spec.ppo
        by_batch = []
        for batch in batches:
            if config.kl_coef:
                add_log_probs(policy, batch, (OLD, REFERENCE), self.spec, end_ids)
            plans = pack(batch, self.trainer.packing, self.trainer.device)
            if scored := self.trainer.scorers[OLD](plans, [VALUE]):
                batch.token_columns[OLD_VALUE] = scored[VALUE]
            by_batch.append(list(self._episodes(batch, step.rewards)) if scored else [])
        spreads = self._over_replicas([one for episodes in by_batch for one in episodes])
        if not np.isfinite(spreads["value"].mean):
            raise DivergedError("the critic's values are not finite; lower --critic-lr")

        found = {}
        for batch, episodes in zip(batches, by_batch, strict=True):
            advantages, targets = np.zeros((2, batch.column_starts[-1]), np.float32)
            tokens = batch.trained_ids()
            for one in episodes:
                own = one.advantages
                own = spreads["advantage"].whitened(own) if config.normalize_advantages else own
                advantages[one.rows], targets[one.rows] = own, one.targets
                if one.place in shown:
                    found[one.place] = TokenValues(tokens[one.rows], one.values, float(own.mean()))
            batch.token_columns[ADVANTAGE] = torch.from_numpy(advantages)
            batch.token_columns[VALUE_TARGET] = torch.from_numpy(targets)
        parts = self.ranks.exchange({0: found}).values()
        return self._metrics(spreads), {k: v for part in parts for k, v in part.items()}

    def train(self, step: StepBatches, steps_done: int) -> dict[str, float]:
        """It takes the policy's updates, in the same passes."""
        trainer, loss = self.trainer, ValueLoss(self.spec.ppo.value_clip)
        updates = [
            [(plan, loss) for plan in pack(own.rollouts, trainer.packing, trainer.device)]
            for own in step.updates
        ]
        passes = self.spec.policy.batch.grpo_iterations
        results = [update(trainer, work, "--critic-lr") for work in updates * passes]
        end_step(trainer, steps_done, "--critic-lr")
        report = LossReport.sum(result.report for result in results)
        metrics = report.means() | {
            "value_loss": report.terms["loss"] / len(results),
            "updates": len(results),
            "grad_norm": statistics.fmean(result.grad_norm for result in results),
            "lr": results[0].lr,
        }
        return {f"critic/{name}": value for name, value in metrics.items()}

    def _episodes(self, batch: TokenBatch, rewards: Mapping[int, float]) -> Iterator[_Episode]:
        config, columns = self.spec.ppo, batch.token_columns
        values = columns[OLD_VALUE].cpu().double().numpy()
        log_ratios = np.zeros_like(values)
        if config.kl_coef:
            log_ratios = (columns[OLD] - columns[REFERENCE]).cpu().double().numpy()
        for place, rows in _in_sampled_order(batch):
            own = -config.kl_coef * log_ratios[rows]
            own[-1] += rewards[place]
            estimates = advantages_and_targets(own, values[rows], config)
            yield _Episode(place, rows, values[rows], log_ratios[rows], *estimates)

    def _over_replicas(self, episodes: list[_Episode]) -> dict[str, Spread]:
        coef = self.spec.ppo.kl_coef
        numbers = {
            "value": [one.values for one in episodes],
            "advantage": [one.advantages for one in episodes],
            "target": [one.targets for one in episodes],
            "error": [one.targets - one.values for one in episodes],
            "kl": [one.log_ratios for one in episodes],
            # From the targets, so that the audit sees the reward that has reached the critic.
            "reward": [one.targets[-1:] + coef * one.log_ratios[-1:] for one in episodes],
        }
        own = {name: sum(map(Spread.of, parts), Spread()) for name, parts in numbers.items()}
        # Several ranks of a replica have its numbers, and one of them counts.
        replicas = dict(self.ranks.concatenate([(self.trainer.replicas.rank, own)] * any(episodes)))
        return {name: sum((replicas[n][name] for n in sorted(replicas)), Spread()) for name in own}

    def _metrics(self, spreads: Mapping[str, Spread]) -> dict[str, float]:
        names = ["value", "target", "advantage", "reward", *["kl"] * bool(self.spec.ppo.kl_coef)]
        metrics = {f"{name}/mean": spreads[name].mean for name in names if spreads[name].count}
        if (variance := spreads["target"].variance) > _CONSTANT:
            metrics["explained_variance"] = 1 - spreads["error"].variance / variance
        return {f"critic/{name}": value for name, value in metrics.items()}


def _in_sampled_order(batch: TokenBatch) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the place of each episode that has trained tokens, and their rows in the columns.

    An agent may go back to an earlier segment. A recording without turns has only the segments.
    """
    starts, places = batch.column_starts, batch.sample_columns[PLACE].tolist()
    for place, own in groupby(range(len(batch)), places.__getitem__):
        members = list(own)
        members_range = range(members[0], members[-1] + 1)
        counts = np.diff(starts[members_range.start : members_range.stop + 1])
        order = batch.sample_columns[SEGMENT][members].repeat(counts)
        if all(TURNS in batch.records[member].columns for member in members):
            order = batch.recorded(TURNS, members_range)
        if len(order):
            yield place, starts[members[0]] + order.argsort(kind="stable")
