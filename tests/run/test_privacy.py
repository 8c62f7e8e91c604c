"""What leaves a real run: its files, its console, its report, and what W&B would upload."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from megatron_rl import load_rollouts
from megatron_rl.cli import main
from megatron_rl.config import variables
from megatron_rl.metrics.sinks import ID_FILE, run_id
from megatron_rl.util import secrets
from megatron_rl.util.secrets import MASK
from tests.support.checkpoints import assert_same_run, assert_same_training, into
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.ranks import free_port, launch
from tests.support.rows import write_rows
from tests.support.runs import command, read_lines, read_metrics, train, try_train
from tests.support.secrets import OFFLINE, files_with, wandb_records

# It needs the real values, and quotes them in the error that half of its calls raise.
JUDGE = """
def judge(solution_str, api_key, db, **_):
    assert api_key.startswith("Zq") and "bob:Zq" in db["url"]
    if len(solution_str) % 3 == 0:
        raise ValueError(f"{api_key} is refused by {db}")
    return len(solution_str) % 2
"""
IN_PROMPT = "Zq0x9Lm0Pa55w"
KEY = "Zq81xLm0Pa55"
# Each of these fails, in its own way, with the key in the cause.
QUOTING = """
import os

from megatron_rl import Unscorable

KEY = os.environ["JUDGE_KEY"]

def judge(solution_str, api_key, **_):
    assert api_key == KEY
    if len(solution_str) % 3 and len(solution_str) > 3:
        raise ValueError(f"{KEY} is refused")
    return KEY if len(solution_str) % 3 else 1

def lenient_judge(solution_str, api_key, **_):
    assert api_key == KEY
    return KEY if len(solution_str) % 3 == 0 else len(solution_str) % 2

def stop_in_step_4(groups):
    if groups[0][0].policy_version == 3:
        raise KeyError(KEY)
    return [[sample.reward - 0.5 for sample in group] for group in groups]

class Refused:
    def reset(self, seed, **_):
        self._way = seed % 3

    def add(self, a: int, b: int) -> int:
        "Adds.\\n\\nArgs:\\n    a: One.\\n    b: Two."
        if self._way != 1:
            raise Unscorable(f"{KEY} has expired")
        return a + b

    def echo(self, text: str) -> str:
        "Repeats.\\n\\nArgs:\\n    text: It."
        return self.add(1, 2)

    def get_reward(self):
        if self._way == 1:
            raise ValueError(f"{KEY} is refused")
        return 1

class Erring(Refused):
    def add(self, a: int, b: int) -> int:
        "Adds.\\n\\nArgs:\\n    a: One.\\n    b: Two."
        raise ValueError(f"{KEY} is refused")

    def get_reward(self):
        return self._way

class Returning(Refused):
    def get_reward(self):
        return KEY if self._way == 1 else 1
"""


@pytest.fixture
def server():
    """Scores on loopback, and refuses every fourth request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(200 if len(seen) % 4 else 401)
            self.end_headers()
            self.wfile.write(b"1")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{http.server_port}", seen
        http.shutdown()


def as_typed(words):
    sys.argv = ["megatron-rl", *map(str, words)]  # wandb reads it.
    command(words)


def wandb_ids(folder):
    return {path.stem for path in folder.glob("wandb/offline-run-*/*.wandb")}


