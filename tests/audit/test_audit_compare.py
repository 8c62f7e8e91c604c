"""Two checkpoints are equal only if all of their state is."""

import hashlib
import os
import pickle
import random
import shutil
import subprocess
import sys
from argparse import Namespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.audit import stored
from megatron_rl.checkpoint.manifest import MANIFEST, Manifest
from megatron_rl.runtime.ranks import Ranks
from tests.support.audits import audit, forge, refused, set_element
from tests.support.backend import PP, TP, open_backend
from tests.support.checkpoints import iteration, read_tensors
from tests.support.ranks import on_ranks
from tests.support.runs import save_at_once, train

FC1 = "decoder.layers.mlp.linear_fc1.weight"


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def runs(run_flags, made, tmp_path_factory, tmp_path):
    """An unbroken run, and a copy of one that was resumed."""
    if not made:
        flags = [*run_flags, "--train-iters=3", "--audit-trail", "--update-weights-interval=2"]
        flags += ["--use-distributed-optimizer", "--lr-decay-style=cosine"]
        a, b = (tmp_path_factory.mktemp(name) for name in "ab")
        train(*flags, "--save", a, ranks=2)
        for stop in (["--exit-interval=1"], []):
            train(*flags, "--save", b, *stop, ranks=2)
        made.update(a=a, b=b, flags=flags)
    return made["a"], shutil.copytree(made["b"], tmp_path / "b")


def keys(a, b, *options):
    status, report = audit("compare", a, b, *options)
    assert status == (not report["equal"]) == bool(report["differences"])
    return [difference["key"] for difference in report["differences"]]


@pytest.mark.megatron
def test_a_resumed_run_is_equal_at_every_step(runs):
    status, report = audit("compare", *runs)
    assert (status, report["differences"], report["excluded"]) == (0, [], ["settings"])
    assert report["compared"] == [f"iter_{step:07}" for step in range(4)]
    inputs = [path for run in runs for path in run.glob("iter_*/**/*") if path.is_file()]
    for path in inputs:
        assert report["sha256"][str(path)] == hashlib.sha256(path.read_bytes()).hexdigest()


def in_manifest(*path):
    def add_one(content):
        for name in path[:-1]:
            content = content[name]
        content[path[-1]] += 1

    return ".".join(path), lambda folder: forge(folder, add_one)


def in_tensor(key, value):
    return key, lambda folder: set_element(folder, key, value)


CORRUPTIONS = [
    in_tensor(FC1, lambda value: value.nextafter(value + 1)),
    in_tensor(f"optimizer.state.exp_avg.{FC1}", 0.5),
    in_tensor("rng_state.cpu", lambda value: value ^ 1),
    in_manifest("trainer", "schedule", "num_steps"),
    in_manifest("trainer", "optimizer", "step"),
    in_manifest("run_state", "step"),
    in_manifest("run_state", "prompts_drawn"),
]


@pytest.mark.parametrize(("key", "corrupt"), CORRUPTIONS, ids=[key for key, _ in CORRUPTIONS])
def test_a_corruption_with_forged_checksums_is_named(runs, key, corrupt):
    folder = iteration(runs[1], 2)
    corrupt(folder)
    Manifest.read(folder).verify(folder, Ranks())
    assert keys(*runs) == [key]


def test_the_generators_weights_and_the_runs_counters_are_state(runs):
    set_element(iteration(runs[1], 3) / "generator", "model.norm.weight", 7)
    (runs[1] / "latest_checkpointed_iteration.txt").write_text("2")
    meta = runs[1] / "trainer_meta.json"
    meta.write_text(meta.read_text().replace('index": 6', 'index": 4'))
    assert keys(*runs) == [
        "generator/model.norm.weight",
        "latest_checkpointed_iteration.txt",
        "trainer_meta.json.sample_strategy_state.usual_buffer.current_index",
    ]


def test_a_difference_has_its_size_and_may_be_tolerated(runs):
    set_element(iteration(runs[1], 1), FC1, lambda value: value + 1e-3)
    (found,) = audit("compare", *runs)[1]["differences"]
    assert (found["checkpoint"], found["differing"]) == ("iter_0000001", 1)
    assert found["max_abs_difference"] == pytest.approx(1e-3, rel=1e-3)
    assert keys(*runs, "--atol=9e-4") == [FC1] and keys(*runs, "--atol=1.1e-3") == []


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_fails_even_against_itself(runs, value):
    set_element(iteration(runs[1], 1), FC1, value)
    assert keys(runs[1], runs[1], "--atol=1") == [FC1]


def misspell_the_metadata(folder):
    path = folder / ".metadata"
    path.write_bytes(path.read_bytes().replace(b"chunks", b"chunkz"))


