"""Whatever transformers loads from a hub, we load, and a run stays on the commit that it got."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_rl.config import AdapterConfig, Config, ModelConfig
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.identity import with_commits
from megatron_rl.runtime.ranks import Ranks
from tests.support.checkpoints import assert_same_training, iteration, manifest
from tests.support.hub import serving, use_hub
from tests.support.ranks import launch
from tests.support.runs import command, read_weights, train, try_train
from tests.support.stand_ins import save_reward_model

NAME = "some/model"


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """In shards, with files that change results when they are lost."""
    folder = tmp_path_factory.mktemp("published")
    loaded = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    loaded.generation_config.eos_token_id = [5, 7]
    loaded.save_pretrained(folder, max_shard_size="100KB")
    AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(folder)
    (folder / "LICENSE").write_text("Free")
    assert (folder / "model.safetensors.index.json").exists()
    return folder


def theirs(name=NAME, **options):
    loaded = AutoModelForCausalLM.from_pretrained(name, **options)
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    ends = loaded.generation_config.eos_token_id
    return loaded.model.embed_tokens.weight.tolist(), tokenizer.chat_template, ends


def ours(name=NAME):
    source = ModelSource(name)
    embedding = source.stored_tensors()["model.embed_tokens.weight"][:]
    ends = source.generation_config.get("eos_token_id")
    return embedding.tolist(), Codec(source).tokenizer.chat_template, ends


def once(status, part):
    left = [status]
    return lambda method, path: left.pop() if part in f"{method} {path}" and left else None


def no_listing(method, path):
    return 404 if path.startswith("/api/") else None


@pytest.mark.parametrize(
    "part",
    ["/api/", "/tree/", "/config.json", "generation_config", "chat_template.jinja", "00002-of"],
)
@pytest.mark.parametrize("status", [429, 503])
def test_one_failed_request_loses_nothing(hub, model, tmp_path, status, part):
    hub.publish(NAME, model)
    hub.fault = once(status, part)
    with use_hub(hub.url, tmp_path):
        assert ours() == theirs(model)
        assert ModelSource(NAME).small_files["LICENSE"] == b"Free"


def test_a_hub_that_lists_nothing(hub, tiny, tmp_path):
    hub.publish(NAME, tiny("llama"))
    hub.fault = no_listing
    with use_hub(hub.url, tmp_path / "theirs"):
        expected = theirs()
    with use_hub(hub.url, tmp_path / "ours"):
        assert ours() == expected


@pytest.mark.parametrize("state", ["offline", "down", "gated"])
@pytest.mark.parametrize("fill", [theirs, ours])
def test_a_filled_cache_serves_without_the_hub(hub, model, tmp_path, state, fill):
    hub.publish(NAME, model)
    with use_hub(hub.url, tmp_path):
        expected = fill()
    hub.requests.clear()
    hub.gated = {NAME} if state == "gated" else set()
    hub.fault = lambda *_: 503 if state == "down" else None
    with use_hub(hub.url, tmp_path, offline=state == "offline"):
        assert ours() == expected
        assert bool(hub.requests) == (state != "offline")
        assert fill() == expected


def test_a_file_that_never_arrives_is_not_taken_to_be_absent(hub, model, tmp_path):
    hub.publish(NAME, model)
    hub.fault = lambda method, path: 503 if path.endswith("generation_config.json") else None
    with use_hub(hub.url, tmp_path):
        with pytest.raises(InputError, match="the hub did not serve it"):
            ModelSource(NAME)
        hub.fault = no_listing
        assert ModelSource(NAME).eos_ids >= {5, 7}


@pytest.mark.parametrize(
    ("name", "revision", "offline"),
    [("some/gated", None, False), ("no/model", None, False), (NAME, "v9", False), (NAME, None, 1)],
)
def test_transformers_advice_is_kept(hub, model, tmp_path, name, revision, offline):
    for published in (NAME, "some/gated"):
        hub.publish(published, model)
    hub.gated = {"some/gated"}
    with use_hub(hub.url, tmp_path, offline=bool(offline)):
        with pytest.raises(OSError) as their_error:
            AutoModelForCausalLM.from_pretrained(name, revision=revision)
        with pytest.raises(InputError) as our_error:
            ModelSource(f"{name}@{revision}" if revision else name)
    for line in str(their_error.value).splitlines()[:2]:
        assert line in str(our_error.value)


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, model, tiny, tmp_path):
    first = hub.publish(NAME, model, "v1", "refs/pr/1")
    hub.publish(NAME, tiny("qwen2"))
    with use_hub(hub.url, tmp_path):
        for revision in ("v1", "refs/pr/1", first, "main"):
            assert ours(f"{NAME}@{revision}") == theirs(revision=revision)
        assert ours(f"{NAME}@v1") != ours()
    with use_hub(hub.url, tmp_path, offline=True):
        assert ModelSource(f"{NAME}@v1").commit == first


def test_a_folder_has_no_revision_but_its_name_may_have_an_at(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ours(shutil.copytree(model, "model@2")) == theirs(model)
    with pytest.raises(InputError, match="model is a folder; leave it out"):
        ModelSource(shutil.copytree(model, "model") + "@v1")
    with pytest.raises(InputError, match="needs a branch, tag or commit after its @"):
        ModelSource(f"{NAME}@")


def test_only_what_is_needed_is_downloaded(hub, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "original").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "original/params.json"):
        (folder / name).write_text("{}")
    hub.publish(NAME, folder)
    with use_hub(hub.url, tmp_path / "cache"):
        source = ModelSource(NAME)
        assert not list(source.folder.glob("*.safetensors"))
        source.weight_files()
    assert {p.name for p in source.folder.iterdir()} == {p.name for p in model.iterdir()}


def republish(hub, name, folder, copy, *revisions):
    """The same model with other weights."""
    shutil.copytree(folder, copy)
    weights = {key: tensor * 1.5 for key, tensor in read_weights(folder).items()}
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return hub.publish(name, copy, *revisions)


def test_an_adapters_base_is_at_its_revision(hub, tiny, tmp_path):
    first = hub.publish(NAME, tiny("llama"), "v1")
    last = republish(hub, NAME, tiny("llama"), tmp_path / "later")
    settings = {"base_model_name_or_path": NAME, "revision": "v1"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    for name, commit in ((NAME, first), (f"{NAME}@main", last)):
        config = Config(
            model=ModelConfig(hf_checkpoint=name),
            adapter=AdapterConfig(lora_adapter_path=str(tmp_path)),
        )
        with use_hub(hub.url, tmp_path / "cache"):
            assert with_commits(config, Ranks())[0].model.hf_checkpoint == f"{NAME}@{commit}"


def test_a_resume_asks_for_the_commits_that_the_run_got(hub, run_flags, tiny, tmp_path):
    save_reward_model(tmp_path / "judge")
    folders = {NAME: tiny("llama"), "some/teacher": tiny("qwen2"), "some/judge": tmp_path / "judge"}
    commits = {name: hub.publish(name, folder) for name, folder in folders.items()}
    flags = [*run_flags, "--train-backend=hf", f"--hf-checkpoint={NAME}", "--save-interval=1"]
    flags += ["--opd-teacher-load=some/teacher@main", "--reward-model=some/judge"]
    flags += ["--ref-load=some/teacher", "--grpo-kl-beta=0.1"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(*flags, "--save", whole, prepare=partial(use_hub, hub.url, tmp_path / "cache"))
    for number, (name, folder) in enumerate(folders.items()):
        republish(hub, name, folder, tmp_path / f"later_{number}")

    elsewhere = partial(use_hub, hub.url, tmp_path / "empty_cache")
    train(*flags, "--load", whole, "--ckpt-step=1", "--save", resumed, prepare=elsewhere)
    assert_same_training(whole, resumed, 2)
    settings = manifest(iteration(resumed, 2))["settings"]
    given = {"hf-checkpoint": NAME, "ref-load": "some/teacher", "reward-model": "some/judge"}
    for flag, name in (given | {"opd-teacher-load": "some/teacher"}).items():
        assert settings[flag] == f"{name}@{commits[name]}"

    moved = try_train(*flags, f"--hf-checkpoint={NAME}@main", "--save", whole, prepare=elsewhere)
    assert moved.statuses == [2] and "the initial weights" in moved.output


@pytest.mark.slow
def test_an_adapter_stays_on_its_bases_commit(hub, run_flags, tiny, tmp_path):
    from peft import AutoPeftModelForCausalLM

    hub.publish(NAME, tiny("llama"))
    prepare = partial(use_hub, hub.url, tmp_path / "cache")
    flags = [f"--hf-checkpoint={NAME}", "--lora-rank=2", "--save-lora", tmp_path / "adapter"]
    train(*run_flags, *flags, "--save", tmp_path / "run", prepare=prepare)
    republish(hub, NAME, tiny("llama"), tmp_path / "later")
    exported = launch(1, command, ["export", tmp_path / "run", tmp_path / "merged"], prepare)
    assert exported.statuses == [0], exported.output
    with prepare():
        adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(9)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_that_records_no_commit_resumes(hub, run_flags, tiny, tmp_path):
    """A run from a folder records none, like any run of the first release."""
    flags = [*run_flags, "--train-backend=hf", "--save", tmp_path / "run"]
    train(*flags, "--train-iters=1")
    assert "commit" not in json.dumps(manifest(iteration(tmp_path / "run", 1))["identity"])
    commit = hub.publish(NAME, tiny("llama"))
    train(*flags, f"--hf-checkpoint={NAME}", prepare=partial(use_hub, hub.url, tmp_path / "cache"))
    assert commit in manifest(iteration(tmp_path / "run", 2))["identity"].values()
