"""A job on one node listens on loopback alone."""

import os
import re
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
import pytest
import torch

from megatron_rl.runtime.job import joined
from tests.support.paths import ROOT
from tests.support.processes import BIN, ON_CPU
from tests.support.ranks import on_ranks


def listening(process):
    """Returns the addresses at which the process and its descendants listen."""
    sockets = []
    with suppress(psutil.Error):
        for one in (process, *process.children(recursive=True)):
            sockets += one.net_connections()
    return {(one.laddr.ip, one.laddr.port) for one in sockets if one.status == psutil.CONN_LISTEN}


def off_loopback(addresses):
    return [one for one in addresses if not ip_address(one[0].removeprefix("::ffff:")).is_loopback]


def ports_of_a_run(*command):
    env, found = ON_CPU | {"PATH": f"{BIN}:{os.environ['PATH']}"}, set()
    with psutil.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL) as job:
        try:
            deadline = time.monotonic() + 600
            while job.poll() is None and time.monotonic() < deadline:
                found |= listening(job)
                time.sleep(0.1)
            assert job.poll() == 0
        finally:
            with suppress(psutil.NoSuchProcess):
                job.terminate()
    return found


@pytest.mark.slow
def test_the_launch_script_listens_on_loopback_alone(run_flags):
    found = ports_of_a_run(ROOT / "launch/train.sh", 2, *run_flags, "--rollout-num-gpus=1")
    assert len(found) >= 3 and off_loopback(found) == []


def test_torchrun_listens_on_loopback_alone_also_after_a_restart():
    once = '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] && sleep 1'
    launcher = [BIN / "torchrun", "--rdzv-backend=loopback", "--max-restarts=1", "--no-python"]
    found = ports_of_a_run(*launcher, "sh", "-c", once)
    assert found and off_loopback(found) == []


def test_every_launch_that_we_show_is_on_loopback():
    paths = [ROOT / "README.md", ROOT / "Makefile", *ROOT.glob("docs/*.md")]
    text = "\n".join(path.read_text() for path in (*paths, *ROOT.glob("examples/**/*.py")))
    launches = re.findall(r"torchrun --.*nproc-per-node", text)
    assert launches and [line for line in launches if "--rdzv-backend loopback" not in line] == []


def ports_of_a_rank():
    with joined(torch.device("cpu"), timedelta(minutes=2)) as job:
        own = listening(psutil.Process())
        everyone = job.everyone.gather(own)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "none0"
    return everyone[-1]  # The first rank also has the store, which torchrun would have.


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_on_one_node_ignore_the_clusters_interface(ranks):
    found = on_ranks(ranks, ports_of_a_rank, env={"GLOO_SOCKET_IFNAME": "none0"})
    assert found and off_loopback(found) == []
