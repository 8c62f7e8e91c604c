"""What `datasets` and pyarrow wrote is read as they read it."""

from functools import partial

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.config import DataConfig
from megatron_rl.data.data_sets import with_commit
from megatron_rl.data.demonstrations import Demonstrations
from megatron_rl.data.sources import open_sources
from megatron_rl.util.numpy_values import without_numpy
from megatron_rl.util.python_objects import PythonObject
from tests.support.checkpoints import assert_same_training, iteration, manifest
from tests.support.hub import serving, use_hub_for_data
from tests.support.rows import codec_for, load_prompts, parquet, write_rows
from tests.support.runs import train

MIXED = [
    {"prompt": "1", "label": 1, "info": {"tests": ["a"]}, "deep": {"in": [{"a": 1}, {"b": None}]}},
    {"prompt": "2", "label": "2 m", "info": {"size": 2.5}, "deep": {"in": []}},
]
CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: a.csv}, {split: test, path: b.csv}]
  sep: "#"
  %s
- config_name: hard
  data_files: [{split: train, path: c.csv}]
  sep: "#"
---
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def rows_of(source):
    source = source if isinstance(source, str) else str(source)
    return [row for part in open_sources(source, ["prompt"], print) for _, row in part.rows]


def prompts_of(tiny, source, **options):
    return [sample.prompt for sample in load_prompts(tiny, source, **options)]


def named(*prompts):
    return [{"prompt": prompt, "label": 1, "response": "1"} for prompt in prompts]


def fill(folder, names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            path.write_bytes(parquet(named(name)))
        else:
            write_rows(path, named(name))
    return folder


@pytest.mark.parametrize("form", ["object", "parquet", "saved", "arrow", "hub"])
def test_a_json_column_is_given_as_datasets_gives_it(tmp_path, form):
    made = datasets.Dataset.from_list(MIXED, on_mixed_types="use_json")
    assert "Json" in repr(made.features["label"]) and "Json" in repr(made.features["deep"])
    made.save_to_disk(tmp_path / "saved")
    made.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "lines").mkdir()
    write_rows(tmp_path / "lines" / "train.jsonl", MIXED)
    sources = {
        "object": PythonObject.of(made, "rows"),
        "parquet": tmp_path / "a.parquet",
        "saved": tmp_path / "saved",
        "arrow": tmp_path / "saved" / "*.arrow",
        "hub": f"hf:{tmp_path}/lines",
    }
    assert rows_of(sources[form]) == list(made) == MIXED


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text('1a"é', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=25)
@given(st.lists(JSON_VALUES, min_size=1, max_size=3))
def test_any_json_value_comes_back_even_among_tools(values):
    features = datasets.Features({"x": datasets.Json(), "tools": datasets.List(datasets.Json())})
    made = datasets.Dataset.from_list([{"x": v, "tools": [{"a": v}]} for v in values], features)
    assert rows_of(PythonObject.of(made, "rows")) == list(made)


def test_a_json_column_that_pyarrow_wrote_and_text_that_only_looks_like_one(tmp_path):
    texts = pa.array(['{"a": 1}'])
    table = pa.table({"typed": texts.cast(pa.json_()), "text": texts})
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write(table)
    assert rows_of(tmp_path) == [{"typed": {"a": 1}, "text": '{"a": 1}'}] * 2


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
        ["train-00000-of-00001.parquet", "dev-00000-of-00001.parquet"],
        ["train.jsonl", "unrelated.jsonl"],
        ["train/a.jsonl", "train/deep/b.jsonl"],
        ["sums_train.jsonl", "more/train_2.jsonl"],
    ],
)
def test_a_folder_gives_the_split_that_datasets_takes(tiny, tmp_path, names):
    folder = fill(tmp_path / "set", [*names, names[0].replace("train", "test")])
    loaded = datasets.load_dataset(str(folder))
    for source in (folder, f"hf:{folder}"):
        assert sorted(prompts_of(tiny, source)) == sorted(loaded["train"]["prompt"])
        assert prompts_of(tiny, source, held_out=True) == list(loaded["test"]["prompt"])
    assert "the split train is read, and not" in load_prompts(tiny, folder).summary.notes[0]


