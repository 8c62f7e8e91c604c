"""What each feature adds to a rank's memory, against the published size of Qwen3-8B."""

import json

import pytest
from transformers import AutoConfig

from tests.support.backend import CP, PP, TP
from tests.support.published import CONFIGS, write_with_tokenizer
from tests.support.rows import write_rows

WEIGHTS = 8_190_735_360 * 2 / 2**30  # In bf16.
ROOMY = ["--gpu-memory-gb", 1000]


def near(value):
    return pytest.approx(value, rel=0.005)


@pytest.fixture
def parts(qwen):
    return lambda *flags, role="trainer": qwen(*ROOMY, *flags)["roles"][role]["memory_gb"]


def test_the_peak_is_that_of_the_fuller_role_and_leaves_the_reserve_out(qwen):
    found = qwen(*ROOMY)
    trainer, generator = (found["roles"][name]["memory_gb"] for name in ("trainer", "generator"))
    state = [trainer[name] for name in ("weights", "gradients", "optimizer")]
    assert state == near([WEIGHTS, 2 * WEIGHTS, 6 * WEIGHTS])
    assert trainer["kv_cache"] == 0 < generator["kv_cache"] < trainer["activations"]
    assert found["peak_gb"] == pytest.approx(sum(trainer.values()))
    needed = found["peak_gb"] + found["reserve_gb"]
    assert [qwen("--gpu-memory-gb", needed + more)["fits"] for more in (-0.1, 0.1)] == [False, True]


def test_split_placement_gives_each_role_its_own_layout_and_parts(qwen):
    own = ["--rollout-num-gpus=2", "--rl-inference-tensor-model-parallel-size=1"]
    trainer, generator = qwen(*ROOMY, TP, 2, "--use-distributed-optimizer", *own)["roles"].values()
    assert trainer["layout"] == {"tp": 2, "pp": 1, "cp": 1, "ep": 1, "dp": 3}
    assert (generator["ranks"], generator["layout"]["tp"], generator["layout"]["dp"]) == (2, 1, 2)
    assert trainer["memory_gb"]["optimizer"] == near(WEIGHTS)
    assert generator["memory_gb"]["weights"] == near(WEIGHTS)
    assert generator["memory_gb"]["optimizer"] == generator["memory_gb"]["gradients"] == 0


def test_the_generator_has_a_copy_only_where_it_cannot_share(parts):
    assert "generator_copy" not in parts(CP, 2)
    assert parts("--update-weights-interval=2")["generator_copy"] == near(WEIGHTS)
    own = "--rl-inference-tensor-model-parallel-size=4"
    assert parts(own)["generator_copy"] == near(WEIGHTS / 4)


def test_offloads_move_their_parts_to_the_host(qwen):
    trainer, generator = qwen(*ROOMY, "--rl-offload-optimizer-during-inference")["roles"].values()
    assert trainer["memory_gb"]["optimizer"] == generator["host_memory_gb"]["optimizer"] > 0
    assert generator["memory_gb"]["optimizer"] == generator["memory_gb"]["gradients"] == 0
    half = ["--optimizer-cpu-offload", "--optimizer-offload-fraction=0.5"]
    trainer = qwen(*ROOMY, *half)["roles"]["trainer"]
    assert trainer["memory_gb"]["optimizer"] == near(6 * WEIGHTS / 8 / 2)
    assert trainer["host_memory_gb"] == {"optimizer": near(8 * WEIGHTS / 8 / 2)}


def test_frozen_models_count_whole_or_else_one_at_a_time(qwen, parts, published):
    frozen = [TP, 2, "--grpo-kl-beta=0.1", "--opd-teacher-load", published("Qwen/Qwen3-32B")]
    held = parts(*frozen)
    assert (held["reference"], held["teacher"]) == near((WEIGHTS / 2, 32.762e9 / 2**30))
    trainer = qwen(*ROOMY, *frozen, "--offload-frozen-models")["roles"]["trainer"]
    assert trainer["host_memory_gb"] == {name: held[name] for name in ("reference", "teacher")}
    assert "reference" not in trainer["memory_gb"] and "teacher" in trainer["memory_gb"]


