"""No kill, full disk or damage loses the last good checkpoint, and none goes unnoticed."""

import errno
import os
import pickle
import random
import resource
import signal
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_rl import InputError
from megatron_rl.checkpoint.dcp_io import read_metadata
from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.store import Store
from megatron_rl.metrics.sinks import TensorBoardSink
from megatron_rl.run.saver import Saver
from megatron_rl.runtime.ranks import Ranks
from tests.support.checkpoints import checkpoint_names, differing_state, iteration, timeless_metrics
from tests.support.marks import slow
from tests.support.ranks import started
from tests.support.runs import command, refusal, train, try_train

pytestmark = pytest.mark.megatron


@pytest.fixture
def flags(run_flags):
    return [*run_flags, "--save-interval=1", "--max-checkpoints-to-keep=1"]


def test_retention_prunes_our_own_and_nothing_else(flags, tmp_path):
    run = tmp_path / "run"
    train(*flags, "--save", run, "--train-iters=10", "--max-checkpoints-to-keep=3")
    iteration(run, 8).rename(tmp_path / "kept")
    iteration(run, 8).symlink_to(tmp_path / "kept")
    foreign = [iteration(run, 3), iteration(run, 11), run / "iter_best", run / "notes"]
    for folder in (*foreign, Store(run).staging(11)):
        folder.mkdir()
        (folder / "file").write_text("x")
    train(*flags, "--save", run, "--train-iters=12", "--save-interval=12")
    assert checkpoint_names(run) == [*(f"iter_{n:07}" for n in (3, 8, 11, 12)), "iter_best"]
    assert all((folder / "file").exists() for folder in foreign)
    Checkpoint.open(tmp_path / "kept", Ranks())


def die_at(moment, step):
    """Dies before the given one of the steps that a save takes on disk, or just after the last."""
    save, seen = Saver.save, []

    def count():
        seen.append(None)
        if len(seen) > moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(function):
        return lambda *args, **kwargs: (count(), function(*args, **kwargs))[1]

    def doomed_save(saver, state, *rest):
        if state.step != step:
            return save(saver, state, *rest)
        for name in ("mkdir", "rename", "replace", "rmdir"):
            setattr(os, name, counted(getattr(os, name)))
        save(saver, state, *rest)
        print("the save was over", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    Saver.save = doomed_save


def assert_ends_as(unbroken, run, last):
    assert checkpoint_names(run) == [iteration(run, last).name]
    assert differing_state(iteration(run, last), iteration(unbroken, last)) == []
    assert timeless_metrics(run) == timeless_metrics(unbroken)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("actor/loss")
    assert [event.step for event in events] == list(range(1, last + 1))


def test_tensorboard_reads_starts_in_order_however_close_they_are(tmp_path):
    for step in range(1, 13):
        with closing(TensorBoardSink(tmp_path, first_step=step)) as sink:
            sink.write(step, {"loss": 0.0})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 13))


@pytest.mark.slow
def test_a_kill_at_each_stage_of_a_save(flags, tmp_path):
    flags += ["--train-iters=3"]
    train(*flags, "--save", tmp_path / "unbroken")
    for moment in range(100):
        run = tmp_path / str(moment)
        killed = try_train(*flags, "--save", run, prepare=partial(die_at, moment, 2))
        assert killed.statuses == [-signal.SIGKILL]
        assert "resume:" in train(*flags, "--save", run).output
        assert_ends_as(tmp_path / "unbroken", run, 3)
        if "the save was over" in killed.output:
            break
    assert 8 < moment < 99


@pytest.mark.parametrize(("ranks", "extra"), [(1, []), slow(2, ["--async-save"])])
def test_kills_at_random_moments(flags, tmp_path, ranks, extra):
    flags += ["--train-iters=14", *extra]
    train(*flags, "--save", tmp_path / "unbroken", ranks=ranks)
    store, rng = Store(tmp_path / "run"), random.Random(0)
    for step in (2, 5, 8, 11):
        with started(ranks, command, ["train", *flags, "--save", store.root]) as (processes, _):
            while processes[0].is_alive() and not store.staging(step).exists():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.1))
            for process in processes:
                process.kill()
                process.join()
        assert Checkpoint.open(store.latest(), Ranks()).manifest.run_state.step >= step - 1
    train(*flags, "--save", store.root, ranks=ranks)
    assert_ends_as(tmp_path / "unbroken", store.root, 14)


def limit_file_size(rank):
    if os.environ["RANK"] == str(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize(("ranks", "extra"), [(1, []), slow(2, ["--async-save"])])
def test_a_disk_that_takes_no_more(flags, tmp_path, ranks, extra):
    flags += ["--save", tmp_path, "--use-distributed-optimizer", *extra]
    train(*flags, ranks=ranks)
    outcome = try_train(
        *flags, "--train-iters=4", ranks=ranks, prepare=partial(limit_file_size, ranks - 1)
    )
    assert outcome.statuses == [1] * ranks
    for output in outcome.outputs:  # Whichever rank is the first to report.
        assert f"cannot save step 3 ({os.strerror(errno.EFBIG)})" in output
        assert "iter_0000002 is still sound" in output
    assert "Traceback" not in outcome.output
    assert Checkpoint.open(Store(tmp_path).latest(), Ranks()).manifest.run_state.step == 2
    train(*flags, "--train-iters=4", ranks=ranks)
    assert checkpoint_names(tmp_path) == ["iter_0000004"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_text(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("__0_0.distcp", flip_a_bit, "__0_0.distcp has another size or checksum"),
        (".metadata", Path.unlink, ".metadata is missing"),
        (MANIFEST, Path.unlink, "not a whole checkpoint"),
        (MANIFEST, replace_text('"prompts_drawn": 6', '"prompts_drawn": 7'), "has been changed"),
    ],
)
def test_damage_is_named_with_the_last_sound_checkpoint(run_flags, tmp_path, file, damage, cause):
    flags = [*run_flags, "--save", tmp_path, "--save-interval=1", "--train-iters=3"]
    train(*flags)
    damage(iteration(tmp_path, 3) / file)
    flip_a_bit(iteration(tmp_path, 2) / "__0_0.distcp")
    message = refusal(*flags, ranks=2)
    assert "iter_0000003" in message and cause in message and "--ckpt-step 1" in message
    train(*flags, "--ckpt-step=1")
    Checkpoint.open(iteration(tmp_path, 3), Ranks())


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format_version": 5}')
    with pytest.raises(InputError, match=r"format version 5.*upgrade"):
        Checkpoint.open(tmp_path, Ranks())


def test_metadata_that_would_run_code_is_refused(run_flags, tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Creates()))
    with pytest.raises(InputError, match="would run code"):
        read_metadata(tmp_path)
    assert "would run code" in refusal(*run_flags, "--pretrained-checkpoint", tmp_path)
    assert not (tmp_path / "created").exists()


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 9))
def test_boxes_cover_a_flat_range_in_order(start, stop, width):
    from megatron_rl.backends.megatron.state.sharded_state import flat_to_boxes

    boxes = list(flat_to_boxes(start, stop, width))
    covered = [
        (row + r) * width + column + c
        for row, column, rows, columns in boxes
        for r in range(rows)
        for c in range(columns)
    ]
    assert covered == list(range(start, stop)) and len(boxes) <= 3
    assert all(column + columns <= width for _, column, _, columns in boxes)
