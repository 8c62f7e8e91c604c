"""On the token clock, which version samples a token depends on the settings alone."""

import os
import sys
import time
from functools import cache, partial
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from megatron_rl.data.stream import Stream
from megatron_rl.episodes import feed
from megatron_rl.errors import SharedInputError
from megatron_rl.rollout.slicer import Slicer
from tests.support.backend import GPP, LAYOUTS
from tests.support.checkpoints import differing_state, into, iteration
from tests.support.marks import slow
from tests.support.pools import (
    BOUND,
    DELAYS,
    GROUPS,
    PARKED,
    POOL,
    SPLIT,
    STEPS,
    assert_follows_the_rule,
    assert_spans_versions,
    assert_trains_each_prompt_once,
    groups_of,
    stored_pool,
    tokens_and_versions,
    trained,
)
from tests.support.runs import read_metrics, train, try_train
from tests.support.tiny import save_reward_model

pytestmark = pytest.mark.megatron

BF16, WALL = ["--no-fp32", "--bf16"], ["--partial-rollout-clock=wall"]
BUFFER, PAGE = "--inference-dynamic-batching-buffer-size-gb", 4 * 4096 / 2**30
PLACES = LAYOUTS | {
    "split": (2, SPLIT),
    "split_pp2": (3, ["--rollout-num-gpus=2", GPP, 2]),
    "hf_dp2": (2, ["--train-backend=hf"]),
    "few_at_once": (1, ["--inference-dynamic-batching-max-requests=4"]),
}


@pytest.fixture(scope="module")
def on_one_rank(partial_run, tmp_path_factory):
    @cache
    def run(way, family="llama", *more):
        folder = tmp_path_factory.mktemp("one")
        train(*partial_run(way, family), *more, *into(folder))
        assert_spans_versions(trained(folder))
        return folder

    return run


def total(folder, name):
    return sum(row[name] for row in read_metrics(folder))


def assert_same_samples(a, b):
    assert tokens_and_versions(trained(a)) == tokens_and_versions(trained(b))


@pytest.mark.parametrize(
    ("way", "layout"),
    [
        ("single", "dp2"),
        ("tools", "pp2"),
        *(slow("single", name) for name in ("tp2", "pp2", "ep2", "pp2_ep2", "split", "hf_dp2")),
        *(slow("tools", name) for name in ("dp2", "pp2_ep2", "split_pp2", "few_at_once")),
        slow("agent", "tp2"),
    ],
)
def test_every_layout_gives_the_tokens_and_versions_of_the_rule(
    partial_run, on_one_rank, tmp_path, way, layout
):
    (ranks, own), family = PLACES[layout], "mixtral" if "ep" in layout else "llama"
    train(*partial_run(way, family), *own, *into(tmp_path), ranks=ranks, env=DELAYS)
    assert_same_samples(tmp_path, on_one_rank(way, family))
    assert_follows_the_rule(trained(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "pages", "more"),
    [
        ("long", 8, ["--partial-rollout-slice-len=20"]),
        ("tools", 40, ["--max-turns=12", "--rollout-max-context-len=1024"]),
    ],
    ids=["single", "tools"],
)
def test_a_crowded_cache_changes_nothing(partial_run, on_one_rank, tmp_path, way, pages, more):
    more = [*more, "--rollout-max-response-len=96"]  # A page has 32 tokens.
    train(*partial_run(way), *more, BUFFER, pages * PAGE, *into(tmp_path))
    roomy = on_one_rank(way, "llama", *more)
    assert_same_samples(tmp_path, roomy)
    assert total(tmp_path, "rollout/prefill_tokens") > total(roomy, "rollout/prefill_tokens")
    assert way != "long" or total(tmp_path, "rollout/preemptions") > 0


