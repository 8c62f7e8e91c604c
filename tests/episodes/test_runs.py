"""Whole runs of episodes keep a run's guarantees."""

import gc
import os
import signal
import threading
from functools import partial

import pytest
import torch

from megatron_rl import load_rollouts
from megatron_rl.cli import main
from megatron_rl.episodes.renderer import Renderer
from megatron_rl.run.loop import Loop
from tests.support import reference
from tests.support.audits import audit
from tests.support.backend import EP, GPP, LAYOUTS
from tests.support.checkpoints import differing_state, into, iteration, timeless_metrics
from tests.support.paths import FIXTURES
from tests.support.ranks import launch
from tests.support.rows import write_rows
from tests.support.runs import read_metrics, refusal, train, try_train

pytestmark = pytest.mark.megatron

CODE = FIXTURES / "episodes.py"
TOOLS = ["--tools", f"{CODE}:TOOLS", "--rm-type=exact"]
ENVIRONMENT = ["--environment", f"{CODE}:Tally"]
AGENT = ["--custom-agent-function-path", f"{CODE}:forking"]
DELAYS = {"TOOL_DELAY": "0.1"}
SPLIT = ["--rollout-num-gpus=1", "--rl-generation-lag=1"]
slow = pytest.mark.slow


def tokens(folder, steps=3):
    recorded = (load_rollouts(folder / f"{step}.pt")[0] for step in range(steps))
    return [(s.prompt_tokens, s.response_tokens, s.reward) for step in recorded for s in step]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        LAYOUTS["pp2"],
        *(pytest.param(*LAYOUTS[name], marks=slow) for name in ("one", "dp2", "tp2", "ep2")),
        pytest.param(*LAYOUTS["pp2_ep2"], marks=slow),
        pytest.param(2, ["--train-backend=hf"], marks=slow),
        pytest.param(2, [*LAYOUTS["tp2"][1], "--lockstep-episodes"], marks=slow),
        pytest.param(1, ["--inference-dynamic-batching-max-requests=3"], marks=slow),
        pytest.param(2, SPLIT, marks=slow),
        pytest.param(3, ["--rollout-num-gpus=2", "--rl-generation-lag=1", GPP, 2], marks=slow),
    ],
    ids=str,
)
def test_neither_delays_nor_the_layout_change_a_token(
    episode_flags, talker, tmp_path, ranks, flags
):
    model = talker("example", "mixtral") if EP in flags else talker("example")
    common, is_split = [*episode_flags, *TOOLS, "--hf-checkpoint", model], SPLIT[1] in flags
    train(*common, *(SPLIT if is_split else []), *into(tmp_path / "a"), ranks=1 + is_split)
    train(*common, *flags, *into(tmp_path / "b"), ranks=ranks, env=DELAYS)
    assert tokens(tmp_path / "a") == tokens(tmp_path / "b")
    rows = read_metrics(tmp_path / "b")
    assert all(row["rollout/turns/mean"] > 1 and row["actor/grad_norm"] > 0 for row in rows)
    assert is_split or all(row["actor/rollout_logprob_diff"] < 1e-4 for row in rows)


@pytest.mark.parametrize("way", [AGENT, pytest.param(TOOLS, marks=slow)], ids=["agent", "tools"])
def test_an_adapter_learns_the_sampled_tokens_from_a_teacher(episode_flags, talker, tmp_path, way):
    student, teacher = talker("example"), talker("example", "mixtral")
    flags = [*episode_flags, *way, "--hf-checkpoint", student, "--train-iters=1", "--lora-rank=2"]
    flags += ["--opd-teacher-load", teacher, "--opd-teacher-only", "--audit-trail"]
    train(*flags, *into(tmp_path))
    segments = load_rollouts(tmp_path / "0.pt")[0]
    ours, theirs = (
        torch.cat(
            [reference.log_probs(model, s)[torch.tensor(s.loss_mask).bool()] for s in segments]
        )
        for model in map(reference.load, (student, teacher))
    )
    (row,), expected = read_metrics(tmp_path), (ours - theirs).mean().item()
    assert len(ours) < sum(len(segment.response_tokens) for segment in segments)
    assert row["actor/teacher_kl"] == pytest.approx(expected, rel=1e-3) and abs(expected) > 1e-3
    status, report = audit("updates", tmp_path)
    assert (status, report["steps"][0]["verdict"]) == (0, "teacher only")


def test_a_teacher_is_alone_where_the_environment_has_no_reward(episode_flags, talker, tmp_path):
    (tmp_path / "idle.py").write_text("class Idle:\n    def reset(self, **row): ...\n")
    flags = [*episode_flags, "--environment", f"{tmp_path}/idle.py:Idle", "--train-iters=1"]
    flags += TOOLS[:2]
    flags += ["--opd-teacher-load", talker("example", "mixtral")]
    assert "teacher only" in refusal(*flags, "--grpo-filter-groups-with-same-reward")
    assert ", alone" in train(*flags, "--save", tmp_path / "run", "--audit-trail").output
    assert audit("updates", tmp_path / "run")[0] == 0


