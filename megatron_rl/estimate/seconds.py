"""The least time that a step's work takes at a device's ceilings.

It counts products, reads of weights and cache, what TP and EP send, and offloads to the host.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.megatron.flops import pairs_per_token
from megatron_rl.config import ModelSettings, RunSpec
from megatron_rl.estimate import state
from megatron_rl.estimate.parts import Part
from megatron_rl.estimate.state import Models
from megatron_rl.estimate.ticks import Load, Numbers, Rollouts
from megatron_rl.estimate.training import trainer_packing
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Experts
from megatron_rl.runtime.cards import Ceilings


@dataclass(frozen=True)
class TokenCosts:
    """What a token costs the model, whatever the layout."""

    model: Architecture

    @cached_property
    def experts(self) -> list[Experts]:
        return [one.mlp for one in self.model.layer_specs if isinstance(one.mlp, Experts)]

    @cached_property
    def chosen(self) -> float:
        """The share of the experts that a token goes through."""
        return max((one.top_k / one.count for one in self.experts), default=0)

    @cached_property
    def output_flops(self) -> int:
        return 2 * self.model.hidden_size * self.model.vocab_size

    @cached_property
    def layer_flops(self) -> float:
        dense, of_experts = state.in_layers(self.model, 1)
        return 2 * (dense + self.chosen * of_experts)

    @cached_property
    def pair_flops(self) -> float:
        """Of a query and a key, in the layers without a window."""
        pairs = pairs_per_token(self.model)
        return (self.layer_flops + self.output_flops) / pairs if pairs else 0

    def sent_bytes(self, role: ModelSettings) -> float:
        """Returns what a rank sends for a token's forward pass, summed over the stages."""
        tp, _, _, ep = role.layout.sizes.values()
        # A layer adds up its TP ranks twice, and a token goes to its experts' ranks and back.
        sums = 2 * self.model.layers * 2 * (tp - 1) / tp
        trips = sum(2 * min(one.top_k, ep) for one in self.experts) * (ep - 1) / ep / tp
        return (sums + trips) * self.model.hidden_size * state.number_bytes(role)


def rollout_seconds(
    costs: TokenCosts,
    role: ModelSettings,
    on: Ceilings,
    load: Load,
    passes: Numbers,
    read_bytes: Numbers,
    prompt: int,
) -> float:
    """`passes` and the cache's `read_bytes` are a replica's, around each moment of each step."""
    tp, pp, _, ep = role.layout.sizes.values()
    dense, of_experts = state.in_layers(costs.model, tp)
    link = costs.sent_bytes(role) / on.link_bandwidth
    # A pipeline has a batch in each stage, and each batch reads all the weights.
    rows = np.maximum(load.live / pp, load.live > 0)
    touched = 1 - (1 - costs.chosen) ** (rows * max(ep / tp, 1))
    numbers = dense + costs.output_flops / 2 / tp + touched * of_experts / ep
    reading = numbers * state.number_bytes(role) / on.memory_bandwidth
    computing = rows * (costs.layer_flops + costs.output_flops) / tp / on.flops
    decoding = passes * (np.maximum(reading, computing) + rows * link)
    decoding += read_bytes / on.memory_bandwidth
    a_token = (costs.layer_flops + costs.pair_flops * prompt / 2) / tp / on.flops + link
    return float((decoding.sum(-1) + load.prefilled * a_token / pp).max(1).mean())


