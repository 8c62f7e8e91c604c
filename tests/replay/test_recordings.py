"""Saving, loading, showing and comparing recordings."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample, load_rollouts, save_rollouts
from megatron_rl.cli import main
from megatron_rl.replay import recording
from megatron_rl.replay.formats import FORMATS, Format
from tests.support.paths import FIXTURES
from tests.support.recorded import EPISODES, JUDGED, METADATA, SAMPLES

MINIMAL = {"tokens": [1, 2, 3], "response_length": 2, "reward": 1, "group_index": 0}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
OBJECTS = st.dictionaries(st.text(max_size=5), JSON, max_size=3)


@pytest.fixture(params=list(FORMATS), scope="module")
def path(request, tmp_path_factory):
    return tmp_path_factory.mktemp("recording") / f"0{request.param}"


@st.composite
def samples(draw):
    ids = st.lists(st.integers(0, 2**31 - 1), max_size=4).map(tuple)
    response = draw(ids)
    return Sample(
        prompt=draw(st.text(max_size=5)),
        label=draw(JSON),
        metadata=draw(OBJECTS),
        prompt_tokens=draw(ids),
        response=draw(st.text(max_size=5)),
        response_tokens=response,
        rollout_log_probs=draw(st.none() | st.tuples(*[st.floats(max_value=0)] * len(response))),
        loss_mask=draw(st.none() | st.tuples(*[st.integers(0, 1)] * len(response))),
        weight_versions=draw(st.none() | st.tuples(*[st.integers(-1, 2**31 - 1)] * len(response))),
        finish_reason=draw(st.sampled_from([None, "stop", "length"])),
        reward=draw(st.none() | st.floats(-9, 9)),
    )


@given(st.lists(samples(), max_size=3), OBJECTS)
def test_round_trip(path, saved, metadata):
    save_rollouts(path, saved, metadata=metadata)
    assert load_rollouts(path) == (saved, metadata)


@pytest.mark.parametrize("suffix", FORMATS)
def test_version_1_still_opens(suffix):
    assert load_rollouts(FIXTURES / f"recording_v1{suffix}") == (SAMPLES, METADATA)


@pytest.mark.parametrize("suffix", FORMATS)
def test_version_2_still_opens(suffix):
    assert load_rollouts(FIXTURES / f"recording_v2{suffix}") == (EPISODES + SAMPLES, METADATA)


@pytest.mark.parametrize("suffix", FORMATS)
def test_version_3_still_opens(suffix, capsys):
    assert load_rollouts(FIXTURES / f"recording_v3{suffix}") == (JUDGED, METADATA)
    assert main(["rollouts", "show", str(FIXTURES / f"recording_v3{suffix}")]) == 0
    shown = capsys.readouterr().out
    assert "(1 failed, 1 unscored)" in shown and "unscorable: the judge is away" in shown


def test_show_prints_an_episode_turn_by_turn(capsys):
    assert main(["rollouts", "show", str(FIXTURES / "recording_v2.parquet")]) == 0
    shown = capsys.readouterr().out
    assert "4 samples" in shown and "failed: reset() failed" in shown
    assert shown[shown.index("  segment 0") : shown.index("\nsample 1")].splitlines() == [
        "  segment 0, with 4 tokens trained on in the turns marked *",
        "    user:      1+1",
        "  * assistant: (thinking) Hm.",
        '  *            (call) add {"a": 1}',
        "    tool:      2\\x1b[0m",
        "  * assistant: Two.",
        "  segment 1, with 1 token trained on in the turns marked *",
        "    assistant: Edited.",
        "  * assistant: Yes.",
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (EPISODES[1:], "segment 1 stands where 0 belongs"),
        ([EPISODES[0], replace(EPISODES[1], reward=0.0)], "another 'reward'"),
        ([EPISODES[0], EPISODES[2], EPISODES[1]], "another 'index'"),
    ],
)
def test_segments_that_make_no_episode_are_refused(path, rows, cause):
    save_rollouts(path, rows)
    with pytest.raises(InputError, match=cause):
        load_rollouts(path)


def test_numpy_scalars_are_saved_as_numbers_and_objects_are_refused(path):
    save_rollouts(path, [replace(SAMPLES[0], reward=np.float32(1))], metadata={"n": np.float64(2)})
    assert load_rollouts(path)[1] == {"n": 2.0}
    with pytest.raises(InputError, match=r"metadata\['where'\] is PosixPath"):
        save_rollouts(path, SAMPLES, metadata={"where": path})


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def fail(header, rows, file):
        file.write(b"half")
        raise OSError("disk full")

    save_rollouts(path, SAMPLES)
    monkeypatch.setitem(FORMATS, path.suffix, Format(fail, FORMATS[path.suffix].read))
    with pytest.raises(OSError, match="disk full"):
        save_rollouts(path, [])
    assert load_rollouts(path)[0] == SAMPLES and list(path.parent.iterdir()) == [path]


@given(st.floats(0, 0.99))
def test_a_truncated_file_is_refused(path, share):
    whole = (FIXTURES / f"recording_v1{path.suffix}").read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match="truncated or damaged"):
        load_rollouts(path)


def test_a_changed_byte_is_refused(path):
    save_rollouts(path, [replace(SAMPLES[0], response="needle")])
    assert b"needle" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(InputError, match="damaged"):
        load_rollouts(path)


def test_a_newer_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(recording, "FORMAT_VERSION", 4)
        save_rollouts(path, SAMPLES)
    with pytest.raises(InputError, match=r"format version 4.*upgrade"):
        load_rollouts(path)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"samples": [Creates()]}, tmp_path / "0.pt")
    with pytest.raises(InputError, match="would run code"):
        load_rollouts(tmp_path / "0.pt")
    assert not (tmp_path / "created").exists()


def test_another_parquet_file_is_refused(tmp_path):
    pq.write_table(pa.table({"prompt": ["x"]}), tmp_path / "0.parquet")
    with pytest.raises(InputError, match="not a recording"):
        load_rollouts(tmp_path / "0.parquet")


def test_slimes_layout_needs_four_keys_and_tolerates_more(tmp_path):
    row = MINIMAL | {"tokens": torch.tensor([1, 2, 3]), "spec_info": {}, "status": "aborted"}
    torch.save({"rollout_id": 0, "samples": [row]}, tmp_path / "0.pt")
    expected = Sample(prompt_tokens=(1,), response_tokens=(2, 3), reward=1.0)
    assert load_rollouts(tmp_path / "0.pt") == ([expected], {})


@pytest.mark.parametrize("theirs", [[], ["3"], ["3", "4"], [3, 4], [[{"version": "3"}]]])
def test_slimes_and_miless_versions_are_not_taken_for_those_of_tokens(tmp_path, theirs):
    torch.save({"samples": [MINIMAL | {"weight_versions": theirs}]}, tmp_path / "0.pt")
    assert load_rollouts(tmp_path / "0.pt")[0][0].weight_versions is None


@pytest.mark.parametrize(
    ("versions", "cause"),
    [([3], "has 1 entries"), ([3, -2], "holds -2"), ([3, 2**31], "holds 2"), (["3", "4"], "int")],
)
def test_bad_versions_are_named(tmp_path, versions, cause):
    content = {"format_version": 3, "samples": [MINIMAL | {"weight_versions": versions}]}
    torch.save(content, tmp_path / "0.pt")
    with pytest.raises(InputError, match=f"sample 0: .*weight_versions.*{cause}"):
        load_rollouts(tmp_path / "0.pt")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tokens": [1]}, "no 'response_length'"),
        (MINIMAL | {"tokens": [1, -2, 3]}, "negative"),
        (MINIMAL | {"tokens": [1, 2.5, 3]}, "list of int"),
        (MINIMAL | {"response_length": 4}, "only 3 tokens"),
        (MINIMAL | {"reward": float("nan")}, "finite number"),
        (MINIMAL | {"reward": {"score": 1}}, "finite number"),
        (MINIMAL | {"group_index": None}, "whole number"),
        (MINIMAL | {"loss_mask": [1]}, "loss_mask has 1 entries"),
        (MINIMAL | {"loss_mask": [1, 2]}, "only 0 and 1"),
        ("text", "expected a dict"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, row, cause):
    torch.save({"samples": [MINIMAL, row]}, tmp_path / "0.pt")
    with pytest.raises(InputError, match=f"0.pt, sample 1: .*{cause}"):
        load_rollouts(tmp_path / "0.pt")


@pytest.fixture
def compare(tmp_path, capsys):
    def run(other, *flags, metadata=None):
        save_rollouts(tmp_path / "a.pt", SAMPLES, metadata={"sampling": {"temperature": 1.0}})
        save_rollouts(tmp_path / "b.parquet", other, metadata=metadata)
        status = main(["rollouts", "compare", f"{tmp_path}/a.pt", f"{tmp_path}/b.parquet", *flags])
        return status, capsys.readouterr().out

    return run


DIVERGED = [
    replace(SAMPLES[0], response="it was\x1b 3", response_tokens=(12, 9, 32, 1)),
    SAMPLES[1],
]


def test_compare_gives_json(compare):
    status, output = compare(DIVERGED, "--json")
    result = json.loads(output)
    assert (status, result["passed"], result["mean_match"], result["min_match"]) == (
        1,
        False,
        0.875,
        0.75,
    )
    assert [(s["match"], s["first_divergence"]) for s in result["samples"]] == [
        (0.75, 1),
        (1, None),
    ]


def test_the_mean_must_be_above_the_threshold_and_1_means_identical(compare):
    cases = [(DIVERGED, "0.875"), (DIVERGED, "0.874"), (DIVERGED, "1"), (SAMPLES, "1")]
    assert [compare(other, "--min-match-ratio", ratio)[0] for other, ratio in cases] == [1, 0, 1, 0]


def test_compare_explains_itself(compare):
    _, output = compare(DIVERGED, metadata={"sampling": {"temperature": 0.5}})
    assert "sample 0: match 0.750, first diverges at response token 1" in output
    assert "it »is 2  [23, 32, 1]" in output and "it »was\\x1b 3  [9, 32, 1]" in output
    assert "temperature 1.0 against 0.5" in output


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (SAMPLES[:1], "counts differ: 2 in A, 1 in B"),
        ([SAMPLES[0], replace(SAMPLES[1], prompt_tokens=(7,))], "prompt tokens differ in 1 of 2"),
    ],
)
def test_other_inputs_fail_at_any_threshold(compare, other, cause):
    status, output = compare(other, "--min-match-ratio=0")
    assert status == 1 and cause in output


@pytest.mark.parametrize(("command", "files"), [("show", 1), ("compare", 2)])
def test_the_commands_work_without_megatron(command, files):
    arguments = ["rollouts", command, *[FIXTURES / "recording_v1.parquet"] * files]
    python = [sys.executable, "-X", "importtime", "-m", "megatron_rl"]
    done = subprocess.run([*python, *arguments], capture_output=True, text=True, check=True)
    assert ("it is 2" if command == "show" else "passed") in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"megatron", "transformers"}
