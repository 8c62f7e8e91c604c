"""An export is the model that was trained, in the form that its source had."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support import reference
from tests.support.audits import audit
from tests.support.ranks import launch
from tests.support.runs import command, read_weights, refusal, train
from tests.support.stored import FP8, MULTI_TOKEN, in_fp8, in_transformers, restored
from tests.support.tiny import EOS, EOT, SHAPE, TEMPLATE, build_tokenizer

HF, MEGATRON = "--train-backend=hf", "--train-backend=megatron"
READ_BACK = """
import json, sys, transformers
folder = sys.argv[1]
config = transformers.AutoConfig.from_pretrained(folder).to_dict()
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
text = tokenizer.apply_chat_template([{"role": "user", "content": "ab 1+2"}], tokenize=False)
del config["_name_or_path"]
print(json.dumps([transformers.__version__, config, tokenizer(text)["input_ids"]], default=str))
"""


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def published(tiny, tmp_path):
    """As transformers 4 wrote a model, which is how most are on the hub."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "published")
    config = SHAPE | {"model_type": "llama", "rope_theta": 1e6, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ["<eot>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").unlink()
    for name in ("LICENSE", "README.md", "trainer_state.json"):
        (folder / name).write_text("{}")
    return folder


def export(*words):
    outcome = launch(1, command, ["export", *words])
    assert outcome.statuses == [0], outcome.output


@pytest.mark.megatron
def test_the_sources_files_are_kept_to_the_byte(run_flags, published, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(*run_flags, "--hf-checkpoint", published, "--save", run, "--save-hf", out)
    kept = {path.name: path.read_bytes() for path in published.iterdir()}
    for name in ("README.md", "trainer_state.json", "model.safetensors"):
        del kept[name]
    shutil.rmtree(published)
    export(run, tmp_path / "later")
    for folder in (out, tmp_path / "later"):
        found = {path.name: path.read_bytes() for path in folder.iterdir()}
        assert found.keys() - kept.keys() == {"model.safetensors", "megatron_rl_export.json"}
        assert {name: found[name] for name in kept} == kept


def test_only_what_the_run_changed_is_edited(run_flags, published, tmp_path):
    edit(published / "generation_config.json", eos_token_id=EOT, top_k=7)
    edit(published / "config.json", eos_token_id=EOT)
    (tmp_path / "own.jinja").write_text(own := TEMPLATE.replace(":", "="))
    flags = [word for word in run_flags if word != "--fp32"] + ["--bf16", "--train-iters=1"]
    flags += ["--hf-checkpoint", published, "--chat-template", tmp_path / "own.jinja"]
    assert "<s>u=0+1" in train(*flags, "--save-hf", tmp_path / "out").output

    def changes(name):
        then, now = (json.loads((f / name).read_text()) for f in (published, tmp_path / "out"))
        return {key: now.get(key) for key in then | now if then.get(key) != now.get(key)}

    assert changes("config.json") == {"torch_dtype": "bfloat16"}
    assert changes("generation_config.json") == {"eos_token_id": [EOT, EOS]}
    assert changes("tokenizer_config.json") == {"chat_template": own}
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == own
    assert "cannot read --chat-template" in refusal(*run_flags, "--chat-template", tmp_path / "no")


@pytest.mark.parametrize("backend", [HF, pytest.param(MEGATRON, marks=pytest.mark.slow)])
def test_a_vision_tower_passes_through(run_flags, tmp_path, backend):
    text = SHAPE | {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    AutoModelForImageTextToText.from_config(config).save_pretrained(source)
    build_tokenizer().save_pretrained(source)
    outcome = train(*run_flags, backend, "--hf-checkpoint", source, "--save", run, "--save-hf", out)
    assert "exports pass on 21 tensors" in outcome.output
    before, after = read_weights(source), read_weights(out)
    assert before.keys() == after.keys()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if ".visual." in name} <= unchanged
    assert "lm_head.weight" not in unchanged
    shutil.rmtree(source)
    export(run, tmp_path / "later")
    assert reference.largest_difference(read_weights(tmp_path / "later"), after) == 0
    _, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"]


@pytest.mark.slow
@pytest.mark.megatron
def test_fused_fp8_experts_and_a_multi_token_layer_come_back_from_a_sharded_run(
    run_flags, tiny, tmp_path
):
    held = in_transformers(tiny("deepseek_v3")).state_dict()
    stored, meant = in_fp8(held | {MULTI_TOKEN: torch.randn(48, 96)})
    source = restored(tiny("deepseek_v3"), tmp_path / "source", stored, quantization_config=FP8)
    flags = [*run_flags, "--hf-checkpoint", source, "--save-interval=1"]
    flags += ["--tensor-model-parallel-size=2", "--expert-model-parallel-size=2"]
    flags += ["--sequence-parallel", "--lr=1e-30"]  # It moves only the zeros.
    for run in (tmp_path / "run", tmp_path / "again"):
        output = train(*flags, "--save", run, "--save-hf", f"{run}_out", ranks=2).output
    assert "fp8 weights are dequantized" in output and "exports pass on 1 tensor " in output
    assert audit("compare", tmp_path / "run", tmp_path / "again")[0] == 0
    assert (run / "iter_0000002" / "untrained_0.safetensors").stat().st_nlink == 2
    shutil.rmtree(source)
    export(run, tmp_path / "later")
    for folder in (tmp_path / "run_out", tmp_path / "later"):
        torch.testing.assert_close(read_weights(folder), meant, rtol=0, atol=1e-28)
        assert "quantization_config" not in (folder / "config.json").read_text()


@pytest.mark.slow
def test_transformers_4_and_5_read_the_export_as_they_read_its_source(
    run_flags, published, tmp_path
):
    train(*run_flags, "--hf-checkpoint", published, "--save-hf", tmp_path / "out")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "old"], check=True)
    older = tmp_path / "old" / "bin" / "python"
    install = ["-m", "pip", "install", "--quiet", "transformers==4.57.*", "jinja2"]
    subprocess.run([older, *install], check=True)
    ids = []
    for python, release in ((older, "4.57"), (sys.executable, "5.")):
        source, exported = (
            json.loads(subprocess.check_output([python, "-c", READ_BACK, folder]))
            for folder in (published, tmp_path / "out")
        )
        version, config, tokens = exported
        assert source == exported and version.startswith(release)
        assert config.get("rope_parameters", config)["rope_theta"] == 1e6
        ids.append(tokens)
    assert ids[0] == ids[1]