def test_demonstrations_take_their_split_too(tiny, tmp_path):
    fill(tmp_path, ["train-0.jsonl", "train-1.jsonl", "validation.jsonl"])
    codec = codec_for(tiny("llama"), DataConfig())
    given = (str(tmp_path), DataConfig(), codec, codec.source.length_limit)
    assert [len(Demonstrations(*given, held_out=held)) for held in (False, True)] == [2, 1]


def test_a_folder_without_the_wanted_split_is_refused(tiny, tmp_path):
    fill(tmp_path, ["test.jsonl"])
    with pytest.raises(InputError, match="no split named train, only test; name the files"):
        load_prompts(tiny, tmp_path)
    assert prompts_of(tiny, tmp_path, held_out=True) == prompts_of(tiny, tmp_path / "*")
    assert prompts_of(tiny, f"hf:{tmp_path}:default@test") == ["test.jsonl"]
    fill(tmp_path, ["data/train-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl"])
    with pytest.raises(InputError, match="no split named test or validation, only train, extra"):
        load_prompts(tiny, tmp_path, held_out=True)


def test_what_is_no_data_makes_no_split_and_no_row(tiny, tmp_path):
    others = ["train.py", "test.sh", "dataset_infos.json", "_temporary/0/c.jsonl", ".d.jsonl"]
    folder = fill(tmp_path / "test [1]", ["a.jsonl", "b.parquet", *others])
    assert prompts_of(tiny, folder) == ["a.jsonl", "b.parquet"]
    assert "dataset_infos.json" in load_prompts(tiny, folder).summary.notes[0]


def test_a_snapshot_in_the_hubs_cache_is_made_of_links(tiny, tmp_path):
    blobs = fill(tmp_path / ".cache" / "blobs", ["1", "2"])
    (snapshot := tmp_path / ".cache" / "snapshot").mkdir()
    (snapshot / "train.jsonl").symlink_to(blobs / "1")
    (snapshot / "test.jsonl").symlink_to(blobs / "2")
    (tmp_path / "link").symlink_to(snapshot)
    assert prompts_of(tiny, snapshot) == prompts_of(tiny, tmp_path / "link") == ["1"]