def die_in_step_3():
    step = Loop._step

    def dying(loop, watch):
        if loop.state.step == 2:
            loop.saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return step(loop, watch)

    Loop._step = dying


@slow
@pytest.mark.parametrize(
    ("way", "ranks", "extra"),
    [
        (ENVIRONMENT, 1, []),
        (TOOLS, *LAYOUTS["dp2"]),
        (AGENT, *LAYOUTS["pp2"]),
        (AGENT, 1, ["--train-backend=hf"]),
        (ENVIRONMENT, 2, SPLIT),
    ],
    ids=["environment", "tools-dp2", "agent-pp2", "agent-hf", "environment-split"],
)
def test_a_killed_run_resumes_to_the_bit_and_passes_the_audit(
    episode_flags, tmp_path, way, ranks, extra
):
    flags = [*episode_flags, *way, *extra, "--train-iters=4", "--save-interval=1", "--audit-trail"]
    whole, broken, options = (
        tmp_path / "whole",
        tmp_path / "broken",
        {"ranks": ranks, "env": DELAYS},
    )
    train(*flags, *into(whole), **options)
    assert try_train(*flags, *into(broken), prepare=die_in_step_3, **options).statuses[0] != 0
    assert "resume:" in train(*flags, *into(broken), **options).output
    assert differing_state(iteration(whole, 4), iteration(broken, 4)) == []
    assert tokens(whole, 4) == tokens(broken, 4)
    assert audit("updates", broken)[0] == 0


@slow
def test_a_recording_of_forks_injects_and_replays(episode_flags, tmp_path):
    first, flags = tmp_path / "first", [*episode_flags, *AGENT]
    train(*flags, *into(first))
    assert max(row["rollout/segments/mean"] for row in read_metrics(first)) > 1
    inject = ["--ci-inject-rollout-data-path", first / "{rollout_id}.pt"]
    inject += ["--ci-inject-rollout-data-min-match-ratio=1"]
    train(*flags, *inject, "--save", tmp_path / "injected", env=DELAYS)
    replay = ["--load-debug-rollout-data", first / "{rollout_id}.pt"]
    train(*flags, *replay, "--save", tmp_path / "replayed")
    assert differing_state(iteration(first, 3), iteration(tmp_path / "injected", 3)) == []
    norms = [
        [r["actor/grad_norm"] for r in read_metrics(tmp_path / n)] for n in ("first", "replayed")
    ]
    assert norms[0] == norms[1]
    other = try_train(*flags, *inject, "--seed=7")
    assert other.statuses == [1] and "match" in other.output


def test_failed_episodes_count_in_training_and_in_evaluation(model_flags, tmp_path):
    rows = [{"prompt": "Go.", "start": 100, "fault": fault} for fault in ("reset", "raise", "")]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [*model_flags, *ENVIRONMENT, "--prompt-data", data, "--grpo-prompts-per-step=3"]
    flags += ["--custom-rm-path", f"{CODE}:total", "--train-iters=1"]
    flags += ["--eval-prompt-data", "held", data, "--eval-interval=1"]
    outcome = train(*flags, *into(tmp_path))
    row, (samples, _) = read_metrics(tmp_path)[-1], load_rollouts(tmp_path / "0.pt")
    scored = [sample for sample in samples if sample.outcome != "failed"]
    assert row["experience_pipeline/episode_failures"] == 8 == len(samples) - len(scored)
    assert row["eval/held/episode_failures"] == 2
    assert "no such level" in outcome.output and row["eval/held/turns/mean"] > 0
    assert min(s.reward for s in scored) >= 200  # Its own reward, and the function's of its state.
    assert row["rollout/reward/mean"] == sum(s.reward for s in scored) / 12
    assert row["experience_pipeline/experience_count"] == 12
    assert row["rollout/response_length/mean"] == sum(sum(s.loss_mask or ()) for s in samples) / 12


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=slow) for seed in (2, 3))])
def test_an_agent_that_can_overrun_learns_not_to(episode_flags, prompt_file, tmp_path, seed):
    flags = [*episode_flags, "--custom-agent-function-path", f"{CODE}:unwary", "--max-turns=2"]
    flags += ["--train-iters=8", "--lr=1e-2", "--grpo-group-size=8", "--seed", seed]
    flags += ["--eval-prompt-data", "held", prompt_file, "--n-samples-per-eval-prompt=8"]
    output = train(*flags, "--eval-temperature=1", *into(tmp_path)).output
    overruns = []
    for step, row in ((0, read_metrics(tmp_path)[0]), (8, read_metrics(tmp_path)[-1])):
        samples, _ = load_rollouts(tmp_path / f"eval_{step}.pt")
        last_turns = [sample.messages[-1]["content"] for sample in samples]
        solved = sum(text.startswith("a") for text in last_turns)
        overruns.append(sum("tool_call" in text for text in last_turns))
        assert row["eval/held/reward/mean@8"] == solved / 48 == row["eval/held/pass@1"]
        assert row["eval/held/reward_failures"] == overruns[-1]
        assert f"{solved / 48:.2f} {'after 8 steps' if step else 'before training'}" in output
    assert overruns[1] < overruns[0] / 2 and f"({overruns[0]} failed)" in output


