"""`megatron_rl.train` gives the command line's bits, and leaves its process fit for more."""

import json
import logging
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest

import megatron_rl
from megatron_rl import InputError
from megatron_rl.config.python_settings import read_python_settings
from megatron_rl.data.sources import open_sources
from megatron_rl.util.problems import Problems
from tests.support.checkpoints import assert_same_training, differing_state, iteration
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.processes import BIN, ON_CPU, run
from tests.support.ranks import on_ranks
from tests.support.runs import read_lines, read_metrics, refusal, train
from tests.support.talkers import save_talker

SHORT = {"train_iters": 2, "grpo_prompts_per_step": 2, "grpo_group_size": 4, "lr": 1e-3}
SHORT |= {"rollout_max_response_len": 8, "adam_eps": 1e-4}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT.items()] + ["--fp32"]
SCRIPT = """
import json, sys
import megatron_rl

model, data, out, settings = sys.argv[1:]
rows, wanted = [json.loads(line) for line in open(data)], "ef"

def letter(completions, **_):
    return [float(sum(map(completion.count, wanted))) for completion in completions]

train = lambda **more: megatron_rl.train(hf_checkpoint=model, **json.loads(settings) | more)
try:
    train(prompt_data=[*rows, {"prompt": 7.5j}], rewards=letter)
except megatron_rl.InputError as error:
    sys.stdout.write(f"caught {error}\\n")
for name in "ab":
    result = train(prompt_data=rows, rewards=letter, save=f"{out}/{name}")
sys.stdout.write(f"returned {result.step} {len(result.metrics)} {result.checkpoint.name}\\n")
"""


