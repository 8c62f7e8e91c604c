"""A checkpoint holds the pool of partial rollouts, so a resumed run is the same run."""

import json
import os
import random
import shutil
import signal
import threading
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import megatron_rl
from megatron_rl.episodes.log import EpisodeLog
from megatron_rl.errors import SharedRunError
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.run.loop import Loop
from tests.support.audits import audit, forge
from tests.support.backend import LAYOUTS
from tests.support.checkpoints import checkpoint_names, differing_state, into, iteration, manifest
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.pools import (
    BOUND,
    CODE,
    DELAYS,
    GROUPS,
    PARKED,
    SPLIT,
    STEPS,
    assert_spans_versions,
    assert_trains_each_prompt_once,
    groups_of,
    pool_index,
    stored_pool,
    tokens_and_versions,
    trained,
)
from tests.support.ranks import on_ranks
from tests.support.rows import write_rows
from tests.support.runs import read_metrics, refusal, save_at_once, train, try_train

pytestmark = pytest.mark.megatron

KILL, TERM = signal.SIGKILL, signal.SIGTERM
BF16, LAG = ["--no-fp32", "--bf16"], [*SPLIT, "--rl-generation-lag=2"]
PP2 = LAYOUTS["pp2"][1]


def signal_after(steps_done, share, number):
    """The signal comes after this share of the time that the step before took."""
    run_step, seconds = Loop._run_step, [0.0]

    def running(loop):
        if loop.state.step > steps_done:
            time.sleep(60)  # The signal is late.
        if loop.state.step == steps_done:
            threading.Timer(share * seconds[-1], os.kill, (os.getpid(), number)).start()
        start = time.monotonic()
        is_last = run_step(loop)
        seconds.append(time.monotonic() - start)
        return is_last

    Loop._run_step = running


def is_mid_turn(checkpoint):
    return any(log["is_mid_turn"] for log in stored_pool(checkpoint)[0])


def restarts(folder):
    return sum(row["rollout/episode_restarts"] for row in read_metrics(folder))


@pytest.mark.parametrize(
    ("way", "number", "ranks", "more"),
    [
        ("single", KILL, 1, []),
        slow("single", TERM, 2, [*BF16, "--async-save"]),
        slow("single", KILL, 2, [*LAG, "--async-save"]),
        slow("single", TERM, 1, ["--train-backend=hf"]),
        slow("single", KILL, 2, [*LAG, "--lora-rank=3", "--lr=1e-2", "--grpo-kl-beta=0.1"]),
        slow("tools", KILL, 2, [*BF16, "--async-save"]),
        slow("tools", TERM, 2, LAG),
        slow("environment", KILL, 2, PP2),
        slow("environment", TERM, 1, ["--custom-rm-path", f"{CODE}:total", "--async-save"]),
        slow("agent", KILL, 1, []),
    ],
)
def test_a_run_that_is_killed_at_random_resumes_to_the_bit(
    partial_run, tmp_path, way, number, ranks, more
):
    flags, options = [*partial_run(way), *more], {"ranks": ranks, "env": DELAYS}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, *into(whole), "--save-interval=1", **options)
    flags += ["--save-interval=1"] * (number == KILL)  # SIGTERM must save for itself.
    shares = random.Random(f"{way} {number} {ranks}")
    for steps_done in (1, 3):
        prepare = partial(signal_after, steps_done, shares.random(), number)
        assert all(try_train(*flags, *into(broken), prepare=prepare, **options).statuses)
    assert "resume:" in train(*flags, *into(broken), **options).output
    assert_spans_versions(trained(whole))
    assert sum(is_mid_turn(iteration(whole, step)) for step in (1, 2, 3, 4)) >= 2
    assert trained(whole) == trained(broken)
    assert differing_state(iteration(whole, STEPS), iteration(broken, STEPS)) == []
    assert audit("compare", whole, broken)[1]["differences"] == []
    assert way == "single" or restarts(broken) == 0


@pytest.mark.parametrize(
    ("way", "family", "layouts"),
    [
        slow("single", "mixtral", ["ep2", "pp2", "one", "tp2_dp2"]),
        slow("environment", "llama", ["pp2", "dp2", "tp2", "one"]),
    ],
    ids=str,
)
def test_the_pool_resumes_in_another_layout(partial_run, tmp_path, way, family, layouts):
    flags, whole, moved = partial_run(way, family), tmp_path / "whole", tmp_path / "moved"
    train(*flags, *into(whole))
    for steps, layout in zip((1, 2, 3, STEPS), layouts, strict=True):
        ranks, own = LAYOUTS[layout]
        train(*flags, *own, *into(moved), "--train-iters", steps, ranks=ranks, env=DELAYS)
    assert_spans_versions(trained(moved))
    assert tokens_and_versions(trained(moved)) == tokens_and_versions(trained(whole))


