"""Reads checkpoints with torch alone."""

import json
import re

import torch
import torch.distributed.checkpoint as dcp

from megatron_rl import load_rollouts
from tests.support.runs import read_metrics


def iteration(folder, step):
    return folder / f"iter_{step:07}"


def manifest(folder):
    return json.loads((folder / "megatron_rl_manifest.json").read_text())


def read_tensors(folder):
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def differing_state(a, b, *, same_layout=True):
    """The names of all that differs between two checkpoints, to the bit."""
    states = []
    for folder in (a, b):
        tensors, stored = read_tensors(folder), manifest(folder)
        if "critic" in stored:
            tensors |= {f"critic/{k}": v for k, v in read_tensors(folder / "critic").items()}
        state = {"critic": stored.get("critic")} | {
            key: tensor.contiguous().view(torch.uint8).numpy().tobytes()
            for key, tensor in tensors.items()
            if same_layout or not key.startswith("rng_state")
        }
        state |= stored["run_state"] | {k: stored["trainer"][k] for k in ("optimizer", "schedule")}
        states.append(state)
    return [key for key in states[0] | states[1] if states[0].get(key) != states[1].get(key)]


def timeless_metrics(folder):
    """Which episodes share a forward pass depends on how long their tools take."""
    rows, timed = read_metrics(folder), "time/|perf/|second"
    timed += "|decode_steps" * any("rollout/turns/mean" in row for row in rows)
    return [{key: value for key, value in row.items() if not re.search(timed, key)} for row in rows]


def checkpoint_names(folder):
    return sorted(path.name for path in folder.iterdir() if "iter_" in path.name)


def into(folder):
    """The flags that keep a run's checkpoints and its rollouts."""
    return ["--save", folder, "--save-debug-rollout-data", folder / "{rollout_id}.pt"]


def assert_same_training(a, b, last):
    assert differing_state(iteration(a, last), iteration(b, last)) == []
    assert timeless_metrics(a) == timeless_metrics(b)


def assert_same_run(a, b, last=6):
    assert_same_training(a, b, last)
    assert all(load_rollouts(a / f"{n}.pt") == load_rollouts(b / f"{n}.pt") for n in range(last))
