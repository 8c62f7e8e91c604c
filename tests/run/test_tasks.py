"""Runs of several tasks keep their shares, and all of a run's guarantees."""

import shutil
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from safetensors.numpy import load_file

from megatron_rl import load_rollouts
from megatron_rl.cli import main
from tests.support.audits import audit
from tests.support.backend import LAYOUTS
from tests.support.checkpoints import differing_state, into, iteration, manifest
from tests.support.paths import FIXTURES
from tests.support.pools import pool_index, stored_pool
from tests.support.ranks import launch
from tests.support.rows import write_rows
from tests.support.runs import command, read_lines, read_metrics, refusal, save_at_once, train
from tests.support.tasks import GROUPS, LENGTH, PARTIAL, STEPS, WEIGHTS, three_tasks

pytestmark = pytest.mark.megatron

DYNAMIC = ["--dynamic-sampling-max-rounds=2"]
SPLIT = ["--rollout-num-gpus=1", "--rl-generation-lag=1"]
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture
def configure(talker, tmp_path):
    return three_tasks(talker, tmp_path)


def samples(folder, steps=STEPS):
    return [load_rollouts(folder / f"{step}.pt")[0] for step in range(steps)]


def tokens(folder):
    return [
        (s.task, s.index, s.prompt_tokens, s.response_tokens, s.reward)
        for step in samples(folder)
        for s in step
    ]


def assert_exact_shares(folder):
    counts = Counter()
    for number, (step, row) in enumerate(
        zip(samples(folder), read_metrics(folder)[1:], strict=True), 1
    ):
        own = Counter(task for task, _ in {(sample.task, sample.group_index) for sample in step})
        counts += own
        for task, weight in WEIGHTS.items():
            assert abs(counts[task] - Fraction(number * GROUPS * weight, 6)) < 1
            assert row[f"task/{task}/prompts"] == own[task]


@pytest.mark.parametrize(
    ("ranks", "flags", "mode"),
    [
        (*LAYOUTS["pp2"], []),
        pytest.param(*LAYOUTS["dp2"], PARTIAL + DYNAMIC, marks=long),
        *(pytest.param(*LAYOUTS[name], DYNAMIC, marks=slow) for name in ("dp2", "tp2")),
        pytest.param(*LAYOUTS["tp2"], PARTIAL, marks=slow),
        pytest.param(2, ["--train-backend=hf"], [], marks=slow),
        pytest.param(2, ["--rollout-num-gpus=1", "--lockstep-episodes"], [], marks=slow),
    ],
    ids=str,
)
def test_any_layout_gives_the_same_samples_in_exact_shares(configure, tmp_path, ranks, flags, mode):
    train(*configure(), *mode, *into(tmp_path / "a"))
    train(
        *configure(), *mode, *flags, *into(tmp_path / "b"), ranks=ranks, env={"TOOL_DELAY": ".05"}
    )
    assert tokens(tmp_path / "a") == tokens(tmp_path / "b")
    assert_exact_shares(tmp_path / "b")
    assert any(row.get("task/words/passed_over_ratio") for row in read_metrics(tmp_path / "b"))