def drop_a_chunk(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata[FC1].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("damage", "key"),
    [
        (drop_a_chunk, FC1),
        (misspell_the_metadata, ".metadata"),
        (lambda folder: (folder / MANIFEST).unlink(), MANIFEST),
        (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp"),
        (
            lambda folder: os.truncate(folder / "__1_0.distcp", 100),
            f"optimizer.state.exp_avg.{FC1}",
        ),
        (
            lambda folder: (folder / MANIFEST).write_text("{"),
            MANIFEST,
        ),
    ],
)
def test_a_missing_part_fails_even_against_itself(runs, damage, key):
    damage(iteration(runs[1], 1))
    assert key in keys(runs[1], runs[1])


def test_a_run_that_is_loaded_into_a_new_folder_is_equal_from_there_on(runs, made, tmp_path):
    train(*made["flags"], "--load", runs[0], "--ckpt-step=2", "--save", tmp_path / "c", ranks=2)
    status, report = audit("compare", runs[0], tmp_path / "c")
    assert (status, len(report["unpaired"]), len(report["compared"])) == (0, 2, 2)


def test_a_missing_step_fails(runs):
    shutil.rmtree(iteration(runs[1], 1))
    assert keys(*runs) == ["iter_0000001"]
    assert "not one of each" in refused("compare", runs[0], iteration(runs[1], 2))
    assert "is neither" in refused("compare", runs[0], runs[0] / "tensorboard")


@pytest.mark.megatron
def test_across_layouts_by_logical_tensor(runs, made, tmp_path):
    flags = [*made["flags"], TP, 2, PP, 2, "--load", runs[0], "--ckpt-step=1", "--no-audit-trail"]
    train(*flags, "--save", tmp_path / "c", ranks=4, prepare=save_at_once)
    pair = iteration(runs[0], 1), iteration(tmp_path / "c", 1)
    assert audit("compare", *pair)[1]["excluded"] == ["settings", "trainer.layout", "rng_state"]
    with patch.object(stored, "SLAB_ELEMENTS", 500):
        assert keys(*pair) == []
        set_element(pair[1], FC1, 3)
        assert keys(*pair) == [FC1]
        ours, expected = stored.StoredTensors(pair[1]), read_tensors(pair[1])[FC1]
        parts = [ours.read(FC1, slab).flatten() for slab in stored.slabs(expected.shape)]
        assert len(parts) > 20 and torch.equal(torch.cat(parts), expected.flatten())


@given(st.lists(st.integers(0, 7), max_size=4), st.integers(1, 60))
def test_slabs_tile_any_shape_within_their_bound(shape, bound):
    counts = torch.zeros(shape)
    with patch.object(stored, "SLAB_ELEMENTS", bound):
        for start, stop in stored.slabs(tuple(shape)):
            assert counts[tuple(map(slice, start, stop))].add_(1).numel() <= bound
    assert (counts == 1).all()


def save_as_megatron_lm_does(model, out, tp, variants):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.enums import ModelType

    with open_backend(model, TP, tp, "--make-vocab-size-divisible-by=24") as (backend, _):
        metadata = {"dp_cp_group": backend.model.pg_collection.dp_cp}
        for name, (seed, steps) in variants.items():
            rng = [random.Random(0).getstate(), np.random.RandomState(seed).get_state()]
            place = (torch.distributed.get_rank(),)
            state = {
                "model": backend.model.sharded_state_dict(metadata=metadata),
                "args": Namespace(save=name, kind=ModelType(1), tensor_model_parallel_size=tp),
                "opt_param_scheduler": {"num_steps": steps},
                "rng_state": ShardedObject("rng_state", [*rng, torch.ones(3)], (tp,), place),
            }
            (out / name).mkdir(exist_ok=True)
            dist_checkpointing.save(state, str(out / name))


@pytest.mark.megatron
def test_megatron_lms_own_checkpoints(tiny, tmp_path):
    variants = {"a": (0, 5), "same": (0, 5), "other": (1, 6)}
    on_ranks(1, save_as_megatron_lm_does, tiny("qwen3"), tmp_path, 1, variants)
    on_ranks(2, save_as_megatron_lm_does, tiny("qwen3"), tmp_path, 2, {"tp2": (1, 5)})
    assert keys(tmp_path / "a", tmp_path / "same") == keys(tmp_path / "a", tmp_path / "tp2") == []
    assert audit("compare", tmp_path / "a", tmp_path / "same")[1]["excluded"] == ["args"]
    scheduler, rng = sorted(keys(tmp_path / "a", tmp_path / "other"))
    assert scheduler == "opt_param_scheduler.num_steps" and rng.startswith("rng_state")
    (tmp_path / "a").rename(iteration(tmp_path, 5))
    assert "no optimizer identity" in refused("updates", tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", [".metadata", "common.pt"])
def test_no_pickle_runs_code(runs, tmp_path, file):
    with (iteration(runs[1], 1) / file).open("wb") as out:
        (torch.save if file == "common.pt" else pickle.dump)(Touches(tmp_path / "ran"), out)
    assert "would run code" in refused("compare", *runs)
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_the_audit_imports_no_megatron(runs):
    words = ["audit", "updates", str(runs[0]), "--against", str(runs[1])]
    code = f"import sys; from megatron_rl.cli import main; s = main({words}); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "equal to the bit" in done.stdout and "megatron.core" not in done.stdout
