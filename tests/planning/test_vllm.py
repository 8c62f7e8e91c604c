"""The estimate of a run whose generator is vLLM. Planning needs no vLLM."""

import pytest

VLLM = "--rollout-backend=vllm"
WEIGHTS = 15.26  # Qwen3-8B's, in GB of bf16.
BACKENDS = pytest.mark.parametrize("backend", ["--train-backend=megatron", "--train-backend=hf"])


def about(size):
    return pytest.approx(size, abs=0.02)


@BACKENDS
def test_beside_a_trainer_it_has_a_copy_that_waits_on_the_host(backend, qwen):
    found = qwen(VLLM, backend, "--rl-inference-tensor-model-parallel-size=2")
    trainer, generator = found["roles"]["trainer"], found["roles"]["generator"]
    assert generator["memory_gb"]["generator_copy"] == about(WEIGHTS / 2)
    assert generator["memory_gb"]["kv_cache"] == found["device_memory_gb"] / 4
    assert trainer["host_memory_gb"]["generator_copy"] == about(WEIGHTS / 2)
    assert "generator_copy" not in trainer["memory_gb"] and not trainer["memory_gb"]["kv_cache"]


@BACKENDS
def test_on_gpus_of_its_own_it_takes_most_and_under_lag_the_hosts_keep_a_copy(backend, qwen):
    found = qwen(VLLM, backend, "--rollout-num-gpus=4", "--rl-generation-lag=1")
    generator = found["roles"]["generator"]
    held = generator["memory_gb"]
    assert held["weights"] == about(WEIGHTS) and not held["optimizer"]
    assert held["weights"] + held["kv_cache"] == about(0.85 * found["device_memory_gb"])
    assert generator["host_memory_gb"]["generator_copy"] == about(WEIGHTS / 4)
    assert "generator_copy" not in found["roles"]["trainer"]["host_memory_gb"]


def test_without_ep_its_tp_splits_the_experts(plan, published):
    model = ["--hf-checkpoint", published("Qwen/Qwen3.5-35B-A3B"), "--world-size=8", VLLM]
    model += ["--rollout-num-gpus=4", "--rl-inference-tensor-model-parallel-size=4"]
    for ep in (1, 4):
        found = plan(*model, f"--rl-inference-expert-model-parallel-size={ep}")
        weights = found["roles"]["generator"]["memory_gb"]["weights"]
        assert weights == pytest.approx(34.66e9 * 2 / 2**30 / 4, rel=0.01)  # Its text model's.