def test_each_task_has_its_own_prompts_limits_rewards_and_figures(configure, tmp_path):
    output = train(*configure(), *into(tmp_path / "run"), "--audit-trail").output
    assert "task:     words, with 50.0% of the prompts" in output
    first, *rows = read_metrics(tmp_path / "run")
    assert "eval/said/reward/mean@1" in first and "eval/called/pass@2" not in first
    assert {"eval/called/turns/mean", "eval/said/rewards/is_odd/mean"} <= rows[-1].keys()
    assert not any("task/words/turns/mean" in row for row in rows)
    longest = Counter()
    for step, row in zip(samples(tmp_path / "run"), rows, strict=True):
        words = [sample for sample in step if sample.task == "words"]
        assert [s.reward for s in words] == [len(s.response) % 2 for s in words]
        mean = sum(sample.reward for sample in words) / len(words)
        assert row["task/words/reward/mean"] == row["task/words/rewards/is_odd/mean"] == mean
        for sample in step:
            prompt = bytes(token for token in sample.prompt_tokens if token < 256)
            assert sample.task in str(sample.prompt) and bool(sample.messages) != (sample in words)
            longest[sample.task] = max(
                longest[sample.task], sum(sample.loss_mask or [len(sample.response_tokens)])
            )
            longest[sample.task, "prompt"] = len(prompt)
    assert longest["words"] == 3 < longest["agent"] <= 8 and longest["tools"] > 3
    assert longest["words", "prompt"] < longest["tools", "prompt"] - 40  # It is shown no tools.
    assert {row["task"] for row in read_lines(tmp_path / "run/samples.jsonl")} == WEIGHTS.keys()
    assert audit("updates", tmp_path / "run")[0] == 0
    assert main(["report", f"{tmp_path}/run", "-o", f"{tmp_path}/page.html"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "Reward: tools" in page and "words: --system-prompt" in page

    replay = ["--load-debug-rollout-data", tmp_path / "run/{rollout_id}.pt"]
    train(*configure(), *replay, "--save", tmp_path / "again")
    again = read_metrics(tmp_path / "again")
    for key in ("actor/grad_norm", "task/words/reward/mean"):
        assert [row[key] for row in again] == [row[key] for row in rows]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, [], marks=long),
        pytest.param(2, [*PARTIAL, *DYNAMIC], marks=slow),
        pytest.param(2, [*SPLIT, *DYNAMIC], marks=slow),
        pytest.param(2, [*SPLIT, *PARTIAL], marks=slow),
    ],
    ids=str,
)
def test_a_run_with_a_curriculum_resumes_to_the_bit(configure, tmp_path, ranks, flags):
    flags = [*configure(), *flags]
    train(*flags, *into(tmp_path / "a"), ranks=ranks)
    train(*flags, *into(tmp_path / "b"), "--exit-interval=2", ranks=ranks)
    assert manifest(iteration(tmp_path / "b", 2))["format_version"] == 3
    train(*flags, *into(tmp_path / "b"), ranks=ranks)
    assert differing_state(iteration(tmp_path / "a", STEPS), iteration(tmp_path / "b", STEPS)) == []
    assert tokens(tmp_path / "a") == tokens(tmp_path / "b")
    assert_exact_shares(tmp_path / "b")


@long
@pytest.mark.parametrize("mode", [[], pytest.param(PARTIAL, marks=slow)], ids=str)
def test_a_file_is_scored_and_the_run_goes_on_with_a_filtered_one(configure, tmp_path, mode):
    run, scores = tmp_path / "run", tmp_path / "scores_{name}.jsonl"
    train(*configure(), *mode, *into(run), "--exit-interval=2")
    words = {"eval-prompt-data": {"all": f"{tmp_path}/words.jsonl"}, "n-samples-per-eval-prompt": 4}
    evaluation = ["eval", *configure(words=words), "--load", run, "--save-scores", scores]
    evaluation.append("--rl-prompts-per-eval=1")  # As a run's config.yaml may have it.
    outcome = launch(1, command, evaluation)
    rows = read_lines(tmp_path / "scores_all.jsonl")
    assert [row["prompt"] for row in rows] == ["words 0", "words 1", "words 2"]
    mean = sum(row["mean_reward"] for row in rows) / 3
    assert f"eval/all/reward/mean@4: {mean:.4f}" in outcome.output
    assert "would replace" in launch(1, command, evaluation).output

    write_rows(tmp_path / "kept.jsonl", rows[2:])
    flags = [*configure(words={"prompt-data": f"{tmp_path}/kept.jsonl"}), *mode, *into(run)]
    assert "in the task words" in (said := refusal(*flags)) and "--reset-data-position" in said
    flags.append("--reset-data-position")
    assert "at the beginning of the data" in train(*flags, "--exit-interval=3").output
    assert "at the beginning of the data" not in train(*flags).output
    third, fourth = samples(run)[2:]
    assert {s.prompt for s in third + fourth if s.task == "words"} == {"words 2"}
    assert min(s.group_index for s in third) < GROUPS
    assert not {s.group_index for s in third} & {s.group_index for s in fourth}
    assert len(manifest(iteration(run, STEPS))["run_state"]["learning_rates"]) == STEPS

    write_rows(tmp_path / "kept.jsonl", rows[1:])
    assert "in the task words" in refusal("--config", run / "config.yaml", "--train-iters=5")