def training_seconds(
    costs: TokenCosts,
    models: Models,
    spec: RunSpec,
    ranks: int,
    on: Ceilings,
    played: Rollouts,
    demonstration: int,
) -> float:
    """Every sample is taken to have a gradient, and a group's prompt to be computed once.

    `demonstration` is the mean length of one, or 0.
    """
    role, lengths, prompt = spec.policy, played.trained, played.prompt - 1
    (tp, pp, cp, _), batch = role.layout.sizes.values(), role.batch
    replicas = role.layout.replicas(spec.training_ranks(ranks))
    sampled = float(lengths.mean()) * batch.samples_per_step
    tokens = sampled + prompt * batch.grpo_prompts_per_step
    pairs = prompt * sampled + float(np.square(lengths).mean()) / 2 * batch.samples_per_step
    in_layers = (tokens * costs.layer_flops + pairs * costs.pair_flops) / tp / on.flops
    output = sampled * costs.output_flops / tp / on.flops
    a_send = costs.sent_bytes(role) / on.link_bandwidth
    scoring = (in_layers + output + tokens * a_send) * _scoring_passes(spec)
    shown = demonstration * demonstration_count(batch.samples_per_step, spec.mix.expert_data_ratio)
    in_layers += shown * (costs.layer_flops + costs.pair_flops * demonstration / 2) / tp / on.flops
    tokens += shown
    # Backward is twice the forward pass, or once where the weights are frozen. It sends as much.
    seconds = (in_layers + output) * (2 if models.adapter else 3) + 2 * tokens * a_send
    seconds += (in_layers + tokens * a_send) * _recomputed(models.trained, role)
    seconds = seconds * batch.grpo_iterations + scoring
    if models.critic:  # It scores the samples once, and then trains on them.
        own = TokenCosts(models.critic.trained)
        a_pass = ((tokens - shown) * own.layer_flops + pairs * own.pair_flops) / tp / on.flops
        a_pass += (tokens - shown) * own.sent_bytes(role) / on.link_bandwidth
        passes = (2 if models.adapter else 3) + _recomputed(own.model, spec.of_critic.policy)
        seconds += a_pass * (1 + passes * batch.grpo_iterations)
    an_update = tokens * batch.grpo_iterations / batch.updates_per_step / replicas
    samples = an_update / tokens * batch.samples_per_step
    micro_batches = _micro_batches(spec, an_update, samples)
    # A pipeline stands still while it fills and drains, and replicas beyond the samples idle.
    chunks = len(role.layout.stages(models.trained.layers)[0])
    waiting = (1 + (pp - 1) / (micro_batches * chunks)) * max(1 / samples, 1)
    offloading = _moved_bytes(models, spec, ranks) / on.host_bandwidth
    return seconds * waiting / (replicas * pp * cp) + offloading


def _recomputed(model: Architecture, role: ModelSettings) -> float:
    """Returns the share of the layers that full recompute runs again."""
    layout = role.layout
    if layout.recompute_method != "block":
        return float(bool(layout.recompute_num_layers))
    return min((layout.recompute_num_layers or 0) * layout.sizes["PP"] / model.layers, 1)


def _scoring_passes(spec: RunSpec) -> int:
    """The reference's, and with several updates the old policy's. A teacher's size is unknown."""
    scores_old = spec.policy.batch.updates_per_step > 1 or spec.ppo.kl_coef > 0
    return (spec.reference is not None) + scores_old


def _micro_batches(spec: RunSpec, tokens: float, samples: float) -> float:
    packing = trainer_packing(spec.policy)
    if packing.max_samples:
        return max(samples / packing.max_samples, 1)
    # On a CPU the default is smaller, which would only shorten the wait.
    limit = packing.token_limit(torch.device("cuda"), int(tokens), 1)
    return max(min(tokens / limit, samples), 1)


def _moved_bytes(models: Models, spec: RunSpec, ranks: int) -> float:
    """An offloaded optimizer takes fp32 gradients, which are a quarter of what it keeps."""
    moved = state.offloaded_bytes(models, spec, ranks, 0) / 4 * spec.policy.batch.updates_per_step
    if spec.placement.rl_offload_optimizer_during_inference:
        moved += 2 * state.trainer_state(models, spec, ranks, 0).get(Part.OPTIMIZER, 0)
    if spec.offloads_frozen_models:
        moved += sum(state.frozen_models(models, spec, 0).values())
    if spec.ppo.offload_critic:  # There and back, for each update.
        own, gradients = state.critic_state(models, spec, ranks, 0)
        moved += 2 * (sum(own.values()) - gradients) * spec.policy.batch.updates_per_step
    return moved
