"""A failure on one rank ends all of them. No launcher helps here: these ranks have none."""

import os
import shutil
import time
from functools import partial

import pytest

from tests.support.backend import PP
from tests.support.marks import slow
from tests.support.runs import replace_with, train, try_train

pytestmark = pytest.mark.megatron

REWARD = "megatron_rl.rewards.scorer:Scorer.score"
SYNC = "megatron_rl.backends.megatron.weights.weight_sync:MegatronWeightSync.run"
SAVE = "megatron_rl.models.export:save_file"


def fail_in(target, rank):
    def fail(*args, **kwargs):
        raise LookupError("the original error")

    if os.environ["RANK"] == str(rank):
        replace_with(target, fail)


@pytest.mark.parametrize(("target", "rank"), [(REWARD, 1), slow(REWARD, 0), (SYNC, 1), (SAVE, 0)])
def test_every_rank_exits_showing_the_original_error(run_flags, tmp_path, target, rank):
    flags = [*run_flags, PP, 2, "--save-hf", tmp_path]
    outcome = try_train(*flags, ranks=2, prepare=partial(fail_in, target, rank))
    assert outcome.statuses == [1, 1]
    assert all("LookupError: the original error" in output for output in outcome.outputs)
    assert outcome.output.count("Traceback") == 1
    assert list(tmp_path.iterdir()) == []


def one_fails_while_the_other_is_stuck():
    fail_in(REWARD, 1)
    if os.environ["RANK"] == "0":
        replace_with(REWARD, lambda *args: time.sleep(3600))


def test_a_rank_that_notices_nothing_is_ended_too(run_flags):
    """As under NCCL, where a dead peer breaks no connection."""
    outcome = try_train(*run_flags, ranks=2, prepare=one_fails_while_the_other_is_stuck)
    assert outcome.statuses == [1, 1]
    assert "rank 1 failed: LookupError: the original error" in outcome.outputs[0]


def test_more_replicas_than_samples(run_flags):
    flags = [*run_flags, "--grpo-prompts-per-step=1", "--grpo-group-size=2"]
    assert "step 2/2" in train(*flags, ranks=3).output


TRAIN = "megatron_rl.run.loop:train_step"
WRITE = "megatron_rl.backends.megatron.state.checkpoint_io:write_tensors"


@pytest.mark.parametrize(
    ("target", "rank"),
    [(REWARD, 1), (TRAIN, 0), (SYNC, 0), slow(SYNC, 1), slow(WRITE, 0), (WRITE, 1)],
)
def test_a_failure_in_one_role_ends_the_other(run_flags, tmp_path, target, rank):
    flags = [*run_flags, "--rollout-num-gpus=1", "--rl-generation-lag=1", "--save", tmp_path]
    outcome = try_train(*flags, ranks=2, prepare=partial(fail_in, target, rank))
    assert outcome.statuses == [1, 1]
    assert all("LookupError: the original error" in output for output in outcome.outputs)


def fail_twice_in_a_save():
    """Rank 1 fails first and clears the folder, but is slow to tell. Rank 0 then misses it."""

    def write(tensors, folder, *args, **kwargs):
        while folder.exists():
            time.sleep(0.01)
        (folder / "shard").touch()

    def clear(folder, remove=shutil.rmtree, **options):
        remove(folder, **options)
        time.sleep(2)

    fail_in(WRITE, 1)
    if os.environ["RANK"] == "0":
        replace_with(WRITE, write)
    else:
        shutil.rmtree = clear


@pytest.mark.slow
def test_a_failed_save_names_its_first_cause(run_flags, tmp_path):
    flags = [*run_flags, "--rollout-num-gpus=1", "--rl-generation-lag=1", "--save", tmp_path]
    outcome = try_train(*flags, ranks=2, prepare=fail_twice_in_a_save)
    assert all("LookupError: the original error" in output for output in outcome.outputs)


def test_a_generating_rank_with_no_samples_finishes(run_flags):
    flags = [*run_flags, "--grpo-prompts-per-step=1", "--grpo-group-size=2", "--rollout-num-gpus=3"]
    assert "step 2/2" in train(*flags, ranks=4).output
