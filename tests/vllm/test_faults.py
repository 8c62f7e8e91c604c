"""Faults that are planted in the real vLLM, and on the way to it, end the run."""

import os
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

from megatron_rl.backends.megatron.train.trainer import MegatronTrainer
from megatron_rl.backends.megatron.weights.stream import MegatronPolicyStream
from megatron_rl.backends.vllm.engine import Engine
from tests.support.marks import slow
from tests.vllm.rig import STOCK_EXPERTS
from tests.vllm.runs import RUN, WIDE_EXPERTS, try_with_vllm, with_vllm

pytestmark = pytest.mark.vllm
SPLIT = ["--rollout-num-gpus=1"]
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture
def flags(tiny, prompt_file):
    moe = tiny("qwen3_moe", **WIDE_EXPERTS)
    return ["--hf-checkpoint", moe, "--prompt-data", prompt_file, *RUN]


def stale_cache():
    """Going to sleep would clear it too."""
    from vllm.v1.core.sched.scheduler import Scheduler

    Scheduler.reset_prefix_cache = lambda *_, **__: True


def _without(tensors, dropped):
    return ((name, tensor) for name, tensor in tensors if name != dropped)


def dropped_by_the_trainer():
    """From the second sync on, where vLLM would keep the expert's older weights."""
    tensors, syncs = MegatronPolicyStream.tensors, iter([None])
    MegatronPolicyStream.tensors = lambda self: _without(tensors(self), next(syncs, EXPERT))


def dropped_by_vllm(name):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM as Model

    load = Model.load_weights
    Model.load_weights = lambda self, tensors: load(self, _without(tensors, name))


def wrong_temperature():
    from megatron_rl.backends.vllm import sampler

    sample = sampler.sample

    def at_1(logits, keys, shard, params, top):
        return sample(logits, keys, shard, replace(params, temperature=1.0), top)

    sampler.sample = at_1


def later_syncs_do_nothing():
    load, syncs = Engine.load, iter([True])

    def load_once(self, tensors):
        load(self, tensors) if next(syncs, False) else (list(tensors), self.clear_cache())

    Engine.load = load_once


def experts_as_in_stock_vllm():
    os.environ.update(STOCK_EXPERTS)


APART = "differ from the trainer's"


@pytest.mark.parametrize(
    ("fault", "own", "message"),
    [
        (stale_cache, [], "still used what it had cached"),
        (dropped_by_the_trainer, [], f"lacks the tensor {EXPERT}"),
        (partial(dropped_by_vllm, "model.norm.weight"), [], "its parameter model.norm.weight"),
        (partial(dropped_by_vllm, EXPERT), [], APART),
        (experts_as_in_stock_vllm, [], APART),
        (wrong_temperature, [], APART),
        (wrong_temperature, SPLIT, "on rank 1 " + APART),
        (later_syncs_do_nothing, ["--check-weight-update-equal"], APART),
        slow(dropped_by_the_trainer, SPLIT, f"lacks the tensor {EXPERT}"),
        slow(wrong_temperature, ["--debug-rollout-only"], APART),
    ],
)
def test_a_fault_is_caught(fault, own, message, flags):
    ranks = 1 + (own == SPLIT)
    outcome = try_with_vllm(*flags, *own, ranks=ranks, prepare=fault)
    assert outcome.statuses == [1] * ranks and message in outcome.output, outcome.output
    assert "step 2/" not in outcome.output


def _watch_the_updates():
    start, update, engines = Engine.__init__, MegatronTrainer.update, []

    def noting(self, spec):
        start(self, spec)
        engines.append(self)

    def checking(self, work):
        from vllm.usage.usage_lib import is_usage_stats_enabled

        asleep = engines[0]._core.model_executor.sleeping_tags
        sockets = psutil.Process().net_connections("inet")
        addresses = {own.ip for one in sockets for own in (one.laddr, one.raddr) if own}
        print("asleep:", {"weights", "kv_cache"} <= asleep, "reports:", is_usage_stats_enabled())
        print("addresses:", *addresses, ".")
        return update(self, work)

    Engine.__init__, MegatronTrainer.update = noting, checking


def test_it_sleeps_through_training_and_keeps_to_itself(flags, prompt_file, tmp_path):
    own = ["--update-weights-interval=2", "--eval-prompt-data", "held", prompt_file]
    said = with_vllm(tmp_path, *flags, *own, "--eval-interval=1", prepare=_watch_the_updates).output
    assert said.count("asleep: True reports: False") == 4, said
    assert said.count("addresses: 127.0.0.1 .") == 4, said


def _refuse_its_claims():
    """The rig's build has no shared memory, which vLLM takes wherever it finds this operator."""
    import vllm._custom_ops  # noqa: F401

    def refuse(*_):
        raise AssertionError("vLLM has claimed what a machine's jobs share")

    torch.ops._C.init_shm_manager = torch.ops._C.init_cpu_memory_env = refuse
    update, set_threads = MegatronTrainer.update, torch.set_num_threads

    def checking(self, work):
        assert torch.set_num_threads is set_threads
        return update(self, work)

    MegatronTrainer.update = checking


def test_it_claims_neither_the_machine_nor_torchs_threads(flags, tmp_path):
    own = ["--train-iters=1", "--tensor-model-parallel-size=2"]
    outcome = with_vllm(tmp_path, *flags, *own, ranks=2, prepare=_refuse_its_claims)
    assert "step 1/1" in outcome.output


def test_a_cache_that_is_too_small_names_our_flag(flags):
    cache = "--inference-dynamic-batching-buffer-size-gb"
    outcome = try_with_vllm(*flags, cache, 0.00001)
    assert outcome.statuses == [2] and f"144 tokens; raise {cache}" in outcome.output


def test_a_model_that_it_cannot_run_is_named_without_a_traceback(flags, tiny):
    outcome = try_with_vllm(*flags, "--hf-checkpoint", tiny("llama", head_dim=8))
    said = outcome.output.partition("error: ")[2]
    assert said.startswith("vLLM fails to run this model") and "Traceback" not in said
