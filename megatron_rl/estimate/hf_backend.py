"""A rough estimate for what transformers runs: `--train-backend hf`, and a reward model."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import transformers

from megatron_rl.batch.packing import Packing
from megatron_rl.config import Reference, RunSpec
from megatron_rl.engine.capacity import PREFILL_TOKENS
from megatron_rl.errors import InputError
from megatron_rl.estimate.parts import (
    Decoding,
    Estimate,
    Hardware,
    Part,
    PartSizes,
    RoleMemory,
    added,
)
from megatron_rl.estimate.state import number_bytes, optimizer_bytes
from megatron_rl.estimate.vision import TowerMemory
from megatron_rl.estimate.vllm import VllmMemory
from megatron_rl.estimate.workload import MicroBatches, Sequences, Workload, waiting_bytes
from megatron_rl.models.causal_lm import auto_class, with_trained_parts
from megatron_rl.models.hub import cached_folder
from megatron_rl.models.source import ModelSource
from megatron_rl.util.text import excerpt

_SOFTMAX_COPIES = 6  # The fp32 rows of a trained token: three for entropy, and their gradients.
_PEAK = attrgetter("peak")


@dataclass(frozen=True)
class PlainModel:
    """Every layer is taken to be attention and a gated MLP. Sizes are counts of numbers."""

    parameters: int
    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int  # The width of the MLP, or of all the experts that a token goes through.
    vocabulary: int

    @classmethod
    def of(cls, source: ModelSource, kind: str | None = None) -> "PlainModel":
        try:
            with torch.device("meta"):
                auto = getattr(transformers, kind) if kind else auto_class(source)
                empty = auto.from_config(deepcopy(source.config), trust_remote_code=False)
                empty = with_trained_parts(empty, source.with_frozen_tower if kind else source)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"cannot load {source.name}: {excerpt(error, 300)}") from None
        config = source.config.get_text_config()
        hidden = _size(config, "hidden_size") or empty.get_input_embeddings().weight.shape[1]
        heads = _size(config, "num_attention_heads") or 1
        head_dim = _size(config, "head_dim") or hidden // heads
        inner = _size(config, "moe_intermediate_size") or _size(config, "intermediate_size")
        chosen = _size(config, "num_experts_per_tok") or _size(config, "top_k_experts")
        return cls(
            parameters=sum(parameter.numel() for parameter in empty.parameters()),
            layers=_size(config, "num_hidden_layers") or 1,
            hidden=hidden,
            queries=heads * head_dim,
            keys=(_size(config, "num_key_value_heads") or heads) * head_dim,
            inner=(inner or 4 * hidden) * (chosen or 1),
            vocabulary=_size(config, "vocab_size"),
        )

    def inference_bytes(self, width: int) -> int:
        """Returns what a token takes in the MLP, which is the widest part of a layer."""
        return (3 * self.hidden + 3 * self.inner) * width

    def training_bytes(self, width: int) -> int:
        """Returns what a token leaves in all layers. A norm keeps its input in fp32."""
        norms = 2 * self.hidden * (4 + 2 * width)
        # With a padding mask, transformers repeats the keys and values for every head.
        return self.layers * (norms + (5 * self.queries + 4 * self.inner) * width)


def reward_model_parts(name: str, width: int) -> PartSizes:
    """Returns its weights, which each generating rank holds whole, and one batch's activations."""
    from megatron_rl.rewards.classifier import BATCH_TOKENS  # It takes seconds to import.

    # A run has fetched the config already, and its ranks must not all ask the hub again.
    try:
        model = PlainModel.of(
            ModelSource(name, cached_folder(name)), "AutoModelForSequenceClassification"
        )
    except InputError as error:
        raise InputError(f"--reward-model: {str(error).removeprefix('--hf-checkpoint ')}") from None
    return {
        Part.REWARD_MODEL: model.parameters * width,
        Part.ACTIVATIONS: BATCH_TOKENS * model.inference_bytes(width),
    }


def _size(config: Any, name: str) -> int:
    """Returns 0 for a size that the config lacks, and the largest where layers differ."""
    if name in (config.per_layer_attributes or ()):
        return max(_size(layer, name) for layer in config.per_layer_config)
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class PlainModels:
    trained: PlainModel
    adapter_parameters: int
    others: Mapping[Part, PlainModel]
    critic: "PlainModels | None" = None