@pytest.mark.slow
def test_a_step_waits_for_the_bound(partial_run, tmp_path):
    flags = [*partial_run("single"), "--max-weight-staleness=2", "--grpo-group-size=2"]
    train(*flags, "--train-iters=8", *into(tmp_path), ranks=2)
    assert_follows_the_rule(trained(tmp_path, 8), bound=2)
    assert max(row["rollout/staleness/max"] for row in read_metrics(tmp_path)) == 2
    with pytest.raises(AssertionError):
        assert_follows_the_rule(trained(tmp_path, 8), bound=8)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "layout"), [("single", "pp2_ep2"), ("tools", "ep2")])
def test_replicas_that_share_experts_follow_the_rule_in_bf16(partial_run, tmp_path, way, layout):
    ranks, own = PLACES[layout]
    train(*partial_run(way, "mixtral"), *own, *BF16, *into(tmp_path), ranks=ranks, env=DELAYS)
    assert_spans_versions(trained(tmp_path))
    assert_follows_the_rule(trained(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "layout", "more"),
    [("single", "pp2_ep2", []), ("tools", "ep2", BF16), ("tools", "pp2_ep2", [])],
    ids=str,
)
def test_the_wall_clock_keeps_the_bound_and_every_prompt(partial_run, tmp_path, way, layout, more):
    ranks, own = PLACES[layout]
    flags = [*partial_run(way, "mixtral"), *own, *more, *WALL]
    train(*flags, *into(tmp_path), ranks=ranks, env=DELAYS)
    assert_trains_each_prompt_once(tmp_path)
    assert max(row["rollout/staleness/max"] for row in read_metrics(tmp_path)) <= BOUND


@pytest.mark.slow
@pytest.mark.parametrize(("way", "more"), [("single", []), ("tools", BF16)], ids=str)
def test_a_replica_may_have_no_group(partial_run, tmp_path, way, more):
    flags = [*partial_run(way, "mixtral"), *more, *LAYOUTS["ep2"][1]]
    flags += ["--grpo-prompts-per-step=1", "--over-sampling-batch-size=1"]
    train(*flags, *into(tmp_path), ranks=2)
    assert_follows_the_rule(trained(tmp_path), groups=1, pool=1)


def grow_impatient():
    feed._AGENT_PATIENCE_SECONDS = 1.0


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], BF16], ids=str)
def test_a_slow_agent_changes_no_version(partial_run, on_one_rank, tmp_path, more):
    flags = partial_run(["--custom-agent-function-path", f"{PARKED}:slow_once"])
    output = train(*flags, *more, *into(tmp_path), prepare=grow_impatient).output
    assert_same_samples(tmp_path, on_one_rank("agent", "llama", *more))
    assert "it waits for up to 900 s" in output and "now depend on timing" not in output


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], BF16], ids=str)
def test_agents_that_wait_for_each_other_all_finish(partial_run, tmp_path, more):
    flags = partial_run(["--custom-agent-function-path", f"{PARKED}:one_at_a_time"])
    flags += ["--episode-timeout=60", "--train-iters=2", "--partial-rollout-slice-len=16"]
    output = train(*flags, *more, *into(tmp_path), prepare=grow_impatient).output
    assert "silent for 30 s" in output and "versions now depend on timing" in output
    assert total(tmp_path, "rollout/failed_ratio") == 0
    assert_trains_each_prompt_once(tmp_path, steps=2)


def slow_down_rank_0(leaks):
    advance, cut = Slicer.advance, Slicer.cut

    def cut_and_tell(slicer):
        if slicer._held:
            print("a piece beyond the cut was ready", file=sys.stderr, flush=True)
        if leaks:
            slicer.next_slice()
            time.sleep(0.5)
        cut(slicer)

    Slicer.cut = cut_and_tell
    if os.environ["RANK"] == "0":
        Slicer.advance = lambda slicer: time.sleep(0.02) or advance(slicer)


