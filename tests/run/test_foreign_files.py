"""A run changes no file that it did not write."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_rl import load_rollouts
from megatron_rl.cli import main
from megatron_rl.models.export import MANIFEST, write_folder
from tests.support.paths import FIXTURES
from tests.support.runs import export, read_weights, refusal, train

NAMES = ["config.yaml", "metrics.jsonl", "samples.jsonl", "warnings.jsonl", "status.json"]
NAMES += ["superseded_metrics.jsonl", "trainer_meta.json", "iter_0000002/notes.txt"]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def refused(run_flags, tmp_path, capsys):
    """The message of a run in this process. The bad --lr keeps one that is let in from starting."""

    def run(*flags):
        before = contents(tmp_path)
        assert main(["train", *map(str, [*run_flags, *flags, "--lr=-1"])]) == 2
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


@pytest.fixture
def earlier_run(tmp_path):
    return shutil.copytree(FIXTURES / "checkpoint_v1" / "hf_backend", tmp_path / "run")


def test_the_users_config_and_prompts_in_the_folder_are_refused(run_flags, prompt_file, tmp_path):
    (tmp_path / "config.yaml").write_text("# Why so low.\nlr: 1e-6\n")
    shutil.copy(prompt_file, tmp_path / "samples.jsonl")
    before = contents(tmp_path)
    flags = ["--config", tmp_path / "config.yaml", "--prompt-data", tmp_path / "samples.jsonl"]
    message = refusal(*run_flags, *flags, "--save", tmp_path)
    assert f"--save would change {tmp_path}/config.yaml" in message
    assert f"--prompt-data reads {tmp_path}/samples.jsonl, which --save writes" in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", NAMES)
def test_another_programs_file_is_refused(refused, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 1, "loss": 2}\n')
    assert f"{name.split('/')[0]}, which this run did not write" in refused("--save", tmp_path)


def test_a_copy_of_a_runs_settings_is_the_users(refused, earlier_run, tmp_path):
    shutil.copy(earlier_run / "config.yaml", tmp_path)
    assert "config.yaml, which this run did not" in refused("--save", tmp_path)


def test_a_run_takes_its_own_files_but_no_others_beside_them(refused, earlier_run):
    assert "did not write" not in refused("--save", earlier_run)
    (earlier_run / "config.yaml").write_text("lr: 1\n")
    (earlier_run / "samples.jsonl").write_text('{"prompt": "1"}\n')
    assert refused("--save", earlier_run).count("which this run did not write") == 2


def test_a_link_is_not_written_through(refused, earlier_run, tmp_path):
    (earlier_run / "metrics.jsonl").rename(tmp_path / "another.jsonl")
    (earlier_run / "metrics.jsonl").symlink_to(tmp_path / "another.jsonl")
    assert "metrics.jsonl, which this run did not write" in refused("--save", earlier_run)


@pytest.mark.parametrize("given", ["run/samples.jsonl", "link.jsonl", "run/s*.jsonl", "run"])
def test_a_runs_own_log_cannot_be_its_data(refused, earlier_run, tmp_path, given):
    (earlier_run / "samples.jsonl").write_text('{"step": 1, "prompt": "1", "label": "1"}\n')
    (tmp_path / "link.jsonl").symlink_to(earlier_run / "samples.jsonl")
    message = refused("--save", earlier_run, "--eval-prompt-data", "held", tmp_path / given)
    assert f"--eval-prompt-data reads {earlier_run}/samples.jsonl" in message


@pytest.mark.parametrize("name", ["0.parquet", "eval_0.parquet", "1.pt"])
def test_a_recording_replaces_no_other_kind_of_file(refused, tmp_path, name):
    pq.write_table(pa.table({"prompt": ["1"]}), tmp_path / name)
    template = (tmp_path / "{rollout_id}").with_suffix((tmp_path / name).suffix)
    assert f"{name}, which this run did not" in refused("--save-debug-rollout-data", template)


@pytest.mark.parametrize("name", ["recording_v1.pt", "recording_v2.pt", "recording_v2.parquet"])
def test_a_recording_is_known_for_one(refused, tmp_path, name):
    suffix = (FIXTURES / name).suffix
    shutil.copy(FIXTURES / name, tmp_path / f"0{suffix}")
    template = tmp_path / f"{{rollout_id}}{suffix}"
    assert "did not write" not in refused("--save-debug-rollout-data", template)


def test_the_model_that_a_run_reads_is_not_its_export(refused, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / MANIFEST).write_text(json.dumps({"format_version": 1, "files": ["config.json"]}))
    assert "--hf-checkpoint is in --save-hf" in refused(
        "--hf-checkpoint", model, "--save-hf", model
    )


def test_each_different_export_is_kept(tmp_path):
    out = tmp_path / "out"
    for text in "aabcc":
        write_folder(out, lambda staging, text=text: (staging / "weights").write_text(text))
        (out / "notes").write_text("mine")
    found = {path.parent.name: path.read_text() for path in tmp_path.glob("*/weights")}
    assert found == {"superseded_1_out": "a", "superseded_2_out": "b", "out": "c"}
    assert [path.parent for path in tmp_path.glob("*/notes")] == [out]


@pytest.mark.slow
@pytest.mark.megatron
def test_another_runs_exports_and_recordings_are_moved_aside(run_flags, tmp_path):
    flags = [*run_flags, "--lora-rank=2", "--train-iters=1", "--save-hf", tmp_path / "model"]
    flags += ["--save-lora", tmp_path / "adapter"]
    flags += ["--save-debug-rollout-data", tmp_path / "{rollout_id}.parquet"]
    train(*flags, "--save", tmp_path / "a")
    first = {name: contents(tmp_path / name) for name in ("model", "adapter")}
    recorded = load_rollouts(tmp_path / "0.parquet")
    output = train(*flags, "--seed=7").output
    for name, files in first.items():
        assert contents(tmp_path / f"superseded_1_{name}") == files != contents(tmp_path / name)
        assert f"superseded_1_{name}" in output
    assert load_rollouts(tmp_path / "superseded_1_0.parquet") == recorded
    train(*flags, "--seed=7")
    assert not list(tmp_path.glob("superseded_2*"))
    assert "superseded_2_model" in export(tmp_path / "a", tmp_path / "model")[1]
    assert read_weights(tmp_path / "superseded_2_model")
