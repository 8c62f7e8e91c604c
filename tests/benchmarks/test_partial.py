"""Rehearses the benchmarks of partial rollouts, and checks what they count."""

import json
import subprocess
import sys
from argparse import Namespace
from statistics import fmean

import pytest

from benchmarks.lengths import Lognormal
from tests.support.paths import ROOT
from tests.support.ranks import on_ranks
from tests.support.tiny import save_byte_tokenizer

pytestmark = pytest.mark.megatron


def cells(lines):
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}


def table_of(benchmark, *flags):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return cells(done.stdout.splitlines())


@pytest.mark.parametrize("correlation", [0, 0.5])
def test_the_cap_is_four_times_the_mean_length(correlation):
    lengths = list(map(Lognormal(1000, correlation).of, range(40_000)))
    assert fmean(lengths) == pytest.approx(1000, rel=0.02) and max(lengths) == 4000


@pytest.mark.slow
def test_samples_get_their_lengths_and_the_pool_makes_fewer_passes():
    sizes = ["--shape=tiny", "--prompts=4", "--mean-length=16", "--warm-up=2", "--steps=3"]
    rows = table_of("partial_rollouts", "lengths", *sizes)
    lengths = list(map(Lognormal(16).of, range(32, 128)))
    _, length, passes, _, again, *_ = rows["Synchronous"]
    assert (length, again) == (f"{fmean(lengths):.1f}", "0.00")
    assert int(rows["Partial"][2]) < int(passes) and float(rows["Partial"][4]) > 0


@pytest.mark.slow
def test_every_clock_plays_whole_episodes(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from benchmarks import calling_model, partial_rollouts

    save_byte_tokenizer(tmp_path / "tokenizer", "", ["<|im_end|>"])
    monkeypatch.setattr(calling_model, "MODEL", tmp_path / "tokenizer")
    monkeypatch.setenv(partial_rollouts.LONGEST_WAIT, "0")
    args = Namespace(shape="tiny", layers=1, prompts=1, wait=0.01, warm_up=1, steps=1, seconds=0)
    rows = cells(partial_rollouts.tools(tmp_path / "model", args))
    assert [row[1] for row in rows.values()] == ["Tool calls", "4.00", "4.00", "4.00"]


@pytest.mark.slow
def test_the_counting_recipes_train():
    rows = table_of("partial_learning", "--rehearse", "--seeds=1")
    assert rows["Synchronous"][-3:-1] == ["0.00, 0", "0%"] and rows["Partial"][-3] != "0.00, 0"


def played_steps(folder, is_partial):
    from benchmarks import large_step
    from benchmarks.random_models import write_without_weights

    write_without_weights(folder, "tiny", max_position_embeddings=2**16)
    row = json.dumps({"prompt": "w9 " * large_step.PROMPT, "label": "1"})
    (folder / "prompts.jsonl").write_text(f"{row}\n" * 8)
    return large_step.play(folder, 4, 1 + is_partial, is_partial)[0]


@pytest.mark.long
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_large_jobs_first_rank_plays_its_steps(tmp_path, is_partial):
    """The peers assert that the rank's costs, votes and samples are those that they expect."""
    last = on_ranks(1, played_steps, tmp_path, is_partial)[-1]
    assert last["rollout/response_length/mean"] == pytest.approx(15360, rel=0.15)
    assert bool(last.get("rollout/carried_tokens")) == is_partial