@pytest.mark.slow
def test_the_pool_resumes_with_a_teacher_and_demonstrations(partial_run, tiny, tmp_path):
    rows = [{"prompt": f"{n}+1=", "response": str(n + 1)} for n in range(7)]
    flags = [*partial_run("single"), "--opd-teacher-load", tiny("qwen3")]
    flags += ["--expert-data", write_rows(tmp_path / "shown.jsonl", rows)]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, *into(whole), ranks=2)
    for _ in range(2):
        train(*flags, *into(broken), "--exit-interval=3", ranks=2)
    assert is_mid_turn(iteration(broken, 3)) and trained(whole) == trained(broken)
    assert differing_state(iteration(whole, STEPS), iteration(broken, STEPS)) == []


def forget_results():
    EpisodeLog.result = lambda log, call, ask: ask()


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, forget_results])
def test_a_tool_that_tells_the_time_is_not_called_again(partial_run, tmp_path, fault):
    flags = [*partial_run(["--tools", f"{PARKED}:CLOCK", "--rm-type=exact"]), *into(tmp_path)]
    first, second = ({"CALL_LOG": str(tmp_path / name)} for name in ("first", "second"))
    train(*flags, "--exit-interval=1", env=first)
    assert any(log["results"] for log in stored_pool(iteration(tmp_path, 1))[0])
    train(*flags, env=second, prepare=fault)
    seen = [m["content"] for step in trained(tmp_path) for s in step for m in s.messages]
    are_kept = all(seen.count(time) == 1 for time in (tmp_path / "first").read_text().split())
    assert are_kept == (restarts(tmp_path) == 0) == (fault is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [["--environment", f"{PARKED}:Moody"], ["--custom-agent-function-path", f"{PARKED}:moody"]],
    ids=["environment", "agent"],
)
def test_code_that_behaves_otherwise_starts_again_and_counts_once(partial_run, tmp_path, way):
    flags = [*partial_run(way), *into(tmp_path)]
    train(*flags, "--exit-interval=1", env={"MOOD": " Calm."})
    under_way = sum(bool(log["turns"]) for log in stored_pool(iteration(tmp_path, 1))[0])
    assert "starts again" in train(*flags, "--exit-interval=2", env={"MOOD": " Cross."}).output
    assert "starts again" not in train(*flags, env={"MOOD": " Cross."}).output
    assert restarts(tmp_path) == under_way > 0
    assert_trains_each_prompt_once(tmp_path)
    for sample in (sample for step in trained(tmp_path) for sample in step):
        is_calm = "Calm." in sample.messages[0]["content"]
        assert is_calm == (0 in sample.weight_versions)
        assert not is_calm or max(sample.weight_versions) == 0


@pytest.mark.slow
def test_a_crash_changes_no_episode_that_was_parked(partial_run, tmp_path):
    """The row that breaks is first drawn in step 2. To compare with, it only raises."""
    rows = [{"prompt": f"Go {n}.", "breaks": n == 6} for n in range(20)]
    flags = [*partial_run(["--environment", f"{PARKED}:Brittle"]), "--no-rollout-shuffle"]
    flags[flags.index("--prompt-data") + 1] = write_rows(tmp_path / "rows.jsonl", rows)
    for fault in ("raise", "exit"):
        train(*flags, *into(tmp_path / fault), env={"FAULT": fault})
    steps = trained(tmp_path / "exit")
    assert_spans_versions(steps)
    assert groups_of(s for step in steps for s in step if s.outcome == "failed") == [6]
    assert restarts(tmp_path / "exit") > restarts(tmp_path / "raise") == 0
    assert tokens_and_versions(steps) == tokens_and_versions(trained(tmp_path / "raise"))