def assert_trained_alike(first, second, step=2):
    assert_same_training(first, second, step)
    assert read_lines(first / "samples.jsonl") == read_lines(second / "samples.jsonl")
    assert any(row.get("actor/grad_norm") for row in read_metrics(first))


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, {"pipeline_model_parallel_size": 2}), slow(1, {})], ids=str
)
@pytest.mark.long
def test_a_script_under_torchrun_trains_twice_with_the_command_lines_bits(
    tiny, prompt_file, tmp_path, ranks, layout
):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [BIN / "torchrun", "--standalone", f"--nproc-per-node={ranks}", "script.py"]
    settings = json.dumps(SHORT | layout | {"fp32": True})
    env = ON_CPU | {"OMP_NUM_THREADS": "1"}
    done = run(*launcher, tiny("llama"), prompt_file, ".", settings, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("caught <python>:rows, row 7: ") == ranks
    assert done.stdout.count("returned 2 2 iter_0000002") == ranks
    flags = [*FLAGS, "--hf-checkpoint", tiny("llama"), "--prompt-data", prompt_file]
    flags += [f"--pipeline-model-parallel-size={ranks}", "--save", tmp_path / "cli"]
    train(*flags, "--custom-rm-path", f"{FIXTURES}/monitored.py:letter", ranks=ranks)
    for name in "ab":
        assert_trained_alike(tmp_path / "cli", tmp_path / name)
    message = refusal("--config", tmp_path / "a/config.yaml")
    assert "<python>:letter was an object given to megatron_rl.train" in message


def children():
    listed = Path(f"/proc/{os.getpid()}/task").glob("*/children")
    stats = [Path(f"/proc/{pid}/stat") for file in listed for pid in file.read_text().split()]
    return [stat for stat in stats if stat.read_text().rpartition(")")[2].split()[0] != "Z"]


def several_runs(model, prompt_file, folder):
    import datasets

    def letter(completions, letters, **_):
        return [float(sum(map(completion.count, letters))) for completion in completions]

    rows, common = read_lines(prompt_file), SHORT | {"hf_checkpoint": model, "fp32": True}
    logging.getLogger("torch").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    reward = partial(letter, letters="ef")
    dataset = datasets.Dataset.from_list(rows[::-1]).select(range(5, -1, -1))
    settings = common | {"rewards": [reward], "save": folder / "a", "exit_signal_handler": True}
    settings |= {"eval_prompt_data": {"held": rows[:2]}, "save_hf": folder / "model"}
    stopped = megatron_rl.train(**settings, prompt_data=dataset, exit_interval=1)
    with pytest.raises(InputError, match="cannot load the reward") as kept:
        megatron_rl.train(**common, prompt_data=rows, rewards=[reward, lambda a, b, c: 1])
    ended = megatron_rl.train(**settings, prompt_data=prompt_file)
    assert (stopped.step, stopped.save_hf) == (1, None)
    assert ended.metrics == read_metrics(folder / "a") and ended.save_hf == folder / "model"
    assert logging.getLogger("torch").level == logging.INFO
    assert not sys.modules["megatron.core.parallel_state"].is_initialized()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
    deadline = time.monotonic() + 20
    while children() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert kept and not children()


@pytest.mark.megatron
def test_one_process_stops_is_refused_and_resumes_and_leaves_nothing_behind(
    tiny, prompt_file, tmp_path
):
    on_ranks(1, several_runs, tiny("llama"), prompt_file, tmp_path)
    flags = [*FLAGS, "--hf-checkpoint", tiny("llama"), "--prompt-data", prompt_file]
    train(*flags, "--custom-rm-path", f"{FIXTURES}/monitored.py:letter", "--save", tmp_path / "b")
    assert differing_state(iteration(tmp_path / "a", 2), iteration(tmp_path / "b", 2)) == []


def local_episodes(model, prompt_file, folder, way_in):
    bonus = 0.25

    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        return a + b + 1000

    class Counter:
        def reset(self, **_):
            self.calls = 0

        def add(self, a: int, b: int) -> int:
            """Adds.

            Args:
                a: One number.
                b: Another.
            """
            self.calls += 1
            return a + b + 1000

    def agent(base_url, prompt):
        from urllib.request import Request, urlopen

        body = json.dumps({"messages": [{"role": "user", "content": str(prompt)}]}).encode()
        kind = {"Content-Type": "application/json"}
        urlopen(Request(f"{base_url}/chat/completions", body, kind)).read()
        return {"reward": bonus}

    def calls(environments, **_):
        return [bonus + environment.calls for environment in environments]

    code = {
        "tools": {"tools": [add], "rewards": lambda completions, **_: [bonus] * len(completions)},
        "environment": {"environment": Counter, "rewards": calls},
        "agent": {"agent": agent},
    }
    settings = SHORT | {"hf_checkpoint": model, "max_turns": 3, "prompt_data": prompt_file}
    return megatron_rl.train(**settings, **code[way_in], save=folder).metrics


@pytest.mark.parametrize("way_in", [slow("tools"), "environment", slow("agent")])
def test_episodes_take_code_that_was_defined_right_there(prompt_file, tmp_path, way_in):
    model = save_talker(tmp_path / "model", "example")
    metrics = on_ranks(1, local_episodes, model, prompt_file, tmp_path / "run", way_in)
    assert all(row["rollout/reward/min"] >= 0.25 for row in metrics)
    shown = read_lines(tmp_path / "run/samples.jsonl")
    results = [[m["content"] for m in r["conversations"][0] if m["role"] == "tool"] for r in shown]
    assert way_in == "agent" or any("1003" in one for one in results)
    if way_in == "environment":
        assert {row["reward"] for row in shown} >= {0.25, 1.25, 2.25}


def test_a_refusal_lists_every_problem(tiny):
    lock = threading.Lock()
    with pytest.raises(InputError) as refused:
        megatron_rl.train(
            hf_checkpoint=tiny("llama"),
            prompt_data=[{"prompt": "a"}],
            rewards=lambda completions, **_: [lock.locked()],
            train_iter=2,
            rollout_max_response_len=8,
            lr="fast",
            bf16=1,
            num_layers=3,
        )
    causes = ["cannot be sent", "mean --train-iters?", "true or false", "--lr: exp", "disagrees"]
    assert [c in p for c, p in zip(causes, refused.value.args, strict=True)] == [True] * 5


ROWS = [{"prompt": "a"}]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"rm_kwargs": {"allowed": {"a", "b"}}}, "rm_kwargs= cannot take a set"),
        ({"rm_kwargs": {"points": {1: 2}}}, "only text as keys"),
        ({"prompt_data": [f"{n}+1=?" for n in range(2000)]}, "'0+1=?', which is no file"),
        ({"prompt_data": ["Natalia sold clips. " * 20]}, "a list of rows such as"),
        ({"prompt_data": "Natalia sold clips. " * 20}, "File name too long"),
        ({"prompt_data": {"train": ROWS}}, 'dataset["train"]'),
        ({"prompt_data": pandas.DataFrame(ROWS)}, "cannot take a DataFrame"),
        ({"eval_prompt_data": ROWS}, 'a name for each set, as in {"test": rows}'),
    ],
)
def test_an_object_in_the_wrong_form_gets_one_refusal(tiny, given, cause):
    sound = {"prompt_data": ROWS, "rewards": lambda completions, **_: [0], "train_iters": 1}
    with pytest.raises(InputError) as refused:
        megatron_rl.train(
            **sound | given, hf_checkpoint=tiny("llama"), rollout_max_response_len=8, lrate=1
        )
    (problem,) = [problem for problem in refused.value.args if "--lrate" not in problem]
    assert cause in problem


def test_numpys_numbers_are_taken_as_pythons():
    rows = [{"prompt": "a", "label": np.int64(3), "tests": np.array([1, 2])}]
    settings = {"prompt_data": rows, "lr": np.float32(0.5), "rm_kwargs": {"by": np.float32(2)}}
    config = read_python_settings(settings, problems := Problems())
    assert not problems and config.optimizer.lr == 0.5 and config.reward.rm_kwargs == {"by": 2}
    (source,) = open_sources(*config.data.prompt_data, ["prompt"], print)
    assert json.dumps(list(source.rows)) == '[[1, {"prompt": "a", "label": 3, "tests": [1, 2]}]]'