def test_a_critic_counts_without_an_output_layer_and_can_wait_on_the_host(qwen, parts, published):
    ppo, own = ["--advantage-estimator=ppo"], WEIGHTS - 151_936 * 4096 * 2 / 2**30
    held = parts(*ppo)
    assert (held["critic"], held["critic_optimizer"]) == near((own, 8 * own))
    assert parts(*ppo, "--critic-load", published("Qwen/Qwen3-32B"))["critic"] > 3 * own
    assert parts(*ppo, "--lora-rank=16")["critic"] == near(2 * 43_646_976 / 2**30)
    assert parts(*ppo, "--train-backend=hf")["critic"] == near(own)
    generator = qwen(*ROOMY, *ppo, "--offload-critic")["roles"]["generator"]
    assert "critic" not in generator["memory_gb"]
    assert generator["host_memory_gb"] == near({"critic": own, "critic_optimizer": 6 * own})


def test_an_adapter_leaves_the_base_without_gradients_and_needs_no_reference(parts):
    held, pairs = parts("--lora-rank=16", "--grpo-kl-beta=0.1"), 43_646_976 / 2**30  # By PEFT.
    assert (held["gradients"], held["optimizer"]) == near((4 * pairs, 12 * pairs))
    assert "reference" not in held


def test_each_generating_rank_holds_a_reward_model_whole(qwen, tmp_path):
    write_with_tokenizer(tmp_path, "Qwen/Qwen3-8B")
    config = CONFIGS["Qwen/Qwen3-8B"] | {"architectures": ["Qwen3ForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_labels": 1}))
    found = qwen(*ROOMY, TP, 4, "--rollout-num-gpus=4", "--reward-model", tmp_path)["roles"]
    without_head = WEIGHTS - 151936 * 4096 * 2 / 2**30
    assert found["generator"]["memory_gb"]["reward_model"] == near(without_head)
    assert "reward_model" not in found["trainer"]["memory_gb"]


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ([], 4096),
        (["--max-tokens-per-gpu=1024", "--rollout-max-response-len=3073"], 4096),
        (["--max-tokens-per-gpu=1024", "--rollout-max-response-len=3073", CP, 2], 2048),
        (["--micro-batch-size=3", "--rollout-max-prompt-len=257"], 2 * 256 + 3 * 512),
        (["--global-batch-size=8", "--rollout-max-prompt-len=257"], 256 + 512),
        (["--tools=absent.py:tool"], 40960 + 4096),  # The segments of an episode that forks.
        (["--tools=absent.py:tool", "--max-tokens-per-gpu=4096"], 40960),
        (["--tools=absent.py:tool", "--rollout-max-context-len=9600"], 9600 + 4096),
        (["--seq-length=6400"], 6400),
    ],
)
def test_the_largest_micro_batch(qwen, flags, tokens):
    assert qwen(*ROOMY, *flags)["micro_batch_tokens"] == tokens


def test_a_long_demonstration_sets_the_micro_batch(qwen, tmp_path):
    rows = [{"prompt": "a", "response": "c" * count} for count in (5, 6000, 7)]
    data = ["--expert-data", write_rows(tmp_path / "rows.jsonl", rows)]
    supervised, mixed = qwen(*ROOMY, *data), qwen(*ROOMY, *data, "--prompt-data=absent.jsonl")
    assert supervised["micro_batch_tokens"] == mixed["micro_batch_tokens"] == 6016
    assert list(supervised["roles"]) == ["trainer"] and supervised["sequences_at_once"] is None


def test_a_run_has_only_the_roles_that_it_plays(qwen):
    assert list(qwen(*ROOMY, "--load-debug-rollout-data=r/{rollout_id}.pt")["roles"]) == ["trainer"]
    (generator,) = qwen("--debug-rollout-only")["roles"].values()
    assert generator["memory_gb"]["optimizer"] == 0 < generator["memory_gb"]["kv_cache"]


def test_the_first_stage_of_a_pipeline_is_the_fullest_and_the_last_has_the_logits(qwen):
    first = qwen(*ROOMY, PP, 4)["roles"]["trainer"]
    last = qwen(*ROOMY, PP, 4, "--decoder-last-pipeline-num-layers=24")["roles"]["trainer"]
    assert (first["fullest_stage"], last["fullest_stage"]) == (0, 3)
    assert first["memory_gb"]["logits"] == 0 < last["memory_gb"]["logits"]


def test_the_hf_backend_gets_a_rough_estimate_for_any_model(plan, tmp_path):
    write_with_tokenizer(tmp_path, "Qwen/Qwen3-8B")
    AutoConfig.for_model("gpt2", eos_token_id=1).save_pretrained(tmp_path)
    found = plan("--hf-checkpoint", tmp_path, "--train-backend=hf", "--world-size=2")
    assert found["roles"]["trainer"]["memory_gb"]["weights"] == near(124_439_808 * 2 / 2**30)
    assert any("rough" in note for note in found["notes"])
