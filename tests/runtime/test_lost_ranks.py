"""A slow rank never ends the run. A frozen or dead one does, by its name and its phase."""

import os
import re
import resource
import signal
import time
from datetime import timedelta
from functools import partial
from pkgutil import resolve_name

import pytest
import torch

from megatron_rl.runtime.job import joined
from tests.support.marks import slow
from tests.support.processes import BIN, run
from tests.support.ranks import on_ranks, started
from tests.support.runs import command, replace_with, train

TIMEOUT = 6
PHASES = {
    "rollout": "megatron_rl.engine.engine:Engine.step",
    "reward": "megatron_rl.rewards.scorer:Scorer.score",
    "train": "megatron_rl.run.loop:train_step",
}
SPLIT = ["--rollout-num-gpus=1"]


@pytest.fixture
def flags(run_flags):
    return [*run_flags, f"--distributed-timeout-minutes={TIMEOUT / 60}"]


def once_in(phase, rank, action):
    original, pending = resolve_name(PHASES[phase]), [action]

    def interrupted(*arguments):
        while pending:
            pending.pop()()
        return original(*arguments)

    if os.environ["RANK"] == str(rank):
        replace_with(PHASES[phase], interrupted)


def signal_self(number):
    time.sleep(1)  # A peer reads the phase of the store's host only twice a second.
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(
    ("placement", "ranks", "rank", "phase"),
    [
        ([], 2, 1, "reward"),
        slow(SPLIT, 2, 1, "rollout"),
        slow([], 2, 0, "rollout"),
        slow([], 2, 1, "train"),
        slow(["--tensor-model-parallel-size=2"], 2, 1, "rollout"),
        slow(["--train-backend=hf"], 2, 1, "reward"),
        slow(SPLIT, 2, 0, "train"),
        slow(["--rollout-num-gpus=2", "--rl-generation-lag=1"], 3, 2, "reward"),
    ],
)
@pytest.mark.long
def test_a_slow_rank_is_waited_for(flags, placement, ranks, rank, phase):
    delay = partial(once_in, phase, rank, partial(time.sleep, TIMEOUT + 2))
    assert "step 2/2" in train(*flags, *placement, ranks=ranks, prepare=delay).output


@pytest.mark.parametrize(
    ("number", "placement", "ranks", "rank", "phase"),
    [
        (signal.SIGSTOP, [], 2, 0, "reward"),  # It also hosts the job's store.
        slow(signal.SIGSTOP, SPLIT, 2, 1, "rollout"),
        (signal.SIGKILL, [], 3, 1, "train"),
        slow(signal.SIGKILL, SPLIT, 2, 1, "reward"),
        slow(signal.SIGSTOP, [], 3, 2, "train"),
        slow(signal.SIGSTOP, SPLIT, 3, 1, "train"),
        slow(signal.SIGKILL, [], 2, 0, "rollout"),
        slow(signal.SIGKILL, SPLIT, 3, 1, "train"),
    ],
)
def test_a_lost_rank_is_named_with_its_phase(flags, number, placement, ranks, rank, phase):
    lose = partial(once_in, phase, rank, partial(signal_self, number))
    with started(ranks, command, ["train", *flags, *placement], lose) as (processes, wait):
        others = [n for n in range(ranks) if n != rank]
        for other in others:
            processes[other].join(120)
        processes[rank].kill()
        outcome = wait(5)
    message = rf"rank {rank} is frozen or dead: it was last in the phase '{phase}'.* for (\d+) s"
    for other in others:
        assert outcome.statuses[other] == 1, outcome.output
        assert (found := re.search(message, outcome.outputs[other])), outcome.output
        assert int(found[1]) < TIMEOUT
    assert "Traceback" not in outcome.output


def test_sigterm_to_one_rank_ends_all(flags):
    stop = partial(once_in, "reward", 1, get_sigterm_and_stall)
    with started(2, command, ["train", *flags], stop) as (_, wait):
        outcome = wait()
    assert outcome.statuses == [143, 143]
    assert all("rank 1 got SIGTERM" in output for output in outcome.outputs)


def get_sigterm_and_stall():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)


def end_a_forked_process():
    if not (child := os.fork()):
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM


def test_sigterm_to_a_users_forked_process_ends_that_alone(run_flags):
    train(*run_flags, ranks=2, prepare=partial(once_in, "train", 1, end_a_forked_process))


@pytest.mark.slow
def test_under_torchrun_the_phase_of_a_killed_rank_is_printed(run_flags, tmp_path):
    """torchrun ends the other rank at once, while that one is in no collective."""
    (tmp_path / "own.py").write_text(
        "import os, time\n"
        "def loss(log_probs, **_):\n"
        "    os.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else time.sleep(3600)\n"
    )
    launcher = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "-m", "megatron_rl"]
    loss = f"--custom-loss-function-path={tmp_path}/own.py:loss"
    done = run(*launcher, "train", *run_flags, loss)
    assert done.returncode == 1
    assert "rank 1 is frozen or dead: it was last in the phase 'train'" in done.stderr


def limit_on_open_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    with joined(torch.device("cpu"), timedelta(minutes=2)):
        return resource.getrlimit(resource.RLIMIT_NOFILE)


def test_a_job_may_open_as_many_sockets_as_the_system_allows():
    soft, hard = on_ranks(2, limit_on_open_files)
    assert soft == hard > 256
