"""What a run shows of itself as it goes: samples, warnings and the profiler's trace."""

import gzip
import json
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from megatron_rl import load_rollouts
from megatron_rl.config import Config
from megatron_rl.metrics.sinks import JsonlSink
from megatron_rl.run.watchdog import Watchdog
from tests.support.backend import PP
from tests.support.checkpoints import differing_state, iteration
from tests.support.paths import FIXTURES
from tests.support.rows import write_rows
from tests.support.runs import read_lines, refusal, train


def warnings_in(folder):
    path = folder / "warnings.jsonl"
    return [(row["kind"], row["step"]) for row in read_lines(path)] if path.exists() else []


def test_samples_are_the_recorded_ones_in_any_layout_and_after_a_resume(run_flags, tmp_path):
    flags = [*run_flags, "--grpo-prompts-per-step=3", "--train-iters=3"]
    one, two = tmp_path / "one", tmp_path / "two"
    train(*flags, "--save", one, "--save-debug-rollout-data", one / "{rollout_id}.pt")
    train(*flags, "--save", two, "--save-interval=1", ranks=2)
    train(*flags, "--save", two, "--ckpt-step=1", ranks=2)
    shown = read_lines(one / "samples.jsonl")
    assert shown == read_lines(two / "samples.jsonl")
    assert len(read_lines(two / "superseded_samples.jsonl")) == 16
    assert [(row["step"], row["index"], row["response"], row["reward"]) for row in shown] == [
        (step + 1, sample.index, sample.response, sample.reward)
        for step in range(3)
        for sample in load_rollouts(one / f"{step}.pt")[0][:8]
    ]
    for row in shown:
        group = [other["reward"] for other in shown if other["group"] == row["group"]]
        assert (row["advantage"] > 0) == (row["reward"] > sum(group) / len(group))


def test_text_stays_text_in_the_file_and_in_tensorboard(run_flags, tmp_path):
    prompt = "# a\n![b](c)\r<script>\x1b[2J\x9b\u2028é"
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "label": "1"}])
    flags = [data if str(flag).endswith("prompts.jsonl") else flag for flag in run_flags]
    train(*flags, "--log-samples=1", "--train-iters=1", "--save", tmp_path / "run")
    content = (tmp_path / "run/samples.jsonl").read_text(encoding="utf-8")
    assert "é" in content and content.replace("\n", "").isprintable()
    assert [row["prompt"] for row in read_lines(tmp_path / "run/samples.jsonl")] == [prompt] * 4
    (event,) = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tensors("samples")
    page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
    assert "![b](c)" in page and "&lt;script&gt;" in page and "<img" not in page


def test_a_resume_drops_a_line_that_was_cut_short(tmp_path):
    log = JsonlSink(tmp_path / "samples.jsonl")
    log.append(1, [{"a": "\ud800"}])
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 2, "a')
    assert log.rewind_to(2) == 1 and log.read() == [{"step": 1, "a": "\ud800"}]


ZERO = ["--custom-rm-path", f"{FIXTURES}/monitored.py:zero", "--rm-weights", 0, 1]
LETTER = ["--custom-rm-path", f"{FIXTURES}/monitored.py:letter", "--rm-weights", 0, 1]
TIRES = ["--custom-rm-path", f"{FIXTURES}/monitored.py:tires", "--rm-weights", 0, 1]
ROOMY = ["--rollout-max-response-len=200"]


@pytest.mark.parametrize(
    ("flags", "kinds", "cause"),
    [
        (ROOMY, [], ""),
        ([*ROOMY, *ZERO], ["constant_rewards"], "cannot read the answers"),
        (ZERO, ["constant_rewards", "truncation"], "--rollout-max-response-len 8 is too low"),
        ([*LETTER, "--lr=0.03", "--train-iters=20"], ["entropy_collapse"], "--lr is probably"),
        ([*ROOMY, "--update-weights-interval=9", "--lr=0.01"], ["drift"], "too old"),
        ([*ROOMY, *TIRES], ["failures"], "up from 0%. The commonest cause: tires raised Timeout"),
    ],
    ids=["sound", "constant", "truncated", "collapse", "stale", "failing"],
)
def test_each_warning_fires_once_on_its_fault(run_flags, tmp_path, flags, kinds, cause):
    done = train(*run_flags, "--train-iters=5", *flags, "--save", tmp_path)
    found = [kind for kind, _ in warnings_in(tmp_path)]
    assert found == kinds or (kinds == ["entropy_collapse"] and found.count(kinds[0]) == 1)
    assert done.output.count("\nwarning:") == len(found) and cause in done.output