def calls_sampled_before(version, samples, tokenizer):
    count = 0
    for sample in samples:
        pairs = zip(sample.response_tokens, sample.weight_versions, strict=True)
        for is_turn, turn in groupby(pairs, lambda pair: pair[1] >= 0):
            tokens, versions = zip(*turn, strict=True)
            if is_turn and versions[-1] < version:
                count += tokenizer.decode(tokens).count('"name": "add"')
    return count


@pytest.mark.slow
@pytest.mark.parametrize("leaks", [False, True])
def test_no_tool_is_called_beyond_the_cut(partial_run, on_one_rank, tmp_path, leaks):
    flags, log = partial_run(["--environment", f"{PARKED}:Logged"]), tmp_path / "calls"
    options = {"prepare": partial(slow_down_rank_0, leaks), "env": {"CALL_LOG": str(log)}}
    output = try_train(*flags, "--train-iters=1", ranks=2, **options).output
    assert "beyond the cut was ready" in output
    samples = [sample for step in trained(on_one_rank("environment")) for sample in step]
    assert set(range(POOL)) <= set(groups_of(samples))
    tokenizer = AutoTokenizer.from_pretrained(partial_run.model("environment"))
    due, made = calls_sampled_before(1, samples, tokenizer), len(log.read_text().splitlines())
    assert made > due if leaks else made == due > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "more"),
    [
        ("single", []),
        ("environment", []),
        ("tools", ["--update-weights-interval=2"]),
    ],
    ids=str,
)
def test_evaluation_leaves_the_pool_untouched(
    partial_run, on_one_rank, prompt_file, tmp_path, way, more
):
    held = ["--eval-prompt-data", "held", prompt_file, "--eval-interval=1"]
    train(*partial_run(way), *more, *held, *into(tmp_path))
    without = on_one_rank(way, "llama", *more)
    assert all(any(key.startswith("eval/") for key in row) for row in read_metrics(tmp_path))
    assert trained(tmp_path) == trained(without)
    last = [iteration(folder, STEPS) for folder in (tmp_path, without)]
    assert differing_state(*last) == [] and stored_pool(last[0]) == stored_pool(last[1])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["single", "tools"])
def test_dynamic_sampling_refills_the_pool(partial_run, on_one_rank, tmp_path, way):
    rounds = "--dynamic-sampling-max-rounds=3"
    train(*partial_run(way), rounds, *into(tmp_path), ranks=2, env=DELAYS)
    assert_same_samples(tmp_path, on_one_rank(way, "llama", rounds))
    for step in trained(tmp_path):
        assert len({(sample.group_index, sample.reward) for sample in step}) == 2 * GROUPS
    rows = read_metrics(tmp_path)
    discarded = sum(row["experience_pipeline/discarded_groups"] for row in rows)
    assert discarded > 0 and max(row["rollout/staleness/max"] for row in rows) <= BOUND
    assert_trains_each_prompt_once(tmp_path, discarded=discarded)


@pytest.mark.slow
def test_a_reward_model_scores_each_sample(partial_run, tiny, tmp_path):
    scorer = save_reward_model(tiny("qwen3"), tmp_path / "scorer")
    more = ["--reward-model", scorer, "--lr=0"]
    train(*partial_run("single"), *more, *into(tmp_path / "cut"), ranks=2)
    train(*partial_run.synchronous("single"), *more, "--train-iters=8", *into(tmp_path / "whole"))
    expected = {s.index: s.reward for step in trained(tmp_path / "whole", 8) for s in step}
    assert_spans_versions(steps := trained(tmp_path / "cut"))
    for sample in (sample for step in steps for sample in step):
        assert sample.reward % 1 and sample.reward == pytest.approx(
            expected[sample.index], abs=1e-4
        )


def refuse_a_row():
    row = Stream.row

    def refusing(stream, index):
        if index == POOL + 1:
            raise SharedInputError("this row cannot be read")
        return row(stream, index)

    Stream.row = refusing