@long
def test_a_task_whose_reward_breaks_is_named_and_the_others_train_on(configure, tmp_path):
    flags = configure(words={"eval-prompt-data": None})
    (tmp_path / "rewards.py").write_text(LENGTH.replace("% 2", "% 0"))
    train(*flags, "--save", tmp_path / "run")
    warned = {row["kind"]: row["message"] for row in read_lines(tmp_path / "run/warnings.jsonl")}
    assert [kind for kind in warned if "failures" in kind] == ["words/failures"]
    assert warned["words/failures"].startswith("task words: ")
    assert "ZeroDivisionError" in warned["words/failures"]


def test_a_tasks_bad_row_is_refused_with_its_name(configure):
    assert "task tools: " in refusal(*configure(tools={"rm-type": "gsm8k"}))


@long
def test_a_stored_run_of_tasks_resumes_whole_and_replays(tmp_path, monkeypatch):
    for name in ("checkpoint_v3", "checkpoint_v3_tasks"):  # One has the other's model and data.
        stored = shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(stored)
    flags = ["--config=config.yaml", "--save-debug-rollout-data", tmp_path / "{rollout_id}.pt"]
    train(*flags, "--load=.", "--save=../again", prepare=save_at_once)
    saved, again = iteration(stored, 2), iteration(tmp_path / "again", 2)
    assert differing_state(saved, again) == [] and stored_pool(again) == stored_pool(saved)
    np.testing.assert_equal(
        *(load_file(folder / "curriculum.safetensors") for folder in (saved, again))
    )

    train(*flags, "--load=.", "--save=../on", "--train-iters=4")
    later = [sample for step in (2, 3) for sample in load_rollouts(tmp_path / f"{step}.pt")[0]]
    assert dict(pool_index(saved)["born"]).keys() <= {sample.group_index for sample in later}
    assert Counter(sample.task for sample in later) == {"plain": 4, "tools": 8}

    train(*flags, "--load-debug-rollout-data={rollout_id}.parquet", "--save=../replay")
    for key in ("actor/grad_norm", "task/plain/prompts", "task/tools/response_length/mean"):
        found, expected = (
            [row[key] for row in read_metrics(f)] for f in (tmp_path / "replay", stored)
        )
        assert found == pytest.approx(expected, rel=1e-4)


TYPED_AGENT = """
import dataclasses, json, urllib.request

Output = dataclasses.make_dataclass("Output", ["text"])


def act(base_url, prompt):
    urllib.request.urlopen(f"{base_url}/responses", json.dumps({"input": prompt}).encode())
    return {"answer": Output("x") if prompt[-1] in "024" else "x"}
"""


@long
def test_an_answer_that_is_an_object_fails_by_name(configure, tmp_path):
    (tmp_path / "typed.py").write_text(TYPED_AGENT)
    agent = {"custom-agent-function-path": f"{tmp_path}/typed.py:act", "rm-type": "exact"}
    flags = configure(agent=agent | {"weight": 15})
    output = train(*flags, "--train-iters=2", *into(tmp_path / "run")).output
    assert "cannot grade the agent's 'answer' of class Output" in output
    own = [s for step in samples(tmp_path / "run", 2) for s in step if s.task == "agent"]
    assert {(s.prompt[-1] in "024", bool(s.failure), s.reward) for s in own} == {
        (True, True, 0),
        (False, False, 1),
    }
