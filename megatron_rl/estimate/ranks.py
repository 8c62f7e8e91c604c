"""Adds up each rank's parts at each moment of a step, and finds the fullest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

from megatron_rl.config import RunSpec
from megatron_rl.estimate import state
from megatron_rl.estimate.generation import CachePlan, GenerationPasses
from megatron_rl.estimate.parts import (
    Decoding,
    Estimate,
    Hardware,
    Part,
    PartSizes,
    RoleMemory,
    added,
    total,
)
from megatron_rl.estimate.state import Models
from megatron_rl.estimate.training import TrainingPasses, trainer_packing
from megatron_rl.estimate.vision import TowerMemory
from megatron_rl.estimate.vllm import VllmMemory
from megatron_rl.estimate.workload import MicroBatches, Workload, waiting_bytes

_PEAK = attrgetter("peak")


@dataclass(frozen=True)
class Rank:
    """A kind of rank: its stage in each role that it has, and what it holds between their work."""

    trainer_stage: int | None
    generator_stage: int | None
    held: PartSizes
    host: PartSizes


@dataclass(frozen=True)
class RunMemory:
    """`reward_model` has that model's weights, and the activations of one of its batches."""

    models: Models
    spec: RunSpec
    world_size: int
    hardware: Hardware
    work: Workload
    reward_model: PartSizes
    tower: TowerMemory

    def estimate(self) -> Estimate:
        trainer = generator = tokens = decoding = None
        if self.work.updates:
            trainer, tokens = max(self._while_training(), key=_PEAK), self._training.batches.tokens
        if self.work.rollouts:
            generator, decoding = max(self._while_generating(), key=_PEAK), self._decoding()
        return Estimate(self.hardware, trainer, generator, tokens, decoding)

    def _while_training(self) -> Iterator[RoleMemory]:
        for rank in self._ranks:
            if (stage := rank.trainer_stage) is None:
                continue
            if self._vllm and rank.generator_stage is not None:
                rank = replace(rank, host=added(rank.host, self._vllm.asleep))
            yield self._moment(rank, stage, self._training.of_update(stage))
            for part, size in state.frozen_models(self.models, self.spec, stage).items():
                model = self.models.others.get(part, self.models.trained)
                loaded = {part: size} if self.spec.offloads_frozen_models else {}
                yield self._moment(rank, stage, loaded, self._training.of_scoring(model, stage))
            if critic := self.models.critic:
                passes = replace(self._training, models=critic, role=self.spec.of_critic.policy)
                own, _ = state.critic_state(self.models, self.spec, self.world_size, stage)
                loaded = dict(own) if self.spec.ppo.offload_critic else {}
                yield self._moment(rank, stage, loaded, passes.of_update(stage))

    def _while_generating(self) -> Iterator[RoleMemory]:
        generating = [(r, r.generator_stage) for r in self._ranks if r.generator_stage is not None]
        budget = self._cache.budget(self._held_by_stage(makes_room=True))
        for rollout in self.work.rollouts:
            cache, samples = self._cache.allocated(rollout, budget), self._cache.share_of(rollout)
            for rank, stage in generating:
                passes = self._generation.of_rollout(rollout, samples, stage)
                awake = self._vllm.awake if self._vllm else {Part.KV_CACHE: cache[stage]}
                yield self._moment(self._with_room_made(rank), stage, passes, awake)
        if scoring := self.reward_model.get(Part.ACTIVATIONS):  # By then the cache is freed.
            stays = self._vllm.awake if self._vllm and not self.spec.is_colocated else {}
            for rank, stage in generating:
                yield self._moment(rank, stage, {Part.ACTIVATIONS: scoring}, stays)

    def _decoding(self) -> Decoding:
        budget = self._cache.budget(self._held_by_stage(makes_room=True))
        # A run checks its longest request at the start, with the optimizer still on the device.
        problem = self._cache.problem(self._cache.budget(self._held_by_stage(makes_room=False)))
        return replace(self._cache.decoding(self.work.rollouts[0], budget), problem=problem)

    def _moment(self, rank: Rank, stage: int, *working: PartSizes) -> RoleMemory:
        if self.hardware.is_cpu:  # It has only one memory, so an offload frees nothing.
            return RoleMemory(added(rank.held, rank.host, *working), {}, stage)
        return RoleMemory(added(rank.held, *working), rank.host, stage)

    def _with_room_made(self, rank: Rank) -> Rank:
        """The gradients are dropped, and the optimizer's state moves to the host."""
        if self.hardware.is_cpu or not self.spec.placement.rl_offload_optimizer_during_inference:
            return rank
        held = {**rank.held, Part.GRADIENTS: 0, Part.OPTIMIZER: 0, Part.CRITIC_OPTIMIZER: 0}
        moved = {part: rank.held.get(part, 0) for part in (Part.OPTIMIZER, Part.CRITIC_OPTIMIZER)}
        return replace(rank, held=held, host=added(rank.host, moved))

    def _held_by_stage(self, *, makes_room: bool) -> list[float]:
        ranks = [self._with_room_made(rank) if makes_room else rank for rank in self._ranks]
        return [
            max(total(rank.held) for rank in ranks if rank.generator_stage == stage)
            for stage in range(self.spec.generator.layout.pipeline_model_parallel_size)
        ]

    @cached_property
    def _ranks(self) -> list[Rank]:
        return [self._rank(*stages) for stages in self._stages()]

    def _stages(self) -> list[tuple[int | None, int | None]]:
        """Each stage of a pipeline is a run of consecutive ranks."""
        spec, size = self.spec, self.world_size
        ours, theirs = (own.sizes["PP"] for own in (spec.policy.layout, spec.generator.layout))
        if not self.work.rollouts:
            return [(stage, None) for stage in range(ours)]
        if spec.placement.rollout_num_gpus:
            return [*((n, None) for n in range(ours)), *((None, n) for n in range(theirs))]
        return list(dict.fromkeys((n * ours // size, n * theirs // size) for n in range(size)))

    def _rank(self, trainer_stage: int | None, generator_stage: int | None) -> Rank:
        models, spec = self.models, self.spec
        held: list[PartSizes] = []
        host: list[PartSizes] = []
        if trainer_stage is not None:
            where = models, spec, self.world_size, trainer_stage
            held.append(state.trainer_state(*where))
            host.append({Part.OPTIMIZER: state.offloaded_bytes(*where)})
            host.append({Part.CHECKPOINT_COPY: state.checkpoint_copy_bytes(*where)})
            frozen = state.frozen_models(models, spec, trainer_stage)
            (host if spec.offloads_frozen_models else held).append(frozen)
            if models.critic:
                own, gradients = state.critic_state(*where)
                (host if spec.ppo.offload_critic else held).append(own)
                where = models.critic, spec.of_critic, self.world_size, trainer_stage
                # Gradients are not kept from one update to the next.
                more = state.offloaded_bytes(*where) - gradients * spec.ppo.offload_critic
                host.append({Part.CRITIC_OPTIMIZER: more})
                host.append({Part.CHECKPOINT_COPY: state.checkpoint_copy_bytes(*where)})
        if generator_stage is not None:
            if self._vllm:
                host.append(self._vllm.kept)
            else:
                held.append(state.generator_state(models, spec, generator_stage))
            held.append({Part.GRAPHS: self._graphs(generator_stage)})
            held.append({Part.REWARD_MODEL: self.reward_model.get(Part.REWARD_MODEL, 0)})
            host.append({Part.WAITING_SAMPLES: self._waiting_bytes})
        if 0 in (trainer_stage, generator_stage):
            held.append({Part.VISION_TOWER: self.tower.device})
            host.append({Part.IMAGE_FEATURES: self.tower.host})
        return Rank(trainer_stage, generator_stage, added(*held), added(*host))

    def _graphs(self, stage: int) -> float:
        """A tape has its sampling settings built in, so an evaluation with others has its own."""
        sizes = [
            self._generation.graphs(self._cache.share_of(rollout), stage)
            for rollout in self.work.rollouts
        ]
        if self.work.has_one_sampling or not self.hardware.is_cpu:
            return max(sizes)
        return sizes[0] + max(sizes[1:], default=0)

    @cached_property
    def _waiting_bytes(self) -> int:
        layers = self.models.trained.layer_specs if self.spec.replays_routes else ()
        routes = sum(getattr(layer.mlp, "top_k", 0) for layer in layers)
        return waiting_bytes(self.work, self._cache.replicas, routes)

    @cached_property
    def _training(self) -> TrainingPasses:
        policy, device = self.spec.policy, self.hardware.device
        replicas = policy.layout.replicas(self.spec.training_ranks(self.world_size))
        batches = MicroBatches.of(self.work.updates, trainer_packing(policy), replicas, device)
        return TrainingPasses(self.models, policy, self.hardware, batches)

    @cached_property
    def _generation(self) -> GenerationPasses:
        is_plain = self.work.has_one_turn and not self.work.has_pool
        return GenerationPasses(self.models.trained, self.spec.generator, self.hardware, is_plain)

    @cached_property
    def _cache(self) -> CachePlan:
        run = self.spec, self.world_size, self.hardware, self.work
        return CachePlan(self.models.trained, *run, self._vllm.cache if self._vllm else None)

    @cached_property
    def _vllm(self) -> VllmMemory | None:
        if not self.spec.runs_vllm:
            return None
        sizes = state.vllm_weights(self.models.trained, self.spec.generator)
        return VllmMemory(self.spec, self.world_size, self.hardware, *sizes)
