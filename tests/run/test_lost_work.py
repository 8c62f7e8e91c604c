"""A failure keeps the finished steps, and ends in a message."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from megatron_rl.backends.megatron import libraries
from megatron_rl.runtime.report import print_once
from tests.support.checkpoints import checkpoint_names, differing_state, iteration, timeless_metrics
from tests.support.marks import slow
from tests.support.ranks import on_ranks, started
from tests.support.rewards import score, suite
from tests.support.rows import write_rows
from tests.support.runs import command, refusal, train, try_train
from tests.support.tiny import TEMPLATE

SPLIT = ["--rollout-num-gpus=1", "--rl-generation-lag=1"]


def failure(*flags, status=1, ranks=1, **options):
    outcome = try_train(*flags, ranks=ranks, **options)
    assert outcome.statuses == [status] * ranks and "Traceback" not in outcome.output, (
        outcome.output
    )
    return outcome.output


@pytest.mark.parametrize("backend", [pytest.param("megatron", marks=pytest.mark.megatron), "hf"])
def test_weights_that_are_not_finite_never_replace_a_checkpoint(run_flags, tiny, tmp_path, backend):
    flags = [*run_flags, "--hf-checkpoint", tiny("qwen3"), "--train-backend", backend]
    flags += ["--save", tmp_path / "run", "--max-checkpoints-to-keep=1"]
    train(*flags, "--train-iters=1")
    output = failure(*flags, "--adam-eps=1e-50", "--save-hf", tmp_path / "out")
    assert "step 2 left weights that are not finite" in output
    assert checkpoint_names(tmp_path / "run") == ["iter_0000001"]
    assert not (tmp_path / "out").exists()


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, []), slow(2, ["--train-iters=3", "--update-weights-interval=3", "--async-save", *SPLIT])],
)
def test_a_failed_evaluation_keeps_the_steps_and_is_made_up(run_flags, tmp_path, ranks, more):
    (tmp_path / "r.py").write_text(
        "import os\ndef f(solution_str, ground_truth):\n"
        "    assert ground_truth != os.environ['FAILS']\n    return len(solution_str)"
    )
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "1", "label": "held"}])
    flags = [*run_flags, "--custom-rm-path", f"{tmp_path}/r.py:f", "--skip-eval-before-train"]
    flags += ["--eval-prompt-data", "quiz", held, "--eval-interval=2", *more]
    run, unbroken, last = tmp_path / "run", tmp_path / "unbroken", 1 + ranks
    output = failure(*flags, "--save", run, ranks=ranks, env={"FAILS": "held"})
    assert "in the evaluation quiz at step 2, no sample got a reward" in output
    assert "step 2 is saved" in output and checkpoint_names(run) == ["iter_0000002"]
    for folder in (run, unbroken):
        train(*flags, "--save", folder, ranks=ranks, env={"FAILS": ""})
    assert timeless_metrics(run) == timeless_metrics(unbroken)
    assert differing_state(iteration(run, last), iteration(unbroken, last)) == []


@pytest.mark.megatron
@pytest.mark.parametrize(("ranks", "more"), [(1, []), (2, SPLIT)])
def test_a_row_that_the_template_refuses_is_named(run_flags, tmp_path, ranks, more):
    picky = "{{ 1 // 0 if messages[-1].content.startswith('4') }}" + TEMPLATE
    (tmp_path / "picky.jinja").write_text(picky)
    flags = [*run_flags, "--train-iters=3", "--no-rollout-shuffle", "--save", tmp_path / "run"]
    longest = [{"prompt": "1" * 20, "label": 1}]  # Start-up renders the longest prompt.
    flags += ["--prompt-data", write_rows(tmp_path / "b.jsonl", longest)]
    flags += ["--chat-template", tmp_path / "picky.jinja", *more]
    output = failure(*flags, status=2, ranks=ranks)
    assert "prompts.jsonl, line 5: the chat template refuses" in output
    assert checkpoint_names(tmp_path / "run") == ["iter_0000002"]
    (tmp_path / "picky.jinja").write_text(TEMPLATE)
    assert "after step 2" in train(*flags, ranks=ranks).output


def test_a_worker_that_fails_to_restart_once_costs_no_other_sample(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, pathlib\nmark = pathlib.Path(__file__ + '.died')\n"
        "if mark.exists():\n    mark.unlink()\n    raise OSError('no licence')\n"
        "def f(solution_str):\n"
        "    if solution_str == 'die':\n        mark.touch()\n        os._exit(1)\n    return 1"
    )
    assert score(suite(f"{tmp_path}/r.py:f"), ["a", "die", "b", "c"])[0] == [1, 0, 1, 1]


@pytest.mark.parametrize("value", ["1e308", "10**400"])
def test_a_reward_near_a_floats_limit_is_a_failure(tmp_path, value):
    (tmp_path / "r.py").write_text(f"def f(solution_str): return {value} if solution_str else 1")
    found, _, (note,) = score(suite(f"{tmp_path}/r.py:f"), ["a", "b", ""])
    assert found == [0, 0, 1] and "within ±1e+100" in note


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def with_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_reward_that_is_stuck_in_c_ends_with_its_rank(run_flags, tmp_path, sent, status):
    (tmp_path / "r.py").write_text(
        "import os, pathlib\ndef f(solution_str):\n"
        "    pathlib.Path(__file__).with_name(f'{os.getpid()}.pid').touch()\n    return 9**9**9"
    )
    words = ["train", *run_flags, "--custom-rm-path", f"{tmp_path}/r.py:f", "--rm-timeout=900"]
    with started(1, command, words, with_ctrl_c) as ((rank,), wait):
        (found,) = eventually(lambda: list(tmp_path.glob("*.pid")))
        os.kill(rank.pid, sent)
        try:
            assert wait(60).statuses == [status] and eventually(lambda: has_ended(found.stem))
        finally:
            if not has_ended(found.stem):
                os.kill(int(found.stem), signal.SIGKILL)


def with_files_up_to(size):
    """A write then fails as on a full disk, but with EFBIG."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--save-hf={}/out", "cannot write the export"),
        ("--save-debug-rollout-data={}/{{rollout_id}}.pt", "cannot write the recording"),
        ("--save-debug-rollout-data={}/{{rollout_id}}.parquet", "cannot write the recording"),
        ("--save={}", "config.yaml"),
    ],
)
def test_a_full_disk_is_named(run_flags, tmp_path, flag, cause):
    flags = [*run_flags, flag.format(tmp_path), "--train-backend=hf"]
    if cause == "config.yaml":
        train(*flags, "--train-iters=1")
    output = failure(*flags, prepare=partial(with_files_up_to, 1800))
    assert cause in output and "File too large" in output
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*staging")]


