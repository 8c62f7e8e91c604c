"""Runs with vLLM, and their twins on our own engine."""

from functools import cache

import numpy as np
import torch

from megatron_rl.backends.vllm import requirements
from megatron_rl.record import KEPT_FLOOR, KEPT_LOG_MASS, TOP_LOG_PROBS, TOP_TOKENS
from megatron_rl.replay.recording import read_part
from megatron_rl.runtime.ranks import Ranks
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
    return try_train(*VLLM, *flags, preload=preload, **options)


def with_vllm(folder, *flags, preload=FAST, **options):
    return train(
        *flags, *VLLM, *into(folder), "--save-hf", folder / "hf", preload=preload, **options
    )


def allow_ep():
    """On CPUs, vLLM lacks two collectives, and its kernel ignores which experts a rank has.

    All else of its EP is real.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def to_own_experts(self, *, topk_ids, topk_weights, expert_map, **others):
        own = expert_map[topk_ids]
        ids, weights = own.clamp(min=0).to(topk_ids.dtype), topk_weights * (own >= 0)
        apply(self, topk_ids=ids, topk_weights=weights, expert_map=None, **others)

    def gather(self, tensors, dim, sizes):
        return list(map(torch.cat, zip(*Ranks(self.cpu_group).gather(tensors), strict=True)))

    def reduce_scatter(self, tensor, dim, sizes):
        return sum(Ranks(self.cpu_group).gather(tensor)).split(sizes)[self.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather, reduce_scatter
    CPUUnquantizedExperts.apply = to_own_experts
    requirements.problems_on_cpus = lambda config: ()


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
    for step in range(steps):
        assert_same_lists(*(read_part(run / f"{step}.pt")[0].values() for run in (ours, theirs)))


def assert_same_lists(ours, theirs):
    """Those that sampling replay and score centering read. Near ties may come in either order."""
    segments = ([one for record in run for one in record.segments()] for run in (ours, theirs))
    for a, b in zip(*segments, strict=True):
        assert a.columns.keys() == b.columns.keys()
        for name in a.columns.keys() & {TOP_TOKENS, TOP_LOG_PROBS, KEPT_LOG_MASS, KEPT_FLOOR}:
            arrange = np.sort if name == TOP_TOKENS else np.asarray
            np.testing.assert_allclose(
                arrange(b.columns[name]), arrange(a.columns[name]), atol=1e-4
            )


def has_trained(folder, model):
    return reference.largest_difference(read_weights(folder / "hf"), read_weights(model)) > 1e-3
