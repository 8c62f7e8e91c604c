"""What a node does once, what only scoring ranks do, and what a run leaves alone."""

import os
import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import torch

from megatron_rl.runtime.device import environment_with_own_gpu
from tests.support.hub import serving, use_hub
from tests.support.processes import run
from tests.support.rows import write_rows
from tests.support.runs import read_metrics, replace_with, train

WATCHED = {
    "prompts": "megatron_rl.data.prompts:open_sources",
    "demonstrations": "megatron_rl.data.demonstrations:open_sources",
    "commit": "megatron_rl.planning.identity:find_commit",
    "listing": "megatron_rl.models.hub:list_repo_files",
    "weights": "megatron_rl.models.source:fetch",
    "workers": "megatron_rl.workers.pool:WorkerPool._start",
}


def log_calls(folder, url, ranks_a_node):
    """Each node has a cache of its own."""
    rank = int(os.environ["RANK"])
    os.environ["LOCAL_RANK"] = str(rank % ranks_a_node)
    use_hub(url, folder / f"cache_{rank // ranks_a_node}")

    def logged(job, original):
        def call(*arguments, **options):
            with (folder / job).open("a") as log:
                print(rank, file=log)
            return original(*arguments, **options)

        return call

    for job, target in WATCHED.items():
        replace_with(target, logged(job, resolve_name(target)))


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ([], {"prompts": [0, 2], "weights": [0, 2], "workers": [0, 1, 2, 3]}),
        (["--rollout-num-gpus=3"], {"prompts": [1, 2], "weights": [0], "workers": [1, 2, 3]}),
    ],
)
def test_two_nodes_of_two_ranks(run_flags, tiny, tmp_path, placement, expected):
    (tmp_path / "own.py").write_text("def one(completions, **_): return [1] * len(completions)")
    shown = write_rows(tmp_path / "shown.jsonl", [{"prompt": "1", "response": "2"}])
    flags = [*run_flags, *placement, "--hf-checkpoint=some/model", "--expert-data", shown]
    flags += [f"--custom-rm-path={tmp_path}/own.py:one", "--save", tmp_path / "run"]
    (tmp_path / "scratch").mkdir()
    with serving() as hub:
        hub.publish("some/model", tiny("llama"))
        prepare = partial(log_calls, tmp_path, hub.url, 2)
        train(*flags, ranks=4, prepare=prepare, env={"TMPDIR": str(tmp_path / "scratch")})
    found = {job: sorted(map(int, (tmp_path / job).read_text().split())) for job in WATCHED}
    assert found == expected | {"demonstrations": [0, 2], "commit": [0], "listing": [0, 2]}
    assert read_metrics(tmp_path / "run")[-1]["rollout/rewards/one/mean"] == 1
    assert not list((tmp_path / "scratch").glob("megatron_rl_*"))


@pytest.mark.parametrize(
    ("visible", "own"), [(None, "2"), ("4,5,7,6", "7"), ("a,b,GPU-c", "GPU-c")]
)
def test_a_worker_is_shown_its_ranks_gpu_alone(monkeypatch, visible, own):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 2):
        shown = environment_with_own_gpu()
    assert (shown["CUDA_VISIBLE_DEVICES"], shown["LOCAL_RANK"]) == (own, "0")


OWN_LOSS = """
import logging, sys, warnings, torch

def loss(log_probs, advantages, **_):
    warnings.warn("a warning of my own")
    logging.getLogger("mine").warning("a log line of my own")
    is_adapted = "compat" in getattr(torch.Tensor.cuda, "__module__", "")
    print("Megatron is loaded:", "megatron.core" in sys.modules, "and adapted:", is_adapted)
    return -log_probs * advantages
"""


@pytest.mark.parametrize(
    "backend", ["hf", pytest.param("megatron", marks=[pytest.mark.megatron, pytest.mark.slow])]
)
@pytest.mark.long
def test_a_run_prints_the_users_warnings_and_no_others(run_flags, tmp_path, backend):
    Path(tmp_path, "own.py").write_text(OWN_LOSS)
    flags = [f"--train-backend={backend}", f"--custom-loss-function-path={tmp_path}/own.py:loss"]
    flags += ["--save", tmp_path / "run", "--save-hf", tmp_path / "hf"]
    done = run(sys.executable, "-m", "megatron_rl", "train", *run_flags, *flags)
    lines = done.stderr.splitlines()
    assert done.returncode == 0 and [line for line in lines if "of my own" not in line] == []
    assert "UserWarning: a warning of my own" in done.stderr and "a log line of my own" in lines
    is_megatron = backend == "megatron"
    assert f"Megatron is loaded: {is_megatron} and adapted: {is_megatron}" in done.stdout