@pytest.mark.slow
@pytest.mark.parametrize(("way", "layout"), [("single", "pp2_ep2"), ("tools", "dp2")])
def test_a_bad_row_ends_every_rank_and_keeps_the_last_step(partial_run, tmp_path, way, layout):
    ranks, own = PLACES[layout]
    flags = [*partial_run(way, "mixtral"), *own, *into(tmp_path)]
    outcome = try_train(*flags, ranks=ranks, prepare=refuse_a_row)
    assert outcome.statuses == [2] * ranks and "this row cannot be read" in outcome.output
    assert "Traceback" not in outcome.output and stored_pool(iteration(tmp_path, 1))[0]


@pytest.mark.slow
@pytest.mark.parametrize(("way", "layout"), [("single", "dp2"), ("tools", "pp2")])
def test_a_failing_reward_ends_every_rank(partial_run, tmp_path, way, layout):
    (code := tmp_path / "judge.py").write_text(
        "def judge(completions, **_):\n    raise ValueError('the judge is out')\n"
    )
    flags = [flag for flag in partial_run(way) if flag != "--rm-type=exact"]
    outcome = try_train(*flags, *PLACES[layout][1], "--custom-rm-path", f"{code}:judge", ranks=2)
    assert outcome.statuses == [1, 1] and "the judge is out" in outcome.output


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("way", ["single", "tools"])
def test_a_run_on_a_gpu_resumes_to_the_bit(partial_run, tmp_path, way):
    """With the GPU's defaults: bf16, Triton's kernels and graphs."""
    flags = [flag for flag in partial_run(way, "qwen3") if flag != "--fp32"]
    flags += ["--train-iters=2", "--grpo-prompts-per-step=1", "--over-sampling-batch-size=3"]
    flags += ["--grpo-group-size=2", "--grpo-entropy-term-weight=0.01", "--transformer-impl=local"]
    flags += ["--make-vocab-size-divisible-by=20", "--partial-rollout-slice-len=1"]
    flags += ["--rollout-max-response-len=6", "--max-weight-staleness=2"]
    flags += ["--rollout-stop", *"cdefghijklmnopqrstuv"] if way == "single" else ["--max-turns=2"]
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    options = {"device": "cuda", "env": DELAYS}
    output = train(*flags, *into(unbroken), **options).output
    assert " in bf16" in output and "without the Triton kernels" not in output
    for _ in range(2):
        train(*flags, *into(resumed), "--exit-interval=1", **options)
    assert any(log["turns"] for log in stored_pool(iteration(resumed, 1))[0])
    assert differing_state(iteration(unbroken, 2), iteration(resumed, 2)) == []
    assert trained(unbroken, 2) == trained(resumed, 2)
    assert any({0, 1} <= set(sample.weight_versions) for sample in trained(resumed, 2)[1])
    assert all(row["actor/grad_norm"] > 0 for row in read_metrics(resumed))


@pytest.mark.slow
def test_an_evaluation_waits_for_no_limit_that_the_pools_agents_hold(
    partial_run, prompt_file, tmp_path
):
    (tmp_path / "limited.py").write_text(
        "import threading\n"
        "from tests.fixtures.episodes import post\n"
        "SANDBOXES = threading.Semaphore(1)\n"
        "def agent(base_url, **_):\n"
        "    with SANDBOXES:\n"
        "        messages = [{'role': 'user', 'content': 'Go.'}]\n"
        "        post(f'{base_url}/chat/completions', {'messages': messages})\n"
    )
    flags = ["--custom-agent-function-path", f"{tmp_path}/limited.py:agent", "--episode-timeout=20"]
    flags += ["--partial-rollout-clock=wall", "--train-iters=1", "--skip-eval-before-train"]
    flags += ["--over-sampling-batch-size=8", "--max-weight-staleness=8"]
    held = ["--eval-prompt-data", "held", prompt_file]
    train(*partial_run("single"), *flags, *held, "--save", tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["eval/held/episode_failures"] == 0
