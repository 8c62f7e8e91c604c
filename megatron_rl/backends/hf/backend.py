"""Builds a transformers model that both trains and generates."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.backends.hf.decoder import HFDecoder
from megatron_rl.backends.hf.model import load_model
from megatron_rl.backends.hf.stored_form import StoredForm
from megatron_rl.backends.hf.trainer import HFTrainer
from megatron_rl.backends.hf.weights import CopiedWeights, HFWeightSync
from megatron_rl.backends.protocols import Backend
from megatron_rl.config import Config, ModelSettings
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks


def build_backend(
    config: Config, codec: Codec, steps: int, job: Job, weights: Path | None = None
) -> Backend:
    """`weights` is a checkpoint to start from, in place of the model's safetensors."""
    torch.manual_seed(config.model.seed % 2**32)
    settings, source, replicas = config.trained_model, codec.source, Ranks(dist.group.WORLD)
    model, trainer = _load(settings, source, weights), None
    form = StoredForm()
    if not config.replay.debug_rollout_only:
        reference = _load(settings, source, weights) if config.loss.grpo_kl_beta else None
        form = StoredForm.of(model, source, weights) if replicas.rank == 0 else form
        trainer = HFTrainer(model, reference, form, replicas, config.optimizer, config.batch, steps)
    if not config.needs_generator:
        return Backend(model=model, trainer=trainer, notes=form.untrained.notes())
    decoder = HFDecoder(codec, job.role, config.sampling.inference_dynamic_batching_max_requests)
    copy = deepcopy(model) if config.placement.is_off_policy else None
    return Backend(
        model=model,
        trainer=trainer,
        notes=form.untrained.notes(),
        generator=decoder,
        generator_weights=None if copy is None else CopiedWeights(decoder, copy),
        weight_sync=HFWeightSync(decoder, copy),
    )


def read_hf_tensors(
    checkpoint: Path, settings: ModelSettings, source: ModelSource
) -> Iterator[tuple[str, torch.Tensor]]:
    model = _load(settings, source, checkpoint)
    return StoredForm.of(model, source, checkpoint).tensors(model)


def _load(settings: ModelSettings, source: ModelSource, weights: Path | None) -> torch.nn.Module:
    return load_model(source, torch.bfloat16 if settings.model.bf16 else torch.float32, weights)