def test_a_recording_that_cannot_be_written_keeps_the_steps_before_it(run_flags, tmp_path):
    (tmp_path / "1.pt" / "taken").mkdir(parents=True)
    flags = [*run_flags, f"--save-debug-rollout-data={tmp_path}/{{rollout_id}}.pt"]
    assert "step 1 is saved" in failure(*flags, "--save", tmp_path / "run")
    shutil.rmtree(tmp_path / "1.pt")
    for name in ("run", "unbroken"):
        train(*flags, "--save", tmp_path / name)
    assert differing_state(*(iteration(tmp_path / name, 2) for name in ("run", "unbroken"))) == []


def test_an_export_that_failed_in_mid_run_is_made_up(run_flags, tmp_path):
    (tmp_path / "hf_0").mkdir()
    (tmp_path / "hf_0" / "notes.txt").touch()
    flags = [*run_flags, "--save", tmp_path / "run", "--save-interval=1", "--train-backend=hf"]
    flags += ["--save-hf", tmp_path / "hf_{rollout_id}"]
    assert try_train(*flags).statuses != [0]
    assert checkpoint_names(tmp_path / "run") == ["iter_0000001"]
    shutil.rmtree(tmp_path / "hf_0")
    train(*flags)
    assert [len(list((tmp_path / f"hf_{n}").glob("*.safetensors"))) for n in (0, 1)] == [1, 1]


