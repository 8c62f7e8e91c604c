"""What is refused about a model or a layout, and what is read of its files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.source import ModelSource
from tests.support.backend import PP, TP
from tests.support.runs import read_weights, refusal, train

pytestmark = pytest.mark.megatron


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        (
            {"model_type": "gemma"},
            [],
            "'gemma', not one of deepseek_v3, gemma3, gemma3_text, gemma4, gemma4_text, glm4_moe",
        ),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, [], "never run"),
        ({"architectures": ["LlamaForSequenceClassification"]}, [], "SequenceClassification"),
        ({"hidden_act": "gelu"}, [], "hidden_act is 'gelu'"),
        ({"attention_dropout": 0.1}, [], "attention_dropout"),
        ({"quantization_config": {"quant_method": "fp8"}}, [], "weight_block_size None"),
        ({"quantization_config": {"quant_method": "awq"}}, ["--train-backend=hf"], "method 'awq'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, [], "is 'dynamic'"),
        ({"hidden_size": "wide"}, [], "config.json is not valid"),
        ({}, ["--rollout-max-response-len", 250], "max_position_embeddings of 256"),
        ({}, ["--num-layers", 3], "--num-layers 3 disagrees with the model, which has 2"),
        ({}, ["--untie-embeddings-and-output-weights"], "which goes without it"),
        ({}, ["--transformer-impl", "transformer_engine"], "needs a GPU"),
        ({}, ["--recompute-activations", "--recompute-modules=layernorm"], "Transformer Engine"),
        ({}, ["--no-swiglu"], "turned off disagrees with the model, which needs it"),
        ({}, [TP, 3], "3 does not divide the model's 4 attention heads; use 1, 2 or 4"),
        ({}, [PP, 3], "3 is above the model's 2 layers"),
        ({}, [TP, 2], "world size of 1; launch a multiple of 2 ranks"),
        (
            {
                "num_attention_heads": 9,
                "num_key_value_heads": 3,
                "hidden_size": 72,
                "intermediate_size": 90,
            },
            [TP, 2],
            "2 does not divide the model's 9 attention heads; use 1 or 3",
        ),
    ],
)
def test_refused_before_the_weights_are_opened(run_flags, folder, changes, flags, cause):
    edit_config(folder, changes)
    (folder / "model.safetensors").unlink()
    assert cause in refusal(*run_flags, "--hf-checkpoint", folder, *flags)


def test_architecture_flags_that_agree_pass(run_flags):
    flags = "--num-layers 2 --hidden-size 48 --ffn-hidden-size 80 --num-attention-heads 4 --swiglu"
    flags += " --group-query-attention --num-query-groups 2 --kv-channels 16 --vocab-size 64"
    flags += " --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear --rotary-base 500"
    flags += (
        " --use-rope-scaling --rope-scaling-factor 8 --hidden-dropout 0 --attention-dropout 0.0"
    )
    assert "step 2/2" in train(*run_flags, *flags.split()).output


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: torch.zeros(48, 80)}, f"{UP} has the shape (48, 80), but config.json gives (80, 48)"),
        ({UP: torch.zeros(80, 48, dtype=torch.int8)}, "stored as I8"),
        ({"model.layers.2.mlp.up_proj.weight": torch.zeros(1)}, "has no place"),
        ({"lm_head.weight": torch.zeros(64, 48)}, "lm_head.weight differs"),
    ],
)
def test_a_wrong_tensor_is_named(run_flags, folder, changes, cause):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    assert cause in refusal(*run_flags, "--hf-checkpoint", folder, PP, 2, ranks=2)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", None, "safetensors only"),
        ("model.safetensors", b"cut", "cannot read"),
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "cannot read config.json"),
        ("tokenizer.json", None, "tokenizer"),
        ("chat_template.jinja", None, "--no-apply-chat-template"),
    ],
)
def test_a_missing_or_broken_file_is_named(run_flags, folder, file, content, cause):
    (folder / file).unlink()
    if content:
        (folder / file).write_bytes(content)
    assert cause in refusal(*run_flags, "--hf-checkpoint", folder)


def test_a_rank_reads_only_its_own_part(tiny):
    class Counting:
        def __init__(self, tensor):
            self.tensor, self.read = tensor, 0

        def __getitem__(self, index):
            self.read += self.tensor[index].numel()
            return self.tensor[index]

    tensors = {name: Counting(tensor) for name, tensor in read_weights(tiny("qwen3")).items()}
    for spec in parameter_specs(Architecture.of(ModelSource(tiny("qwen3")))).values():
        spec.read_shard(tensors, rank=1, size=2, rows=32)
    for name, counted in tensors.items():
        assert counted.read == counted.tensor.numel() // (1 if "norm" in name else 2), name


def test_transformer_engines_names_map_onto_the_local_ones():
    names = {
        "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
        "self_attention.linear_qkv.weight": "self_attention.linear_qkv.weight",
        "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    }
    model = torch.nn.Module()
    for name in names:
        *path, leaf = f"decoder.layers.0.{name}".split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, torch.nn.Parameter(torch.ones(1)))
    model.get_submodule("decoder.layers.0").layer_number = 12
    assert set(local_parameters(model)) == {f"decoder.layers.11.{name}" for name in names.values()}