@slow
@pytest.mark.parametrize(
    "flags",
    [["--grpo-kl-beta=0.1"], ["--use-rollout-routing-replay", "--grpo-entropy-term-weight=0.1"]],
    ids=["kl", "routes"],
)
def test_an_episode_that_failed_before_its_first_turn_trains_nothing(
    model_flags, talker, tmp_path, flags
):
    data = write_rows(tmp_path / "rows.jsonl", [{"fault": fault} for fault in ("reset", "")])
    flags = [*model_flags, *flags, *ENVIRONMENT, "--prompt-data", data, "--audit-trail"]
    train(*flags, "--hf-checkpoint", talker("example", "mixtral"), "--save", tmp_path / "run")
    rows = read_metrics(tmp_path / "run")
    assert [row["experience_pipeline/reward_failures"] for row in rows] == [4] * 3
    assert all(0 < row["actor/grad_norm"] < 1e3 for row in rows)


@slow
def test_a_step_whose_episodes_all_fail_ends_every_rank_with_the_cause(model_flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go.", "fault": "reset"}] * 2)
    outcome = try_train(*model_flags, *ENVIRONMENT, "--prompt-data", data, ranks=2)
    assert outcome.statuses == [1, 1] and "no such level" in outcome.output


def train_and_wait_for_threads(flags):
    status = main(["train", *map(str, flags)])
    gc.collect()
    left = [thread for thread in threading.enumerate() if thread.name == "workers"]
    for thread in left:
        thread.join(10)
    return status, any(thread.is_alive() for thread in left)


@slow
@pytest.mark.parametrize(("extra", "status"), [([], 0), (["--rollout-max-context-len=9"], 2)])
def test_a_run_that_ends_or_is_refused_leaves_nothing_running(episode_flags, extra, status):
    outcome = launch(1, train_and_wait_for_threads, [*episode_flags, *TOOLS, *extra])
    assert outcome.values == [(status, False)] and "Task was destroyed" not in outcome.output


def break_rendering(rank):
    if os.environ["RANK"] == str(rank):
        Renderer.encode = lambda *_, **__: 1 / 0


@slow
@pytest.mark.parametrize(
    ("layout", "way"), [("dp2", TOOLS), ("pp2", TOOLS), ("tp2", AGENT)], ids=["dp2", "pp2", "agent"]
)
def test_a_fault_of_our_own_ends_every_rank(episode_flags, layout, way):
    flags, prepare = [*episode_flags, *way, *LAYOUTS[layout][1]], partial(break_rendering, 0)
    outcome = try_train(*flags, ranks=2, prepare=prepare)
    assert all(outcome.statuses) and "ZeroDivisionError" in outcome.output


@slow
def test_a_replica_without_episodes_finishes(episode_flags, talker, tmp_path):
    flags = [*episode_flags, *TOOLS, "--hf-checkpoint", talker("example", "mixtral"), EP, 2]
    train(*flags, "--grpo-prompts-per-step=1", "--save", tmp_path, ranks=2, env=DELAYS)
    assert len(read_metrics(tmp_path)) == 3


@slow
def test_equal_rewards_give_no_gradient_however_the_episodes_fork(episode_flags, tmp_path):
    (tmp_path / "agent.py").write_text(
        "from tests.fixtures.episodes import forking\n"
        "def level(**given):\n    return forking(**given) | {'reward': 0.35}\n"
    )
    train(*episode_flags, AGENT[0], f"{tmp_path}/agent.py:level", "--save", tmp_path / "run")
    assert [row["actor/grad_norm"] for row in timeless_metrics(tmp_path / "run")] == [0] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rm-type=exact"], "--max-turns needs --tools"),
        ([*TOOLS, *AGENT], "an agent brings its own tools"),
        ([*TOOLS, "--no-apply-chat-template"], "the chat template opens each turn"),
        (["--tools", f"{CODE}:nothing", "--rm-type=exact"], "nothing"),
        pytest.param([*TOOLS, "--rollout-max-context-len=9"], "leaves no room", marks=slow),
        pytest.param([*TOOLS, "--rollout-max-context-len=9999"], "above the model's", marks=slow),
    ],
)
def test_what_cannot_work_is_refused(episode_flags, flags, cause):
    assert cause in refusal(*episode_flags, *flags)
