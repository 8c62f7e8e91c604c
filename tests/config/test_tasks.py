"""Named tasks in a config file and in Python."""

import pytest

from megatron_rl import InputError
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags, to_settings, to_yaml, without_prompts
from megatron_rl.config.python_settings import read_python_settings
from megatron_rl.util.problems import Problems

TOP = "hf-checkpoint: m\ntrain-iters: 2\nsave: run\nrm-type: math\nrollout-max-response-len: 9\n"
TWO = """
max-turns: 3
eval-interval: 5
tasks:
  math: {prompt-data: math.jsonl, weight: 3, eval-prompt-data: {aime: aime.jsonl}}
  password:
    prompt_data: [a$$.jsonl, $FOLDER/b.jsonl]
    rm-type: null
    custom-rm-path: r.py:f
    rm-kwargs: {api_key: $KEY}
    tools: t.py:f
    rollout-max-response-len: 010
    system-prompt: Pay $5 at 12:30.
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", "data")
    monkeypatch.setenv("KEY", "k3y-0f-the-t4sk-s3cret")

    def from_text(text, *flags):
        (tmp_path / "c.yaml").write_text(text)
        return checked(parse_flags(["--config", str(tmp_path / "c.yaml"), *flags]))

    return from_text


def test_the_top_level_is_the_default_of_each_task_that_has_a_use_for_it(read):
    config, notes = read(TOP + TWO)
    math, other = config.by_task.values()
    assert [task.weight for task in config.tasks.values()] == [3, 1] and not notes
    assert config.spec.response_limits == {"math": 9, "password": 10}
    assert (math.reward.rm_type, other.reward.rm_type) == ("math", None)
    assert (math.episodes.max_turns, other.episodes.max_turns) == (None, 3)
    assert other.data.prompt_data == ("a$.jsonl", "data/b.jsonl")
    assert other.data.system_prompt == "Pay $5 at 12:30."
    assert other.reward.rm_kwargs == {"api_key": "k3y-0f-the-t4sk-s3cret"}


def test_the_stored_settings_give_the_same_run_and_hold_no_secret(read):
    config = read(TOP + TWO)[0]
    stored = to_yaml(config)
    assert read(stored)[0] == config and "s3cret" not in stored
    assert "Pay" not in str(without_prompts(to_settings(config)))
    assert "s3cret" not in to_yaml(read(TOP + TWO.replace("$KEY", "an0ther-s3cret-k3y"))[0])


def test_a_flag_that_every_task_overrides_is_noted(read):
    notes = read(TOP + "tasks: {a: {prompt-data: a, rm-type: exact}}", "--max-turns=2")[1]
    assert notes == ["--max-turns, --rm-type change nothing: each task has its own, or needs none"]


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ("[a, b]", "tasks must give each name its settings"),
        ("{a: a.jsonl}", "tasks must give each name its settings"),
        ("{a/b: {prompt-data: a}}", "a task's name must be"),
        ("{a: {prompt-data: a}, a: {prompt-data: b}}", "a is set twice"),
        ("{a: {prompt-data: a, prompt_data: b}}", "prompt_data is set twice"),
        ("{a: &a {prompt-data: a}, b: {<<: *a}}", "merge keys"),
        ("{a: {prompt-data: a, weight: -1}}", "task a: weight must be a number"),
        ("{a: {prompt-data: a, weight: 0}}", "every task has a weight of 0"),
        ("{a: {prompt-data: a, rm-kwargs: {key: '***masked***'}}}", "task a, in --config: "),
        ("{a: {prompt-data: a, lr: 1}}", "task a: --lr is the same for all tasks"),
        ("{a: {prompt-data: a, rollout-temperature: 1}}", "is the same for all tasks"),
        ("{a: {prompt-data: a, tasks: {b: {}}}}", "is the same for all tasks"),
        ("{a: {prompt-data: a, rm-typ: exact}}", "task a: .*--rm-type"),
        ("{a: {prompt-data: a}, b: {}}", "task b: name its prompts"),
        ("{a: {prompt-data: a}, b: {prompt-data: b, rm-type: null}}", "task b: choose the reward"),
        ("{a: {prompt-data: a}, b: {prompt-data: b, max-turns: 2}}", "task b: --max-turns needs"),
        ("{a: {prompt-data: a}, b: {prompt-data: b}}\neval-prompt-data: {t: t}", "both have"),
        ("{a: {prompt-data: a}}\nprompt-data: new", "none would read new"),
        ("\n  a:\n    system-prompt: Be #1", "quote the text"),
    ],
)
def test_what_cannot_be_meant_is_refused(read, tasks, cause):
    with pytest.raises(InputError, match=cause):
        read(f"{TOP}tasks: {tasks}")


def test_python_gives_a_task_rows_and_functions():
    rows, problems = [{"prompt": "Hi"}], Problems()
    tasks = {"a": {"prompt_data": rows, "rewards": [len], "rm_type": None, "weight": 0.5}}
    config = read_python_settings({"rm_type": "math", "tasks": tasks}, problems)
    own = config.by_task["a"]
    assert not problems and (config.tasks["a"].weight, own.reward.rm_type) == (0.5, None)
    assert (own.data.prompt_data[0].value, own.reward.custom_rm_path[0].value) == (rows, len)


def test_a_later_file_changes_a_task_and_leaves_the_rest(read, tmp_path):
    (tmp_path / "later.yaml").write_text(
        "tasks: {math: {rm-type: exact}, password: {weight: 0}, new: {prompt-data: n.jsonl}}"
    )
    config, _ = read(TOP + TWO, "--config", str(tmp_path / "later.yaml"))
    assert {name: task.weight for name, task in config.tasks.items()} == {"math": 3, "new": 1}
    math = config.by_task["math"]
    assert (math.reward.rm_type, math.data.prompt_data) == ("exact", ("math.jsonl",))


def test_names_that_yaml_takes_for_equal_are_different_tasks(read):
    names = ["on", "yes", "1", "1.0"]
    config, _ = read(TOP + "tasks:\n" + "".join(f"  {n}: {{prompt-data: d{n}}}\n" for n in names))
    assert {n: own.data.prompt_data for n, own in config.by_task.items()} == {
        name: (f"d{name}",) for name in names
    }


def test_a_set_on_the_command_line_goes_to_no_task_by_chance(read):
    with pytest.raises(InputError, match="which task grades the set"):
        read(TOP + TWO, "--eval-prompt-data", "all", "math.jsonl")
    config, _ = read(TOP + TWO + "eval-prompt-data: {a: a}", "--eval-prompt-data", "b", "b")
    assert config.by_task["password"].evaluation.eval_prompt_data == (("b", "b"),)