@pytest.fixture(scope="module")
def after_two_steps(partial_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(*partial_run("single"), *into(folder), "--exit-interval=2")
    return folder


@pytest.mark.parametrize(
    ("change", "starts_again"),
    [
        (["--rl-default-temperature=0.7"], True),
        (["--use-score-centering"], True),
        slow(["--grpo-group-size=2"], True),
        slow(["--max-weight-staleness=1", "--over-sampling-batch-size=2"], True),
        slow(["--over-sampling-batch-size=2"], False),
        slow(["--grpo-prompts-per-step=3"], False),
        slow(["--grpo-prompts-per-step=1", "--over-sampling-batch-size=2"], None),
        slow(["--partial-rollout-slice-len=5"], False),
        slow(LAG, None),
    ],
    ids=str,
)
def test_changed_settings_lose_no_prompt_and_train_none_twice(
    partial_run, after_two_steps, tmp_path, change, starts_again
):
    folder = shutil.copytree(after_two_steps, tmp_path / "run")
    flags = [*partial_run("single"), *change, *into(folder), "--train-iters=8"]
    output = train(*flags, ranks=1 + (change == LAG)).output
    assert starts_again in (None, "in the pool start again" in output)
    assert_trains_each_prompt_once(folder, 8)
    waited = dict(pool_index(iteration(after_two_steps, 2))["born"])
    assert waited.keys() <= set(groups_of(s for step in trained(folder, 8) for s in step))
    bound = 1 if "--max-weight-staleness=1" in change else BOUND
    assert max(row["rollout/staleness/max"] for row in read_metrics(folder)[2:]) <= bound


@pytest.mark.slow
@pytest.mark.parametrize("change", [[], ["--grpo-prompts-per-step=3"]], ids=str)
def test_less_lag_loses_no_prompt(partial_run, tmp_path, change):
    flags = [*partial_run("single"), *into(tmp_path)]
    train(*flags, *LAG, "--exit-interval=2", ranks=2)
    train(*flags, *change, "--train-iters=7")
    assert_trains_each_prompt_once(tmp_path, 7)
    assert max(row["rollout/staleness/max"] for row in read_metrics(tmp_path)) <= BOUND


@pytest.mark.slow
@pytest.mark.parametrize("has_pool", [True, False])
def test_steps_generated_ahead_do_not_outlive_a_lower_bound(partial_run, tmp_path, has_pool):
    first = (partial_run if has_pool else partial_run.synchronous)("single")
    train(*first, *LAG, *into(tmp_path), "--exit-interval=3", ranks=2)
    lower = ["--max-weight-staleness=1", "--over-sampling-batch-size=4", "--train-iters=9"]
    assert "is older than" in train(*partial_run("single"), *lower, *into(tmp_path)).output
    assert max(row["rollout/staleness/max"] for row in read_metrics(tmp_path)[3:]) == 1
    assert_trains_each_prompt_once(tmp_path, 9)


def fail_to_score(step):
    settle, calls = Scorer.settle, count(1)

    def settling(*arguments):
        if next(calls) == step:
            raise SharedRunError("the grader is down")
        return settle(*arguments)

    Scorer.settle = settling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "has_pool", "more", "failing", "saved"),
    [
        ("single", True, LAG, 5, 3),
        ("single", True, LAG, 2, 1),  # The first step generates two ahead.
        ("environment", True, LAG, 4, 2),
        ("single", False, [*SPLIT, "--rl-generation-lag=1"], 4, 3),
        ("single", False, [*LAG, "--update-weights-interval=2"], 5, 3),
    ],
    ids=str,
)
def test_a_failure_under_lag_resumes_to_the_bit(
    partial_run, tmp_path, way, has_pool, more, failing, saved
):
    flags = [*(partial_run if has_pool else partial_run.synchronous)(way), *more]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, *into(whole), ranks=2)
    for call in (failing, 1):  # At the first resume, the grader is still down.
        outcome = try_train(*flags, *into(broken), ranks=2, prepare=partial(fail_to_score, call))
        assert outcome.statuses == [1, 1] and "the grader is down" in outcome.output
        assert checkpoint_names(broken) == [iteration(broken, saved).name]
    assert "no lag" not in train(*flags, *into(broken), ranks=2).output
    assert trained(whole) == trained(broken)
    assert audit("compare", whole, broken)[1]["differences"] == []


@pytest.mark.slow
def test_a_failure_beyond_the_last_step_lets_the_run_finish(partial_run, tmp_path):
    flags = [*partial_run("single"), *LAG, *into(tmp_path)]
    train(*flags, ranks=2, prepare=partial(fail_to_score, STEPS + 1))
    train(*flags, "--train-iters=7", ranks=2)
    assert_trains_each_prompt_once(tmp_path, 7)