@pytest.mark.parametrize("flag", ["--rm-timeout", "--distributed-timeout-minutes"])
def test_a_wait_that_no_timer_takes_is_refused(run_flags, flag):
    assert "up to 1000000" in refusal(*run_flags, flag, 9999999)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", {}, "cannot load the tokenizer"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "must be a token id"),
        ("generation_config.json", {"eos_token_id": [1, None]}, "must be a token id"),
    ],
)
def test_a_models_broken_file_is_named(run_flags, tiny, tmp_path, file, content, cause):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    assert cause in refusal(*run_flags, "--hf-checkpoint", folder)


def without_flock():
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.flock = refuse


def test_a_start_removes_its_own_partial_files_and_needs_no_flock(run_flags, tmp_path):
    own = ["run/.config.yaml.7.partial", "run/audit_rollouts/.3.parquet.7.partial"]
    own += ["kept/.r9.pt.7.partial", "out/.megatron_rl_staging/0"]
    others = ["kept/.other9.pt.7.partial", "run/notes.partial"]
    for name in own + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    flags = ["--save", tmp_path / "run", "--save-hf", tmp_path / "out", "--exit-interval=1"]
    flags += [f"--save-debug-rollout-data={tmp_path}/kept/r{{rollout_id}}.pt"]
    assert "cannot be locked" in train(*run_flags, *flags, prepare=without_flock).output
    assert [name for name in own + others if (tmp_path / name).exists()] == others


def test_an_error_is_printed_where_nothing_can_be_locked(tmp_path, monkeypatch, capsys):
    (tmp_path / "attempt_0").mkdir()
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "attempt_0/0/error.json"))
    with patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "")):
        print_once("error: x")
    assert capsys.readouterr().err == "error: x\n"


def meet_a_broken_apex(folder):
    """Megatron imports amp_C before Apex, and expects no error but an ImportError."""
    sys.path.insert(0, folder)
    for name in ("apex", "amp_C"):
        sys.modules.pop(name, None)
    libraries.problem_with.cache_clear()
    with patch("torch.cuda.is_available", return_value=True):
        libraries.hide_unusable()
    with pytest.raises(ImportError):
        __import__("amp_C")
    return libraries.library_notes()


def test_a_broken_apex_is_hidden_with_a_note(tmp_path):
    for name in ("apex", "amp_C"):
        (tmp_path / f"{name}.py").write_text("raise OSError('built for another CUDA')")
    (note,) = on_ranks(1, meet_a_broken_apex, str(tmp_path))
    assert note.startswith("apex is not used") and "another CUDA" in note


def as_release(rendering):
    from megatron_rl.planning import identity
    from megatron_rl.run import training as run

    def as_it_was(plan):
        found = identity.run_identity(plan) | {identity.RENDERING: rendering}
        return {name: value for name, value in found.items() if name != identity.RENDERING or value}

    run.run_identity = as_it_was


@pytest.mark.parametrize("rendering", [pytest.param(None, marks=pytest.mark.slow), 2])
def test_an_older_checkpoint_resumes_with_data_that_is_now_read_otherwise(
    run_flags, tmp_path, rendering
):
    def write(name, answer, rows):
        write_rows(tmp_path / name, [{"prompt": answer, "response": answer, "label": 1}] * rows)
        return ["--prompt-data", tmp_path / name, "--expert-data", tmp_path / name]

    flags = [*run_flags, "--save", tmp_path / "run"]
    train(
        *flags, *write("a.jsonl", "2", 4), "--train-iters=1", prepare=partial(as_release, rendering)
    )
    assert "--expert-data (4 rows" in refusal(*flags, *write("b.jsonl", "3", 3))
    output = train(*flags, *write("a.jsonl", "3", 3)).output
    for flag, rows in (("--prompt-data", 10), ("--expert-data", 4)):
        assert f"{flag} had {rows} rows and has {rows - 1} rows" in output
    assert "the tokens of --expert-data" in refusal(
        *flags, *write("a.jsonl", "4", 3), "--train-iters=3"
    )
