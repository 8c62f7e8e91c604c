"""A log that fails is noted once, and ends no run."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_rl.cli import main
from megatron_rl.config.flags import parse_flags
from megatron_rl.console import Console
from megatron_rl.run.logs import Logs
from tests.support.checkpoints import iteration
from tests.support.processes import BIN, run
from tests.support.ranks import on_ranks
from tests.support.runs import read_lines, read_metrics, train
from tests.support.secrets import OFFLINE

SAMPLE = dict.fromkeys(["group", "reward", "advantage", "finish_reason", "prompt", "label"], 0)


def log_through_a_full_disk(folder):
    """For two steps, the kernel takes only the first bytes of each write."""
    notes, console = [], Console(5, enabled=False)
    console.note = notes.append
    logs = Logs(parse_flags(["--save", str(folder)]), None, console)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(1, 6):
        room = (folder / "metrics.jsonl").stat().st_size + 9 if step in (2, 3) else hard
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        logs.write_samples(step, [SAMPLE | {"response": "a"}])
        logs.write(step, {"a": step})
        assert read_metrics(folder)[-1]["step"] == (1 if step in (2, 3) else step)
    logs.close()
    return notes


def test_a_disk_that_is_full_for_a_while_loses_no_line(tmp_path):
    notes = on_ranks(1, log_through_a_full_disk, tmp_path)
    assert sorted(note.split()[3] for note in notes) == [
        *("TensorBoard,", "metrics.jsonl,", "samples.jsonl,")
    ]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("a")
    assert [event.value for event in events] == [1, 2, 3, 4, 5]
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert [row["step"] for row in read_lines(tmp_path / name)] == [1, 2, 3, 4, 5]


def break_every_log():
    import wandb

    def fail(*_, **__):
        raise wandb.errors.CommError("no connection")

    def on_a_full_disk(path, mode="r", *words, **options):
        is_log = "tfevents" in path.name or path.name in ("metrics.jsonl", "samples.jsonl")
        return real_open(Path("/dev/full") if is_log else path, mode, *words, **options)

    wandb.Run.log = fail
    real_open, Path.open = Path.open, on_a_full_disk
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout = os.fdopen(writer, "w")
    Console.note = lambda _, text: print(text, file=sys.stderr)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_run_whose_logs_all_fail_finishes_and_can_be_resumed(run_flags, tmp_path):
    flags = [*run_flags, "--save", tmp_path, "--train-iters=3"]
    broken = ["--wandb-project=tests", "--exit-interval=2"]
    output = train(*flags, *broken, prepare=break_every_log, env=OFFLINE).output
    for log in ("stdout", "TensorBoard", "Weights & Biases", "metrics.jsonl", "samples.jsonl"):
        assert output.count(f"cannot write to {log},") == 1, output
    assert iteration(tmp_path, 2).is_dir()
    train(*flags)
    assert [row["step"] for row in read_metrics(tmp_path)] == [2, 3]
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "run.html")]) == 0


def test_logs_that_cannot_be_opened_are_noted(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    (tmp_path / "samples.jsonl").mkdir()
    logs = Logs(parse_flags(["--save", str(tmp_path)]), None, Console(2, enabled=True))
    for step in (1, 2):
        logs.write_samples(step, [SAMPLE | {"response": "a"}])
        logs.write(step, {"a": step})
    logs.close()
    assert capsys.readouterr().out.count("cannot write to") == len(read_metrics(tmp_path)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("output", [">&-", "| true"])
def test_a_run_without_stdout_finishes(run_flags, tmp_path, output):
    words = [BIN / "megatron-rl", "train", *run_flags, "--save", tmp_path]
    done = run("bash", "-o", "pipefail", "-c", f'"$@" {output}', "bash", *words)
    assert done.returncode == 0 and len(read_metrics(tmp_path)) == 2, done.stderr
