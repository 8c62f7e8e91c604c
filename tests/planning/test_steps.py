"""A step's least time, the lengths that it rests on, and the pool's place in the cache."""

import json
import re

import pytest

from tests.support.backend import TP
from tests.support.paths import ROOT
from tests.support.rows import write_rows

BUFFER = "--inference-dynamic-batching-buffer-size-gb"
POOL = "--over-sampling-batch-size"
NODE = [TP, 4, "--use-distributed-optimizer", "--grpo-prompts-per-step=64"]
NODE += ["--rollout-max-response-len=8192", "--sequence-parallel"]
# Qwen3-8B's parameters without its embedding, and the bytes of a token's keys and values.
PARAMETERS, KV_BYTES = 7.568e9, 36 * 2 * 8 * 128 * 2


def write_run(folder, groups, mean=None):
    """Writes the logs of a run that has shown one group at each step."""
    lines = [
        {"step": step, "version": 1, "group": step, "response_tokens": tokens}
        for step, group in enumerate(groups, 1)
        for tokens in group
    ]
    means = [{"step": one["step"], "rollout/response_length/mean": mean} for one in lines if mean]
    for name, rows in (("samples", lines), ("metrics", means)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def test_equal_lengths_take_what_the_ceilings_give_by_hand(qwen, tmp_path):
    flags = ["--gpu-memory-gb=400", "--grpo-prompts-per-step=8", "--grpo-group-size=8"]
    flags += [
        "--rollout-max-response-len=8192",
        "--response-lengths",
        write_run(tmp_path, [[4096]]),
    ]
    step = qwen(*flags)["step"]["synchronous"]
    # Each GPU has a group. A pass reads the weights, the prompt once, and eight half responses.
    a_pass = (2 * PARAMETERS + KV_BYTES * (1024 + 8 * 2048)) / 3.35e12
    assert step["passes"] == 4096
    assert step["rollout_seconds"] == pytest.approx(4096 * a_pass, rel=0.01)
    a_token = 6 * PARAMETERS + 12 * 36 * 4096 * (1024 + 2048)
    assert step["training_seconds"] == pytest.approx((1024 + 8 * 4096) * a_token / 989e12, rel=0.01)
    assert step["seconds"] == pytest.approx(step["rollout_seconds"] + step["training_seconds"])


def test_the_ceilings_are_a_cards_or_given_or_unknown(qwen, call, tiny):
    assumed, slower = qwen(*NODE)["step"], qwen(*NODE, "--gpu=a100")["step"]
    assert "lower bounds" in assumed["bound"] and "H100, assumed" in assumed["bound"]
    assert slower["synchronous"]["seconds"] > 1.5 * assumed["synchronous"]["seconds"]
    assert qwen(*NODE, "--gpu=H200")["device_memory_gb"] == 140
    cpu = ["--hf-checkpoint", tiny("llama"), "--world-size=1", "--device=cpu"]
    cpu += ["--rollout-max-response-len=16"]
    out = call(*cpu)[1]
    assert "16 decode passes" in out and "ceilings are unknown" in out and "at least" not in out
    out = call(*cpu, "--peak-tflops=0.1", "--memory-gb-per-s=20")[1]
    assert "at least" in out and "0.1 TFLOP/s and 20 GB/s" in out


def test_a_run_has_the_same_two_times_with_its_pool_on_or_off(qwen):
    step = qwen(*NODE)["step"]
    pooled, synchronous = step["partial_rollout"], step["synchronous"]
    other = qwen(*NODE, "--partial-rollout")["step"]
    assert (other["partial_rollout"], other["synchronous"]) == (pooled, synchronous)
    assert pooled["passes"] < 0.6 * synchronous["passes"] and pooled["prefilled_again"] > 0.5
    assert step["mean_response_length"] == pytest.approx(8192 / 4, rel=0.1)


def test_the_pool_that_is_compared_is_the_one_that_its_flag_would_give(qwen):
    flags = [*NODE, "--dynamic-sampling-max-rounds=3", POOL, 96]
    step, other = qwen(*flags)["step"], qwen(*flags, "--partial-rollout")["step"]
    assert all(step[way] == other[way] for way in ("partial_rollout", "synchronous"))


def test_the_comparison_names_the_bound_that_its_pool_needs(call, tiny):
    flags = ["--hf-checkpoint", tiny("llama"), "--world-size=1", "--device=cpu"]
    flags += ["--rollout-max-response-len=16", "--update-weights-interval=8"]
    assert "with --partial-rollout --max-weight-staleness 8," in call(*flags)[1]
    assert call(*flags, "--partial-rollout", "--max-weight-staleness=8")[0] == 0


def test_demonstrations_take_time_to_train_on(qwen, tmp_path):
    def seconds(words):
        rows = [{"prompt": "1", "response": "2 " * words}]
        flags = ["--prompt-data", write_rows(tmp_path / "p.jsonl", [{"prompt": "1", "label": "2"}])]
        flags += ["--expert-data", write_rows(tmp_path / "e.jsonl", rows), "--rm-type=exact"]
        return qwen(*NODE, *flags)["step"]["synchronous"]["training_seconds"]

    # The tokenizer has a token for each character, and a step has 512 demonstrations.
    more = 512 * 200 * 6 * (PARAMETERS - 4096 * 151936) / 8 / 989e12
    assert more < seconds(101) - seconds(1) < 2 * more


def test_ranks_that_only_generate_hide_the_shorter_half_of_a_step_under_a_lag(qwen):
    split = [*NODE, "--rollout-num-gpus=4", "--max-tokens-per-gpu=4096", "--gpu=H200"]
    for lag, whole in ((0, sum), (2, max)):
        step = qwen(*split, "--rl-generation-lag", lag)["step"]["synchronous"]
        assert step["seconds"] == whole([step["rollout_seconds"], step["training_seconds"]])


def test_the_pool_and_a_lag_keep_samples_on_the_host(qwen):
    def waiting(*flags):
        return qwen(*NODE, *flags)["roles"]["generator"]["host_memory_gb"].get("waiting_samples")

    a_step = 256 * (9215 * 4 + 8192 * 12) / 2**30
    assert waiting() is None and waiting("--partial-rollout") == pytest.approx(2 * a_step)
    lagged = waiting("--partial-rollout", "--rl-generation-lag=2", "--rollout-num-gpus=4")
    assert lagged == pytest.approx(2 * 4 * a_step)  # One replica is left of the two.


def test_a_pool_that_would_thrash_is_refused_and_each_mend_works(qwen):
    flags = [*NODE, BUFFER, 16]
    found = qwen(*flags, "--partial-rollout")
    assert not found["fits"] and "thrash" in found["problem"] and BUFFER in found["problem"]
    (size,) = re.findall(rf"lower {POOL} to (\d+)", found["problem"])
    assert qwen(*flags, "--partial-rollout", POOL, size)["fits"]
    assert qwen(*flags, "--partial-rollout", "--response-lengths=500")["fits"]
    assert found["suggestions"]
    assert all(qwen(*flags, "--partial-rollout", *s["flags"])["fits"] for s in found["suggestions"])
    synchronous = qwen(*flags)
    assert synchronous["fits"] and synchronous["step"]["partial_rollout"] is None


def test_the_pool_thrashes_just_where_its_tokens_exceed_the_cache(qwen, tmp_path):
    # Each of two replicas has 64 groups of 1,024 + 8 x 2,048 tokens, at a quarter of the bytes.
    needed = 64 * (1024 + 8 * 2048) * KV_BYTES / 4 / 2**30
    flags = [*NODE, "--partial-rollout", "--response-lengths", write_run(tmp_path, [[2048]])]
    flags += ["--grpo-prompts-per-step=128", POOL, 128, "--gpu=H200"]
    assert [qwen(*flags, BUFFER, share * needed)["fits"] for share in (0.97, 1.03)] == [False, True]


def test_one_long_prompt_does_not_get_a_pool_refused(qwen, tmp_path):
    def fits(lengths):
        rows = [{"prompt": "c" * length, "label": "1"} for length in lengths]
        data = ["--prompt-data", write_rows(tmp_path / "rows.jsonl", rows)]
        return qwen(*NODE, *data, "--partial-rollout", "--response-lengths=100", BUFFER, 4)["fits"]

    assert fits([10] * 19 + [2000]) and not fits([2000] * 20)


def test_the_cache_has_states_for_the_pool_however_few_decode_at_once(plan, published):
    flags = ["--config", ROOT / "launch/recipes/qwen3.5-35b-a3b.yaml", "--world-size=8"]
    flags += ["--hf-checkpoint", published("Qwen/Qwen3.5-35B-A3B")]
    requests = "--inference-dynamic-batching-max-requests"
    assert plan(*flags, requests, 64)["fits"]


def test_a_pool_with_fewer_groups_than_replicas_gets_a_note(qwen):
    notes = qwen("--gpu-memory-gb=400", "--partial-rollout", "--grpo-prompts-per-step=2")["notes"]
    assert any("4 groups for 8 replicas" in note for note in notes)


def test_lengths_are_a_runs_latest_at_the_mean_of_its_metrics(qwen, tmp_path):
    def mean_of(run):
        return qwen(*NODE, "--response-lengths", run)["step"]["mean_response_length"]

    groups = [[9, 9]] * 50 + [[100, 300, 0]] * 128
    assert mean_of(write_run(tmp_path, groups)) == 200
    assert mean_of(write_run(tmp_path, groups, mean=50)) == 50
    assert mean_of(write_run(tmp_path, [[9000]])) == 8192
    assert mean_of(ROOT / "tests/fixtures/run_logs_v1") < 10


@pytest.mark.parametrize(
    ("groups", "mean", "cause"),
    [
        ([], None, "--log-samples 0; give a median"),
        ([[5, "many"]], None, "samples.jsonl, line 2: 'response_tokens' must be a number"),
        ([[-5]], None, "line 1: 'response_tokens' must be a count"),
        ([[5]], float("nan"), "is not always a length"),
    ],
)
def test_a_run_without_sound_lengths_is_refused(call, tmp_path, groups, mean, cause):
    run = write_run(tmp_path, groups, mean)
    status, _, err = call("--world-size=1", "--response-lengths", run)
    assert status == 2 and "--response-lengths" in err and cause in err, err