def test_a_run_leaves_no_secret_anywhere_and_sends_no_text(run_flags, tmp_path, server):
    (address, requests), out = server, tmp_path / "out"
    (tmp_path / "judge.py").write_text(JUDGE)
    rows = [{"prompt": f"a private question {n}", "label": "1"} for n in range(4)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [data if str(flag).endswith("prompts.jsonl") else flag for flag in run_flags]

    def run(version, *more):
        keys = [f"Zq{version}x{n}Lm0Pa55w" for n in range(8)]
        kwargs = {"api_key": "$JUDGE_KEY", "db": {"url": f"postgres://bob:{keys[0]}@localhost"}}
        words = [
            *(
                "train",
                *flags,
                "--rm-type=remote_rm",
                "--custom-rm-path",
                tmp_path / "judge.py:judge",
            ),
            *("--rm-url", f"http://bob:{keys[1]}@{address}/?key={keys[2]}"),
            *("--rm-kwargs", json.dumps(kwargs), "--rollout-stop", f"x://{keys[3]}@y"),
            *("--apply-chat-template-kwargs", json.dumps({"token": keys[4]})),
            *("--system-prompt", f"a private x://a:{IN_PROMPT}@b", "--wandb-project=tests"),
            *("--wandb-exp-name", f"http://localhost/?token={keys[5]}", "--save", out / "run"),
            *("--save-hf", out / "model", "--save-debug-rollout-data", out / "{rollout_id}.pt"),
        ]
        outcome = launch(1, as_typed, [*words, *more], env=OFFLINE | {"JUDGE_KEY": keys[6]})
        assert outcome.statuses == [0], outcome.output
        assert requests[-1][0] == f"/?key={keys[2]}" and requests[-1][1].startswith("Basic ")
        (out / f"{version}.log").write_text(outcome.output)
        return keys

    keys = run(1, "--exit-interval=1")
    uploaded = wandb_records(out / "run")
    assert repr(read_metrics(out / "run")[0]["actor/grad_norm"]).encode() in uploaded
    assert files_with(out / "run/wandb", "a private") == []
    assert not list((out / "run/wandb").rglob("*.table.json"))

    keys += run(2)  # Every key is another.
    assert "resume:" in (out / "2.log").read_text() and len(wandb_ids(out / "run")) == 1
    assert main(["report", str(out / "run"), "-o", str(out / "run.html")]) == 0
    assert files_with(out, *keys) == []
    # A recording has what the model read, and so the system prompt.
    assert all(path.endswith(".pt") for path in files_with(out, IN_PROMPT))
    assert files_with(out, "$JUDGE_KEY")


@pytest.fixture
def quoting(tmp_path):
    (tmp_path / "own.py").write_text(QUOTING)
    return tmp_path / "own.py"


def published(outcome, folder):
    """Adds the console and the report to the run's files."""
    (folder / "console.log").write_text(outcome.output)
    assert main(["report", str(folder), "-o", str(folder / "run.html")]) == 0
    return folder


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_the_causes_of_failures_are_masked_everywhere(run_flags, quoting, tmp_path, ranks):
    folder = tmp_path / "run"
    flags = [*run_flags, *into(folder), "--train-iters=4", "--custom-rm-path", f"{quoting}:judge"]
    flags += ["--custom-advantage-function-path", f"{quoting}:stop_in_step_4"]
    flags += ["--rm-kwargs", json.dumps({"api_key": KEY})]
    outcome = try_train(*flags, ranks=ranks, env={"JUDGE_KEY": KEY})
    assert 0 not in outcome.statuses
    assert files_with(published(outcome, folder), KEY) == []
    assert f"KeyError: '{MASK}'" in read_lines(folder / "status.json")[0]["message"]
    quoted = {Path(path).name for path in files_with(folder, f"{MASK} is refused")}
    assert quoted >= {"samples.jsonl", "warnings.jsonl", "0.pt", "console.log", "run.html"}


def play(run_flags, talker, environment, folder, **options):
    flags = [flag for flag in run_flags if flag not in ("--rm-type", "exact")]
    flags += ["--hf-checkpoint", talker("example"), "--environment", environment, *into(folder)]
    flags += ["--train-iters=1", "--grpo-prompts-per-step=6", "--log-samples=6", "--max-turns=2"]
    flags += ["--lockstep-episodes"]  # Or the cache's metrics would vary with timing.
    flags += ["--rm-type=exact", "--apply-chat-template-kwargs", '{"key": "$JUDGE_KEY"}']
    return published(train(*flags, env={"JUDGE_KEY": KEY}, **options), folder)


@pytest.mark.parametrize("name", ["Refused", slow("Returning")])
def test_the_cause_of_an_episodes_failure_is_masked(run_flags, talker, quoting, tmp_path, name):
    folder = play(run_flags, talker, f"{quoting}:{name}", tmp_path / "run")
    assert files_with(folder, KEY) == []
    failed = [sample for sample in load_rollouts(folder / "0.pt")[0] if sample.failure]
    assert {sample.outcome for sample in failed} == {"failed", "unscorable"}
    assert all(MASK in sample.failure for sample in failed)


def without_masking():
    secrets._Found.hide = lambda _, secret: secret
    variables.remember = lambda _: None


@pytest.mark.slow
def test_a_tools_error_is_masked_in_the_logs_but_not_for_the_model(
    run_flags, talker, quoting, tmp_path
):
    a = play(run_flags, talker, f"{quoting}:Erring", tmp_path / "a")
    b = play(run_flags, talker, f"{quoting}:Erring", tmp_path / "b", prepare=without_masking)
    assert files_with(a, KEY) == [str(a / "0.pt")]
    assert str(b / "samples.jsonl") in files_with(b, KEY)
    assert_same_run(a, b, last=1)


def test_masking_changes_no_training_and_no_resume(run_flags, quoting, tmp_path):
    a, b, env = tmp_path / "a", tmp_path / "b", {"JUDGE_KEY": KEY}
    prompt = ["--system-prompt", f"x://a:{IN_PROMPT}@b"]
    flags = [*run_flags, *prompt, "--custom-rm-path", f"{quoting}:lenient_judge"]
    flags += ['--rm-kwargs={"api_key": "$JUDGE_KEY"}']
    train(*flags, "--save", a, env=env, prepare=without_masking)
    train(*flags, "--save", b, "--exit-interval=1", env=env)
    output = train("--config", b / "config.yaml", *prompt, env=env).output
    assert "resume:" in output and "changed:" not in output
    assert files_with(a, IN_PROMPT) and not files_with(b, IN_PROMPT, KEY)
    assert_same_training(a, b, last=2)


def test_samples_go_to_wandb_on_request_and_a_reused_path_is_a_new_run(run_flags, tmp_path):
    folder = tmp_path / "run"
    flags = [*run_flags, "--save", folder, "--wandb-project=tests"]
    train(*flags, "--train-iters=1", env=OFFLINE)
    first = wandb_ids(folder)
    shutil.rmtree(folder)
    train(*flags, "--wandb-log-samples", env=OFFLINE)
    assert len(first | wandb_ids(folder)) == 2
    for row in read_metrics(folder):
        assert repr(row["actor/grad_norm"]).encode() in wandb_records(folder)
    paths = folder.glob("wandb/offline-run-*/**/samples_*.table.json")
    tables = [json.loads(path.read_text()) for path in paths]
    shown = [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["data"]]
    assert sorted(row["response"] for row in shown) == sorted(
        row["response"] for row in read_lines(folder / "samples.jsonl")
    )


def test_a_stored_wandb_run_goes_on(tmp_path, monkeypatch):
    """The first id is that which a folder without a salt was given."""
    monkeypatch.setattr(type(tmp_path), "resolve", lambda _: "/runs/first")
    assert run_id(tmp_path, resumes=True, was_logged=True) == "421782a0529dce03"
    shutil.copy(FIXTURES / "wandb_v1" / ID_FILE, tmp_path)
    assert run_id(tmp_path, resumes=True, was_logged=True) == "4481ca198885caa7"
    fresh = run_id(tmp_path, resumes=False, was_logged=False)
    assert run_id(tmp_path, resumes=True, was_logged=True) == fresh != "4481ca198885caa7"


def test_a_missing_wandb_key_is_refused_before_the_model_loads(run_flags, tmp_path, server):
    address, requests = server
    env = OFFLINE | {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://{address}"}
    env |= {"WANDB_API_KEY": "", "NETRC": str(tmp_path / "none"), "WANDB_CONFIG_DIR": str(tmp_path)}
    outcome = try_train(*run_flags, "--wandb-project=tests", "--save", tmp_path / "run", env=env)
    assert outcome.statuses == [2] and "set WANDB_API_KEY" in outcome.output, outcome.output
    assert "model:" not in outcome.output and not (tmp_path / "run").exists() and not requests

    (tmp_path / "none").write_text(f"machine {address}\n login user\n password {'a' * 40}\n")
    outcome = try_train(*run_flags, "--wandb-project=tests", "--lr=-1", env=env)
    assert "--lr" in outcome.output and "--wandb-project" not in outcome.output


@pytest.mark.slow
def test_a_run_goes_on_when_wandb_cannot_be_reached(run_flags, tmp_path):
    env = OFFLINE | {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    env |= {"WANDB_API_KEY": "a" * 40, "WANDB_CONFIG_DIR": str(tmp_path), "WANDB_INIT_TIMEOUT": "3"}
    output = train(*run_flags, "--wandb-project=tests", "--save", tmp_path / "run", env=env).output
    assert output.count("cannot write to Weights & Biases") == 1
    assert len(read_metrics(tmp_path / "run")) == 2