@pytest.mark.parametrize(
    ("fails", "ranks", "more"),
    [
        ("grader", 1, []),
        slow("grader", 2, []),
        slow("grader", 2, [*SPLIT, "--rl-generation-lag=1"]),
        slow("environment", 2, []),
    ],
    ids=str,
)
def test_a_run_goes_on_once_an_outage_is_over(partial_run, tmp_path, fails, ranks, more):
    """Only the first step's rows are sound at first, and one slice finishes the whole pool."""
    rows = [{"prompt": f"Go {n}.", "label": str(n >= GROUPS)} for n in range(40)]
    way = ["--environment", f"{PARKED}:Fragile"] if fails == "environment" else "single"
    flags = [*partial_run(way), *more, "--no-rollout-shuffle", *into(tmp_path)]
    flags += ["--custom-rm-path", f"{PARKED}:fragile"] * (fails == "grader")
    flags += ["--partial-rollout-slice-len=256", "--max-weight-staleness=3"]
    flags[flags.index("--prompt-data") + 1] = write_rows(tmp_path / "rows.jsonl", rows)
    for _ in range(2):
        outcome = try_train(*flags, ranks=ranks, env={"OUTAGE": "1"})
        assert outcome.statuses == [1] * ranks and "no sample got a reward" in outcome.output
    assert "will start again" in train(*flags, ranks=ranks, env={"OUTAGE": ""}).output
    rows = read_metrics(tmp_path)
    assert not any(row["rollout/failed_ratio"] for row in rows[1:])
    assert max(row["rollout/staleness/max"] for row in rows) <= 3
    assert_trains_each_prompt_once(tmp_path)


@pytest.mark.slow
def test_groups_that_failed_beside_sound_ones_resume_to_the_bit(partial_run, tmp_path):
    rows = [{"prompt": f"Go {n}.", "label": str(n % 4 in (1, 2))} for n in range(40)]
    flags = [*partial_run("single"), "--custom-rm-path", f"{PARKED}:fragile"]
    flags += ["--no-rollout-shuffle", "--partial-rollout-slice-len=256"]
    flags[flags.index("--prompt-data") + 1] = write_rows(tmp_path / "rows.jsonl", rows)
    whole, broken, options = tmp_path / "whole", tmp_path / "broken", {"env": {"OUTAGE": "1"}}
    train(*flags, *into(whole), **options)
    for _ in range(2):
        train(*flags, *into(broken), "--exit-interval=3", **options)
    assert all(row["rollout/failed_ratio"] == 0.5 for row in read_metrics(broken))
    assert trained(whole) == trained(broken)


def test_a_pool_is_not_dropped_silently(partial_run, after_two_steps):
    flags = [*partial_run.synchronous("single"), "--load", after_two_steps]
    assert "--partial-rollout" in refusal(*flags)


@pytest.mark.slow
def test_a_synchronous_run_goes_on_with_a_pool(partial_run, tmp_path):
    train(*partial_run.synchronous("single"), *into(tmp_path), "--exit-interval=1")
    train(*partial_run("single"), *into(tmp_path))
    assert_spans_versions(trained(tmp_path))
    assert_trains_each_prompt_once(tmp_path)


def test_the_audit_names_a_difference_in_the_pool(after_two_steps, tmp_path):
    original = iteration(after_two_steps, 2)
    changed = shutil.copytree(original, tmp_path / original.name)
    arrays = load_file(part := changed / "pool" / "part_00000.safetensors")
    arrays["0"][-1] += 1
    save_file(arrays, part)
    forge(changed)
    status, report = audit("compare", original, changed)
    assert status == 1 and report["differences"]
    assert all(found["key"].startswith("pool/part_00000") for found in report["differences"])


def children():
    lists = Path("/proc/self/task").glob("*/children")
    return {child for path in lists for child in path.read_text().split()}


def train_from_python(model, prompts, folder):
    during, run_step, before = set(), Loop._run_step, children()
    Loop._run_step = lambda loop: during.update(children()) or run_step(loop)
    megatron_rl.train(
        **{"hf_checkpoint": model, "prompt_data": prompts, "environment": f"{CODE}:Tally"},
        **{"train_iters": 2, "grpo_prompts_per_step": 2, "grpo_group_size": 3, "save": folder},
        **{"partial_rollout": True, "partial_rollout_slice_len": 1, "rollout_max_response_len": 24},
    )
    return during - before, children() - before