def test_a_resumed_run_warns_as_an_unbroken_one(run_flags, tmp_path):
    flags = [*run_flags, *ZERO, "--train-iters=5", "--exit-interval=2", "--save", tmp_path]
    outputs = [train(*flags).output for _ in range(3)]
    assert [output.count("\nwarning:") for output in outputs] == [0, 2, 0]
    assert warnings_in(tmp_path) == [("constant_rewards", 3), ("truncation", 3)]


def kinds_for(rows, config=None):
    found = []
    watchdog = Watchdog(config or Config(), lambda step, kind, message: found.append((kind, step)))
    for row in rows:
        watchdog.write(row["step"], row)
    return found


def test_the_quickstart_has_no_warning_before_its_task_is_learned():
    rows = read_lines(FIXTURES / "quickstart_run/metrics.jsonl")
    trained = [row for row in rows if "rollout/reward/mean" in row]
    learned = next(row["step"] for row in trained if row["rollout/reward/mean"] > 0.9)
    assert learned > 10 and all(step >= learned for _, step in kinds_for(rows))
    # Its responses are cut from the start, and do well all the same. If that grows, it is a fault.
    grown = [row | {"rollout/truncated_ratio": 0} if row["step"] < 6 else row for row in rows]
    assert kinds_for(grown)[0] == ("truncation", 7)
    drifting = [row | {"actor/rollout_logprob_diff": 0.03} for row in rows]
    assert kinds_for(drifting)[0] == ("drift", 3)
    in_bf16 = replace(Config(), model=replace(Config().model, bf16=True))
    assert "drift" not in dict(kinds_for(drifting, in_bf16))


def test_rewards_that_are_alike_since_samples_fail_are_put_down_to_that():
    rows = read_lines(FIXTURES / "quickstart_run/metrics.jsonl")
    row = next(row for row in rows if "rollout/reward/mean" in row)
    row |= {"experience_pipeline/zero_variance_ratio": 1, "rollout/failed_ratio": 1}
    said = {}
    watchdog = Watchdog(Config(), lambda step, kind, message: said.update({kind: message}))
    for step in (1, 2, 3):
        watchdog.write(step, row)
    assert said["constant_rewards"].endswith("Most samples failed or could not be scored.")


def test_the_trace_names_the_phases_of_its_steps_and_changes_no_bit(run_flags, tmp_path):
    flags = [*run_flags, "--train-iters=4", PP, 2]
    train(*flags, "--save", tmp_path / "plain", ranks=2)
    traced = ["--profile", "--use-pytorch-profiler", "--profile-ranks=1"]
    traced += ["--profile-step-start=1", "--profile-step-end=3"]
    train(*flags, *traced, "--save", tmp_path / "run", ranks=2)
    assert differing_state(iteration(tmp_path / "plain", 4), iteration(tmp_path / "run", 4)) == []
    (trace,) = (tmp_path / "run/profile").iterdir()
    assert trace.name == "rank_1.steps_2-3.pt.trace.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = [event["name"] for event in events]
    assert [names.count(phase) for phase in ("step", "sync_weight", "rollout")] == [2, 2, 2]
    assert "train" in names and any(name.startswith("aten::") for name in names)


def test_a_trace_that_could_not_be_written_is_refused(run_flags):
    message = refusal(*run_flags, "--profile", "--profile-ranks=1")
    assert "--profile needs --save" in message and "none of the 2 steps" in message
    assert "--profile-ranks must be below the world size of 1" in message