def test_a_readme_says_which_files_to_read_and_how(tiny, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text(f"prompt#label\n{name}#1\n")
    (tmp_path / "README.md").write_text(CARD % "")
    with pytest.raises(InputError, match=r"easy.*hard.*write hf:.*\[:CONFIG\]"):
        load_prompts(tiny, tmp_path)
    assert prompts_of(tiny, f"hf:{tmp_path}:hard") == ["c"]
    (tmp_path / "README.md").write_text(CARD % "default: true")
    assert rows_of(tmp_path) == list(datasets.load_dataset(str(tmp_path), split="train"))
    assert prompts_of(tiny, tmp_path) + prompts_of(tiny, tmp_path, held_out=True) == ["a", "b"]


def test_a_folder_that_save_to_disk_wrote(tiny, tmp_path):
    first, second = (datasets.Dataset.from_list(named(*names)) for names in ("abc", "d"))
    folder = tmp_path / "all" / "both"
    datasets.DatasetDict(train=first, test=second).save_to_disk(folder, num_shards={"train": 2})
    # This leaves a further Arrow file in the folder, which is no part of the data set.
    datasets.load_from_disk(folder / "train").map(lambda row: {"prompt": "mapped"})
    assert len(list(folder.glob("train/*.arrow"))) == 3
    for source in (folder, folder / "train", folder.parent, f"hf:{folder}"):
        assert prompts_of(tiny, source) == ["a", "b", "c"]
    assert prompts_of(tiny, folder, held_out=True) == prompts_of(tiny, folder / "test") == ["d"]
    assert prompts_of(tiny, f"hf:{folder}@test") == ["d"]
    with pytest.raises(InputError, match=r"dataset_info\.json holds no rows; name the data set's"):
        rows_of(folder / "test" / "*")
    (folder / "test" / "state.json").write_text("{")
    with pytest.raises(InputError, match=r"cannot load .*test: Expecting"):
        rows_of(folder / "test")


@pytest.mark.parametrize("pattern", ["", "*", "**/*.parquet", "label=*/*/*.parquet"])
def test_partitioned_parquet_keeps_its_columns(tmp_path, monkeypatch, pattern):
    topics = ["unit_test", "a/b é", None]
    rows = [{"prompt": f"p{n}", "label": n, "topic": topic} for n, topic in enumerate(topics)]
    folder = tmp_path / "run=1" / "table"
    pq.write_to_dataset(pa.Table.from_pylist(rows), folder, ["label", "topic"])
    (folder / "_SUCCESS").touch()
    monkeypatch.chdir(tmp_path)
    for base in (folder, folder.relative_to(tmp_path)):
        assert rows_of(base / pattern) == pq.read_table(folder).to_pylist() == rows


def test_partitions_and_splits_together(tiny, tmp_path):
    frame = pandas.DataFrame({"prompt": ["a", "b"], "label": [1, 2], "split": ["train", "test"]})
    frame.to_parquet(tmp_path / "one", partition_cols=["label", "split"])
    for split, part in frame.groupby("split"):
        part.to_parquet(tmp_path / "two" / split, partition_cols=["label"])
    for folder in (tmp_path / "one", tmp_path / "two"):
        sets = [load_prompts(tiny, folder, held_out=held) for held in (False, True)]
        assert [[(s.prompt, s.label) for s in one] for one in sets] == [[("a", 1)], [("b", 2)]]


@pytest.mark.parametrize(
    "names",
    [
        ["split=train/a.parquet", "split=test/a.parquet", "dataset_info.json", "stats.json"],
        ["data/split=train/a.parquet", "data/split=test/a.parquet"],
        ["data/n=1/Split=Train/a.parquet", "data/n=1/Split=val/a.parquet"],
        ["Train.jsonl", "Test.jsonl"],
        ["train.jsonl", "TEST.jsonl"],
        ["Train/test_cases.jsonl", "Dev/a.jsonl"],
        ["mathTrainSet.jsonl", "testset.jsonl"],
    ],
)
def test_splits_that_datasets_does_not_find(tiny, tmp_path, names):
    fill(tmp_path, names)
    found = [prompts_of(tiny, tmp_path, held_out=held) for held in (False, True)]
    assert found == [names[:1], names[1:2]]


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("", ["set=train/a.parquet", "set=test/a.parquet"]),
        ("", ["train_test/train.jsonl", "train_test/test.jsonl"]),
        ("", ["train/train.jsonl", "train/val.jsonl"]),
        ("", ["all.jsonl", "Test.jsonl"]),
        ("hf:", ["Train.jsonl", "Test.jsonl"]),
    ],
)
def test_splits_are_never_read_together(tiny, tmp_path, prefix, names):
    with pytest.raises(InputError, match=r"mixes the splits|no split named train"):
        load_prompts(tiny, f"{prefix}{fill(tmp_path, names)}")


