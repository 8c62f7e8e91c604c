"""The gradient of one update, in any layout."""

from dataclasses import replace
from functools import partial

from megatron_rl.algorithms.columns import OLD
from megatron_rl.config import LossConfig
from tests.support import batches
from tests.support.backend import gradients, open_backend
from tests.support.steps import train_step

FROZEN = ["--lr", 0, "--clip-grad", 0]
FULL_RECOMPUTE = ["--recompute-granularity=full", "--recompute-method=uniform"]


def one_gradient(folder, flags, count=None):
    with open_backend(folder, *FROZEN, *flags) as (backend, config):
        metrics = train_step(backend.trainer, batches.experiences()[:count], config)
        return metrics, gradients(backend)


DISTRIBUTED = ["--use-distributed-optimizer"]
OVERLAPPED = [
    *DISTRIBUTED,
    "--overlap-grad-reduce",
    "--overlap-param-gather",
    "--ddp-bucket-size=3000",
]


MODES = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
LOSSES = [("ppo", None), ("ppo", 1.5), ("gspo", None), ("cispo", None)]


def gradients_off_policy(folder, old_folder, flags):
    """The old policy is another model, so that ratios fall on every side of every clip."""
    found, flags = {}, ["--lr=0", "--clip-grad=0", "--rollout-max-response-len=13", *flags]
    with open_backend(folder, "--grpo-iterations=2", *flags) as (backend, base):
        from megatron_rl.backends.frozen import FrozenModel
        from megatron_rl.backends.megatron.backend import load_model
        from megatron_rl.models.source import ModelSource

        trainer, source = backend.trainer, ModelSource(old_folder)
        older = load_model(base.spec.policy, source, trainer.topology, None, frozen=True)
        trainer.scorers[OLD], packing = partial(trainer._score, FrozenModel(older)), trainer.packing
        limits = [{"max_samples": 1}, {"max_samples": 3}, {"max_samples": 4}, {"max_tokens": 30}]
        for turn, (policy, dual) in enumerate(LOSSES):
            for place, mode in enumerate(MODES):
                loss = LossConfig(policy_loss=policy, eps_clip_c=dual, loss_aggregation=mode)
                limit = limits[(turn + place) % 4]
                trainer.packing = replace(packing, **limit)
                metrics = train_step(trainer, batches.experiences(), replace(base, loss=loss))
                found[policy, dual, mode] = (metrics, gradients(backend))
    return found