@pytest.mark.slow
@pytest.mark.skipif(not any(Path("/proc/self/task").glob("*/children")), reason="needs Linux")
def test_parked_episodes_leave_no_worker_behind(partial_run, prompt_file, tmp_path):
    inputs = (partial_run.model("environment"), prompt_file, tmp_path)
    during, after = on_ranks(1, train_from_python, *inputs)
    assert any(log["turns"] for log in stored_pool(iteration(tmp_path, 2))[0])
    assert during and not after


FIXTURE = FIXTURES / "checkpoint_v3"


def fixture_flags(checkpoint=FIXTURE):
    flags = ["--config", FIXTURE / "config.yaml", "--hf-checkpoint", FIXTURE / "model"]
    flags += ["--prompt-data", FIXTURE / "prompts.jsonl", "--tools", f"{FIXTURE}/tools.py:TOOLS"]
    return [*flags, "--load", checkpoint]


def test_a_checkpoint_of_format_3_resumes_whole(tmp_path):
    saved = iteration(FIXTURE, 1)
    logs, finished = stored_pool(saved)
    assert manifest(saved)["format_version"] == 3 and finished and any(x["ended"] for x in logs)
    told = [r["value"] for log in logs if log["is_mid_turn"] for r in log["results"].values()]

    train(*fixture_flags(), "--save", tmp_path / "again", prepare=save_at_once)
    again = iteration(tmp_path / "again", 1)
    assert differing_state(saved, again) == [] and stored_pool(again) == (logs, finished)

    output = train(*fixture_flags(), *into(tmp_path), "--train-iters=4").output
    samples = [s for n in (1, 2, 3) for s in megatron_rl.load_rollouts(tmp_path / f"{n}.pt")[0]]
    assert "start again" not in output and restarts(tmp_path) == 0
    assert dict(pool_index(saved)["born"]).keys() <= set(groups_of(samples))
    assert told and set(told) <= {message["content"] for s in samples for message in s.messages}


def edit_index(pool, **changes):
    (pool / "index.json").write_text(json.dumps(pool_index(pool.parent) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


PART = "part_00000.safetensors"
DAMAGE = {
    "later": (partial(edit_index, format_version=2), "format version 2"),
    "index": (lambda pool: cut_short(pool / "index.json"), "index.json is damaged"),
    "part": (lambda pool: cut_short(pool / PART), f"{PART} is damaged"),
    "no_contents": (lambda pool: save_file({}, pool / PART), f"{PART} is damaged"),
    "stranger": (partial(edit_index, born=[[99, 0]]), "is damaged"),
}


@pytest.mark.parametrize("case", [name if name == "later" else slow(name) for name in DAMAGE])
def test_a_pool_that_cannot_be_read_is_refused(tmp_path, case):
    """Its checksums are made to hold, so that the pool's own reader must notice."""
    damage, cause = DAMAGE[case]
    checkpoint = shutil.copytree(iteration(FIXTURE, 1), iteration(tmp_path, 1))
    damage(checkpoint / "pool")
    forge(checkpoint)
    assert cause in refusal(*fixture_flags(checkpoint), "--train-iters=2", "--save", tmp_path / "b")


@pytest.mark.slow
def test_a_changed_byte_in_the_pool_is_refused(tmp_path):
    checkpoint = shutil.copytree(iteration(FIXTURE, 1), iteration(tmp_path, 1))
    cut_short(checkpoint / "pool" / PART)
    assert f"pool/{PART} has another" in refusal(
        *fixture_flags(checkpoint), "--save", tmp_path / "b"
    )


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, ["--partial-rollout"]), slow(2, ["--partial-rollout", *LAG]), slow(2, LAG)],
    ids=str,
)
def test_no_step_trains_on_the_scores_of_a_reward_that_was_since_edited(
    run_flags, tmp_path, ranks, more
):
    def train_to(step, name, least):
        source = f"def compute_score(solution_str):\n    return {least} + len(solution_str) % 2\n"
        (tmp_path / name).write_text(source)
        flags = ["--custom-rm-path", f"{tmp_path / name}:compute_score", f"--train-iters={step}"]
        return train(*run_flags, *more, *flags, *into(tmp_path / "run"), ranks=ranks).output

    train_to(1, "reward.py", 0)
    assert "has changed" not in train_to(2, "moved.py", 0)
    assert "--custom-rm-path has changed" in train_to(7, "moved.py", 100)
    steps = trained(tmp_path / "run", 7)
    assert all(sample.reward >= 100 for step in steps[2:] for sample in step)
    assert sorted(number for step in steps for number in groups_of(step)) == list(range(14))