@pytest.mark.parametrize("kind", [pa.float16(), pa.float32(), pa.float64()])
def test_a_narrow_float_is_the_number_that_was_written(tmp_path, kind):
    rows = [{"label": n, "reward_model": {"ground_truth": [n]}} for n in (0.1, -2.7, 2048.0, None)]
    wrapped = pa.struct({"ground_truth": pa.list_(kind)})
    table = pa.Table.from_pylist(rows).cast(pa.schema({"label": kind, "reward_model": wrapped}))
    pq.write_table(table, tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows
    assert without_numpy(list(table["label"].to_numpy()[:3])) == [0.1, -2.7, 2048]


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def publish(hub, folder, version, *revisions):
    folder.mkdir(exist_ok=True)
    for split in ("train", "test", "dev"):
        write_rows(folder / f"{split}.jsonl", named(f"{split} {version}", f"{version}"))
    splits = ", ".join(f"{{split: {s}, path: {s}.jsonl}}" for s in ("train", "test", "dev"))
    card = f"---\nconfigs: [{{config_name: main, data_files: [{splits}]}}]\n---\n"
    (folder / "README.md").write_text(card)
    return hub.publish("some/sums", folder, *revisions)


def test_a_revision_of_a_data_set_on_the_hub(hub, tmp_path):
    first = publish(hub, tmp_path / "set", 1, "main", "v1", "dev", "release-1")
    second = publish(hub, tmp_path / "set", 2)
    expected = {
        "": ("train 2", second),
        "@v1": ("train 1", f"{first}"),
        "@release-1": ("train 1", f"{first}"),
        f"@{first}": ("train 1", f"{first}"),
        "@dev": ("dev 2", f"{second}@dev"),  # It is a branch too.
        "@dev:main": ("train 1", f"{first}:main"),
        "@v1@test": ("test 1", f"{first}@test"),
        ":main@test[:1]": ("test 2", f"{second}:main@test[:1]"),
        "@test+train": ("test 2", f"{second}@test+train"),
    }
    with use_hub_for_data(hub.url, tmp_path):
        for ending, (prompt, pinned) in expected.items():
            assert rows_of(f"hf:some/sums{ending}")[0]["prompt"] == prompt
            assert with_commit(f"hf:some/sums{ending}") == f"hf:some/sums@{pinned}"
        with pytest.raises(InputError, match="Revision 'v3' doesn't exist"):
            rows_of("hf:some/sums@v3")
        with pytest.raises(InputError, match=r"must be hf:NAME\[@REVISION"):
            rows_of("hf:some/sums@")


def test_offline_the_cache_never_stands_in_for_another_revision(hub, tmp_path):
    first, second = (publish(hub, tmp_path / "set", n, "main", f"v{n}") for n in (1, 2))
    with use_hub_for_data(hub.url, tmp_path):
        datasets.load_dataset("some/sums")
    with use_hub_for_data(hub.url, tmp_path, offline=True):
        assert datasets.load_dataset("some/sums", revision=first)["train"][1]["prompt"] == "2"
        assert with_commit("hf:some/sums@test") == f"hf:some/sums@{second}@test"
        assert rows_of(f"hf:some/sums@{second}@test") == named("test 2", "2")
        for revision in (first, "v1"):
            with pytest.raises(InputError, match=f"only its latest commit, {second}"):
                rows_of(f"hf:some/sums@{revision}")


@pytest.mark.slow
def test_a_resume_asks_for_the_commit_that_the_run_got(hub, run_flags, tmp_path):
    first, name = publish(hub, tmp_path / "set", 1), "hf:some/sums"
    flags = [*run_flags, "--train-backend=hf", "--save-interval=1", "--prompt-data", name]
    flags += ["--eval-prompt-data", "held", name, "--expert-data", f"{name}@dev"]
    flags += ["--skip-eval-before-train"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(*flags, "--save", whole, prepare=partial(use_hub_for_data, hub.url, tmp_path / "a"))
    publish(hub, tmp_path / "set", 2)
    flags += ["--load", whole, "--ckpt-step=1", "--save", resumed]
    train(*flags, prepare=partial(use_hub_for_data, hub.url, tmp_path / "b"))
    assert_same_training(whole, resumed, 2)
    stored = manifest(iteration(resumed, 2))["settings"]
    assert stored["eval-prompt-data"] == [["held", f"{name}@{first}"]]
    assert stored["expert-data"] == f"{name}@{first}@dev"
