"""Runs with vLLM, and their twins on our own engine."""

from functools import cache

import numpy as np

from tests.support import pools, reference
from tests.support.checkpoints import into
from tests.support.runs import read_weights, train, try_train

VLLM = ["--rollout-backend=vllm", "--inference-dynamic-batching-buffer-size-gb=0.01"]
FAST, OF_GPUS = "tests.vllm.preload", "tests.vllm.preload_gpu_runner"
STEPS = 4  # The last samples from the third update's weights.
RUN = [
    *("--train-iters", STEPS, "--grpo-prompts-per-step=2", "--grpo-group-size=4", "--fp32"),
    *("--rm-type=exact", "--rollout-max-response-len=12", "--lr=1e-3", "--adam-eps=1e-4"),
    *("--rl-default-temperature=0.8", "--rl-default-top-p=0.9", "--rl-default-top-k=20"),
]
WIDE_EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 64}  # As vLLM's CPU kernels need.


def try_with_vllm(*flags, preload=FAST, **options):
    return try_train(*flags, *VLLM, preload=preload, **options)


def with_vllm(folder, *flags, preload=FAST, **options):
    return train(
        *flags, *VLLM, *into(folder), "--save-hf", folder / "hf", preload=preload, **options
    )


def native_runs(tmp_path_factory):
    @cache
    def run(*flags, ranks=1):
        train(*flags, *into(folder := tmp_path_factory.mktemp("native")), ranks=ranks)
        return folder

    return run


def assert_same_samples(ours, theirs, steps=STEPS):
    expected, found = pools.trained(ours, steps), pools.trained(theirs, steps)
    assert pools.tokens_and_versions(found) == pools.tokens_and_versions(expected)
    for a, b in zip(*([s for step in run for s in step] for run in (expected, found)), strict=True):
        np.testing.assert_allclose(b.rollout_log_probs, a.rollout_log_probs, rtol=0, atol=1e-4)
        assert (a.finish_reason, a.loss_mask, a.routes) == (b.finish_reason, b.loss_mask, b.routes)


def has_trained(folder, model):
    return reference.largest_difference(read_weights(folder / "hf"), read_weights(model)) > 1e-3
