"""A backend on the present rank, for tests that look inside a step."""

import os
from contextlib import contextmanager
from datetime import timedelta

import torch

from megatron_rl.config.flags import parse_flags
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import StoredLayout
from megatron_rl.planning.images import with_image_settings
from megatron_rl.runtime.device import claim_device
from megatron_rl.runtime.job import joined
from tests.support.steps import token_batch
from tests.support.tiny import FROZEN_TENSORS

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CP, EP = "--context-parallel-size", "--expert-model-parallel-size"
LAYOUTS = {
    "one": (1, []),
    "dp2": (2, []),
    "tp2": (2, [TP, 2]),
    "pp2": (2, [PP, 2]),
    "tp2_pp2": (4, [TP, 2, PP, 2]),
    "tp2_dp2": (4, [TP, 2]),
    "pp2_dp2": (4, [PP, 2]),
}
LAYOUTS |= {  # For models with experts.
    "ep2": (2, [EP, 2]),
    "tp2_ep2": (2, [TP, 2, EP, 2]),
    "pp2_ep2": (4, [PP, 2, EP, 2]),
    "tp2_dp2_ep2": (4, [TP, 2, EP, 2]),
}


@contextmanager
def open_backend(folder, *flags, steps=3):
    """Both TP ranks hold real vocabulary rows, unless the flags ask for more padding."""
    from megatron_rl.models.adapters.resolve import resolve_adapter
    from megatron_rl.planning.critic import plan_critic
    from megatron_rl.planning.frozen_models import plan_frozen_models
    from megatron_rl.run.assembly import backend_module

    impl = f"--transformer-impl={os.environ['TEST_TRANSFORMER_IMPL']}"
    config = parse_flags(["--make-vocab-size-divisible-by=20", impl, *map(str, flags)])
    with joined(
        claim_device(), timedelta(minutes=2), config.placement.rollout_num_gpus or 0
    ) as job:
        codec, adapter = Codec(with_image_settings(ModelSource(folder), config)), None
        if config.adapter.is_on:
            adapter = resolve_adapter(
                config.adapter,
                codec.source.on_backend(config.model.train_backend),
                config.model.seed,
                print,
            )
        frozen = plan_frozen_models(config.spec, config.loss, codec, job.everyone)
        others = {column: plan.origin for column, plan in frozen.items()}
        critic = plan_critic(config, codec, adapter, job.everyone)
        given = config.spec, codec, steps, job, None, adapter, others, critic and critic.origin
        actor = backend_module(config.model.train_backend).build_actor(*given)
        actor.job = job
        yield actor, config


@contextmanager
def open_engine(generator, sampling, blocks):
    with generator.generating(sampling):
        generator.engine.allocate_cache(blocks)
        yield generator.engine


def as_stored(plain, architecture):
    """Gives plain tensors the names and shapes that transformers saves by default."""
    from megatron_rl.backends.megatron.parameters import plain_shapes

    return StoredForm(architecture, plain_shapes(architecture), StoredLayout()).pack(plain)


def gradients(backend, trainer=None):
    from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors

    def gradient(tensor):  # A frozen one has none.
        return getattr(tensor, "main_grad", torch.zeros_like(tensor))

    trainer = trainer or backend.trainer
    found = gather_hf_tensors(trainer.model, trainer.architecture, gradient)
    found = as_stored(found, trainer.architecture)
    return {name: tensor for name, tensor in found if not name.endswith(FROZEN_TENSORS)}


@torch.no_grad()
def logits(backend, tokens):
    """Of the trainer's model, over the whole vocabulary, on every rank."""
    from megatron_rl import Sample
    from megatron_rl.backends.megatron.generate.pipeline import PipelineRunner
    from megatron_rl.batch.packing import Packing, pack

    topology = backend.trainer.topology
    if backend.trainer.architecture.experts:  # The generator is never sequence-parallel.
        model, runner = backend.generator.model, backend.generator.runner
    else:
        model, runner = backend.model, PipelineRunner(backend.model, topology)
    sample = Sample(prompt_tokens=tokens[:1], response_tokens=(*tokens[1:], 0))
    (plan,) = pack(token_batch([sample]), Packing(), topology.device)
    hidden = runner._run_eagerly(plan.build())
    for transfer in runner._hand_on(hidden):
        transfer.wait()
    shards = []
    if topology.is_last_stage:
        shards = [model.logits(hidden)[:, : model.output_layer.shard.size].cpu()]
    return torch.cat(topology.replica.concatenate(shards), dim=1)


GTP, GPP = (f"--rl-inference-{flag[2:]}" for flag in (TP, PP))