@dataclass(frozen=True)
class HFRunMemory:
    """Every rank that trains is a whole replica, so all hold the same."""

    models: PlainModels
    spec: RunSpec
    world_size: int
    hardware: Hardware
    work: Workload
    reward_model: PartSizes
    tower: TowerMemory

    def estimate(self) -> Estimate:
        trainer = generator = tokens = decoding = None
        if self.work.updates:
            batch = self.spec.policy.batch
            packing = Packing(
                batch.micro_batch_size, batch.max_tokens_per_gpu, shares_prompts=False
            )
            trainers = self.spec.training_ranks(self.world_size)
            batches = MicroBatches.of(self.work.updates, packing, trainers, self.hardware.device)
            trainer, tokens = max(self._while_training(batches), key=_PEAK), batches.tokens
        if rollouts := self.work.rollouts:
            generator = max(self._while_generating(), key=_PEAK)
            decoding = Decoding(self._rows(rollouts[0]), rollouts[0].share_of(self._replicas))
        return Estimate(self.hardware, trainer, generator, tokens, decoding)

    def _while_training(self, batches: MicroBatches) -> Iterator[RoleMemory]:
        model, width = self.models.trained, number_bytes(self.spec.policy)
        logits = batches.tokens * model.vocabulary * width
        softmax = batches.trained * model.vocabulary * 4
        yield self._moment(
            {
                # Autograd makes each parameter's gradient before it is added to the buffer.
                Part.GRADIENTS: self._trained * width,
                Part.ACTIVATIONS: batches.tokens * model.training_bytes(width),
                Part.LOGITS: max(_SOFTMAX_COPIES * softmax, logits + softmax),
            }
        )
        for part, size in self._frozen.items() if self.spec.offloads_frozen_models else ():
            yield self._moment({part: size, Part.LOGITS: logits + 4 * softmax})
        if critic := self.models.critic:
            passes = {Part.ACTIVATIONS: batches.tokens * critic.trained.training_bytes(width)}
            yield self._moment(added(passes, self._critic if self.spec.ppo.offload_critic else {}))

    def _while_generating(self) -> Iterator[RoleMemory]:
        model, width = self.models.trained, number_bytes(self.spec.policy)
        for rollout in self.work.rollouts:
            rows = self._rows(rollout)
            tokens = min(rows * rollout.prompt, PREFILL_TOKENS if self._vllm else math.inf)
            passes = {
                Part.ACTIVATIONS: tokens * model.inference_bytes(width),
                Part.LOGITS: rows * model.vocabulary * (width + 8),
                Part.KV_CACHE: 0 if self._vllm else rows * self._cached(rollout),
            }
            yield self._moment(passes, generates=True)
        scoring = {Part.ACTIVATIONS: self.reward_model.get(Part.ACTIVATIONS, 0)}
        yield self._moment(scoring, generates=not self.spec.is_colocated)

    def _moment(self, working: PartSizes, *, generates: bool = False) -> RoleMemory:
        held, is_split = [working], bool(self.spec.placement.rollout_num_gpus)
        host: list[PartSizes] = [{Part.WAITING_SAMPLES: waiting_bytes(self.work, self._replicas)}]
        held.append({Part.VISION_TOWER: self.tower.device})
        host.append({Part.IMAGE_FEATURES: self.tower.host})
        if not (is_split and generates):
            held.append(self._held)
            (host if self.spec.offloads_frozen_models else held).append(self._frozen)
            (host if self.spec.ppo.offload_critic else held).append(self._critic)
        if generates or not is_split:
            held.append({Part.REWARD_MODEL: self.reward_model.get(Part.REWARD_MODEL, 0)})
            if vllm := self._vllm:
                held.append(vllm.awake if generates else {})
                host += [vllm.kept, {} if generates else vllm.asleep]
        if self.hardware.is_cpu:
            return RoleMemory(added(*held, *host))
        return RoleMemory(added(*held), added(*host))

    @property
    def _held(self) -> PartSizes:
        spec, width = self.spec, number_bytes(self.spec.policy)
        weights = self.models.trained.parameters * width
        trained = self._trained if self.work.updates else 0
        is_copied = spec.placement.is_off_policy and bool(self.work.rollouts) and not self._vllm
        return {
            Part.WEIGHTS: weights,
            Part.ADAPTER: self.models.adapter_parameters * width,
            Part.REFERENCE: trained * width * (spec.reference is Reference.STARTING_ADAPTER),
            Part.GRADIENTS: 4 * trained,
            Part.OPTIMIZER: trained * optimizer_bytes(spec.policy),
            Part.GENERATOR_COPY: weights * is_copied,
        }

    @property
    def _critic(self) -> PartSizes:
        if (critic := self.models.critic) is None:
            return {}
        pairs, role = critic.adapter_parameters, self.spec.policy
        base = 0 if pairs and not self.spec.ppo.critic_load else critic.trained.parameters
        return {
            Part.CRITIC: (base + pairs) * number_bytes(role),
            Part.CRITIC_OPTIMIZER: (pairs or base) * (4 + optimizer_bytes(role)),
        }

    @property
    def _frozen(self) -> PartSizes:
        frozen = dict(self.models.others) if self.work.updates else {}
        if self.work.updates and self.spec.reference is Reference.COPY:
            frozen[Part.REFERENCE] = self.models.trained
        return {
            part: own.parameters * number_bytes(self.spec.policy) for part, own in frozen.items()
        }

    @property
    def _trained(self) -> int:
        return self.models.adapter_parameters or self.models.trained.parameters

    def _rows(self, rollout: Sequences) -> int:
        most = self.spec.generator.sampling.inference_dynamic_batching_max_requests
        if self._vllm:
            most = min(most, int(self._vllm.cache / self._cached(rollout)))
        return min(rollout.share_of(self._replicas), most)

    def _cached(self, rollout: Sequences) -> float:
        """Returns the bytes of one sequence's keys and values on a rank."""
        model, tp = self.models.trained, self.spec.generator.layout.tensor_model_parallel_size
        return rollout.length * model.layers * 2 * model.keys * number_bytes(self.spec.policy) / tp

    @property
    def _replicas(self) -> int:
        return self.spec.generator.layout.replicas(self.spec.generating_ranks(self.world_size))

    @property
    def _vllm(self) -> VllmMemory | None:
        if not self.spec.runs_vllm:
            return None
        whole = self.models.trained.parameters * number_bytes(self.spec.policy)
        tp = self.spec.generator.layout.tensor_model_parallel_size
        return VllmMemory(self.spec, self.world_size, self.hardware, whole / tp, whole)
