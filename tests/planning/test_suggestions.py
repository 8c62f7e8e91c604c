"""Where a run does not fit, `plan` suggests flags with which it does."""

import pytest

from tests.support.backend import EP, TP
from tests.support.marks import slow

BUFFER = "--inference-dynamic-batching-buffer-size-gb"
LONG = "--rollout-max-response-len=8192"
SHARDED = [TP, 2, "--use-distributed-optimizer", "--sequence-parallel"]


def test_the_least_intrusive_setting_comes_first(qwen):
    assert qwen(TP, 2)["suggestions"][0]["flags"] == ["--use-distributed-optimizer"]
    first, second, *_ = qwen(*SHARDED, "--max-tokens-per-gpu=32768")["suggestions"]
    assert first["flags"] == ["--max-tokens-per-gpu", "8192"]
    assert second["flags"][:2] == ["--recompute-granularity", "full"]


@pytest.mark.parametrize(
    ("model", "ranks", "given", "wanted"),
    [
        ("Qwen/Qwen3-32B", 2, ["--gpu-memory-gb=40"], "--optimizer-cpu-offload"),
        slow("Qwen/Qwen3-8B", 8, [*SHARDED, BUFFER, 0.01], BUFFER),
        ("Qwen/Qwen3-8B", 8, [*SHARDED, "--micro-batch-size=32"], "--micro-batch-size"),
        ("Qwen/Qwen3-32B", 8, [TP, 2, "--rollout-num-gpus-per-engine=2", LONG], TP),
        slow("Qwen/Qwen3-8B", 8, [*SHARDED, BUFFER, 70, "--tools=t.py:f"], BUFFER),
        slow("Qwen/Qwen3-8B", 8, [*SHARDED, "--tools=t.py:f"], "--rollout-max-context-len"),
        slow("Qwen/Qwen3-32B", 4, ["--rollout-num-gpus=2"], "--rollout-num-gpus"),
        slow("zai-org/GLM-4.5-Air", 8, [], EP),
        slow("deepseek-ai/DeepSeek-V3", 8, [], EP),
    ],
)
def test_every_suggestion_fits_when_it_is_followed(plan, published, model, ranks, given, wanted):
    flags = ["--hf-checkpoint", published(model), *given]
    found = plan(*flags, "--world-size", ranks)
    assert not found["fits"] and any(wanted in one["flags"] for one in found["suggestions"])
    for one in found["suggestions"]:
        followed = plan(*flags, *one["flags"], "--world-size", one["world_size"])
        assert followed["fits"] and followed["peak_gb"] == pytest.approx(one["peak_gb"])


def test_it_says_so_where_nothing_helps(qwen):
    found = qwen("--train-backend=hf")
    assert not found["fits"] and not found["suggestions"]
    assert "--lora-rank" in found["notes"][-1]


def test_the_search_passes_over_pipelines_with_more_stages_than_layers(plan, tiny):
    flags = ["--hf-checkpoint", tiny("qwen3_moe"), "--rollout-max-response-len=16"]
    found = plan(*flags, "--world-size=4", "--gpu-memory-gb=4.02")
    assert not found["fits"] and found["suggestions"]
