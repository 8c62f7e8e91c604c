"""However a folder stores a model, it gives the same plain tensors and gets its own back."""

import os
import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from megatron_rl.backends.hf import stored_form as hf
from megatron_rl.backends.hf.model import load_model
from megatron_rl.backends.megatron.parameters import parameter_specs, plain_shapes
from megatron_rl.backends.megatron.weights.loading import plain_tensors
from megatron_rl.errors import InputError
from megatron_rl.models import export
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.layout import IN_TRANSFORMERS, StoredLayout
from tests.support.runs import read_weights
from tests.support.stored import (
    FP8,
    MULTI_TOKEN,
    assert_same,
    in_fp8,
    in_mxfp4,
    in_transformers,
    restored,
)
from tests.support.tiny import save_with_vision_tower

PACKED = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "mixtral", "deepseek_v3", "minimax_m2"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "stored_form_v1"


def form_of(folder, checkpoint=None):
    architecture = Architecture.of(source := ModelSource(folder))
    return StoredForm.of(source, architecture, plain_shapes(architecture), checkpoint)


def read_plain(folder):
    architecture = Architecture.of(source := ModelSource(folder))
    tensors = plain_tensors(architecture, source)
    return {name: tensors[name][:] for name in plain_shapes(architecture)}


def exported(folder, dtype=torch.float32):
    return dict(form_of(folder).export(read_plain(folder).items(), dtype))


@pytest.fixture(params=["fp8", "fused fp8", "mxfp4"])
def quantized(request, tiny, tmp_path):
    """A quantized folder, and one with the numbers that it stands for."""
    if request.param == "mxfp4":
        folder, settings = tiny("gpt_oss", hidden_size=64), {"quant_method": "mxfp4"}
        stored, meant = in_mxfp4(read_weights(folder))
    else:
        folder, settings = tiny("deepseek_v3"), FP8
        is_fused = request.param == "fused fp8"
        tensors = in_transformers(folder).state_dict() if is_fused else read_weights(folder)
        stored, meant = in_fp8(tensors | {MULTI_TOKEN: torch.randn(48, 96)})
    return (
        restored(folder, tmp_path / "quantized", stored, quantization_config=settings),
        restored(folder, tmp_path / "meant", meant),
    )


@pytest.mark.parametrize("family", PACKED)
def test_each_form_gives_the_same_plain_tensors_and_is_exported_as_it_came(tiny, tmp_path, family):
    folder = tiny(family)
    saved, held = read_weights(folder), in_transformers(folder).state_dict()
    held = {name: held[name] for name in held if name != "lm_head.weight" or name in saved}
    forms = {"held": held}
    if family.startswith("qwen3_5"):
        beside = {"model.visual.scale": torch.tensor(3), "mtp.experts.down_proj": torch.ones(2)}
        for kind, tensors in ("saved", saved), ("held", held):
            nested = {n.replace("model.", "model.language_model."): t for n, t in tensors.items()}
            forms[f"nested {kind}"] = nested | beside
    assert_same(exported(folder), saved)
    for kind, tensors in forms.items():
        other = restored(folder, tmp_path / kind, tensors)
        assert_same(read_plain(other), read_plain(folder))
        assert_same(exported(other), tensors)
    architecture = Architecture.of(ModelSource(folder))
    implied = StoredForm(architecture, plain_shapes(architecture), IN_TRANSFORMERS).shapes()
    assert implied == {name: tensor.shape for name, tensor in held.items()}


@pytest.mark.parametrize("is_tied", [True, False])
def test_gemma_beside_its_tower_is_read_under_both_of_its_namings(tmp_path, is_tied):
    folder = save_with_vision_tower(tmp_path / "saved", "gemma3", tie_word_embeddings=is_tied)
    model, saved = in_transformers(folder), read_weights(folder)
    held = {n: t for n, t in model.state_dict().items() if not (is_tied and "lm_head" in n)}
    assert "language_model.model.norm.weight" in saved.keys() - held.keys()
    plain = {f"model.{n}": t for n, t in model.model.language_model.state_dict().items()}
    plain |= {} if is_tied else {"lm_head.weight": model.lm_head.weight}
    for own, tensors in (folder, saved), (restored(folder, tmp_path / "held", held), held):
        assert_same(read_plain(own), plain)
        assert_same(exported(own), tensors)


def test_gemma_4s_towers_for_images_and_sound_pass_through(tmp_path):
    folder = save_with_vision_tower(tmp_path, "gemma4_moe")
    stored = read_weights(folder)
    assert {"vision_tower", "audio_tower"} < {name.split(".")[1] for name in stored}
    assert_same(exported(folder), stored)


def test_the_delta_inputs_are_those_that_transformers_takes_apart(tiny):
    mixer = in_transformers(tiny("qwen3_next")).model.layers[0].linear_attn
    plain = read_plain(tiny("qwen3_next"))
    outputs = mixer.in_proj_qkvz.weight.T[None], mixer.in_proj_ba.weight.T[None]
    parts = mixer.fix_query_key_value_ordering(*outputs)
    for name, part in zip(["query", "key", "value", "z", "b", "a"], parts, strict=True):
        assert_same(
            plain[f"model.layers.0.linear_attn.in_proj.{name}.weight"].T, part[0].flatten(1)
        )


def test_queries_gates_and_taps_are_where_transformers_finds_them(tiny):
    stored, plain = read_weights(tiny("qwen3_5")), read_plain(tiny("qwen3_5"))
    delta, attention = "model.layers.0.linear_attn", "model.layers.1.self_attn.q_proj"
    for name, own in ("conv1d", "conv1d"), ("in_proj_qkv", "in_proj"):
        parts = [plain[f"{delta}.{own}.{part}.weight"] for part in ("query", "key", "value")]
        assert_same(torch.cat(parts), stored[f"{delta}.{name}.weight"].flatten(1))
    for kind in ("weight", "bias"):
        query, gate = stored[f"{attention}.{kind}"].unflatten(0, (4, -1)).chunk(2, dim=1)
        assert_same(plain[f"{attention}.query.{kind}"], query.flatten(0, 1))
        assert_same(plain[f"{attention}.gate.{kind}"], gate.flatten(0, 1))


def test_a_plain_expert_of_gpt_oss_computes_what_transformers_does(tiny):
    experts = in_transformers(tiny("gpt_oss")).model.layers[1].mlp.experts
    experts.limit = 0.8  # transformers 5.17 takes the published 7, whatever the config says.
    plain, x = read_plain(tiny("gpt_oss")), torch.randn(5, 48)

    def project(name, inputs):
        own = f"model.layers.1.mlp.experts.2.{name}_proj"
        return inputs @ plain[f"{own}.weight"].T + plain[f"{own}.bias"]

    gate, up = project("gate", x).clamp(max=0.8), project("up", x).clamp(-0.8, 0.8)
    expected = experts(x, torch.full((5, 1), 2), torch.ones(5, 1))
    torch.testing.assert_close(
        project("down", gate * (1.702 * gate).sigmoid() * (up + 1)), expected
    )


def assert_any_rectangle_reads_right(folder, whole):
    lazy = plain_tensors(Architecture.of(source := ModelSource(folder)), source)
    draw = random.Random(0)
    for name, tensor in whole.items():
        index = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in tensor.shape)
        assert torch.equal(lazy[name][index], tensor[index]), name


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_any_rectangle_of_a_packed_tensor_can_be_read(tiny, family):
    assert_any_rectangle_reads_right(tiny(family), read_plain(tiny(family)))


def test_a_rank_reads_only_its_own_heads_and_experts(tiny, tmp_path):
    class Marking:
        def __init__(self, stored):
            self.stored, self.read = stored, torch.zeros(stored.get_shape())
            self.get_shape, self.get_dtype = stored.get_shape, stored.get_dtype

        def __getitem__(self, index):
            self.read[index] = 1
            return self.stored[index]

    held = in_transformers(tiny("qwen3_next")).state_dict()
    source = ModelSource(restored(tiny("qwen3_next"), tmp_path / "fused", held))
    stored = {name: Marking(own) for name, own in source.stored_tensors().items()}
    plain = form_of(source.folder).unpack(stored, "model")
    for name, spec in parameter_specs(Architecture.of(source)).items():
        if not spec.is_expert or ".experts.1." in name:
            spec.read_shard(plain, rank=1, size=2, rows=32)
    shares = {"qkvz.weight": 0.5, "conv1d.weight": 0.5, "q_proj.weight": 0.5, "gate_up_proj": 0.25}
    for end, share in shares.items():
        assert {float(own.read.mean()) for n, own in stored.items() if n.endswith(end)} == {share}


@pytest.mark.parametrize(
    ("family", "name", "tensor", "cause"),
    [
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_ba.weight", None, "lacks the tensor {}"),
        ("qwen3_5", "model.layers.0.linear_attn.conv1d.weight", (96, 4), "{} has the shape"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj", (4, 48, 32), "{} has the shape"),
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj", None, "lacks the tensor {}"),
        ("mixtral", "model.layers.0.mlp.experts.0.w1.weight", (24, 48), "tensor {}, for which"),
        ("deepseek_v3", "model.layers.4.eh_proj.weight", (1,), "tensor {}, for which"),
    ],
)
def test_a_wrong_tensor_is_named_as_it_is_stored(tiny, tmp_path, family, name, tensor, cause):
    tensors = {n: t for n, t in in_transformers(tiny(family)).state_dict().items() if n != name}
    tensors |= {name: torch.zeros(tensor)} if tensor else {}
    with pytest.raises(InputError, match=cause.format(name)):
        read_plain(restored(tiny(family), tmp_path / "wrong", tensors))


def test_a_part_that_never_comes_is_named(tiny):
    plain = read_plain(tiny("gpt_oss"))
    del plain[lost := "model.layers.1.mlp.experts.3.up_proj.bias"]
    with pytest.raises(RuntimeError, match=lost):
        dict(form_of(tiny("gpt_oss")).pack(plain.items()))


def test_quantized_weights_load_and_export_as_the_numbers_that_they_mean(quantized, tmp_path):
    folder, meant = quantized
    assert_same(read_plain(folder), read_plain(meant))
    assert_any_rectangle_reads_right(folder, read_plain(meant))
    export.write_export(tmp_path / "out", exported(folder).items(), Codec(ModelSource(folder)))
    assert_same(read_weights(tmp_path / "out"), read_weights(meant))
    expected = in_transformers(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    model = load_model(source := ModelSource(folder), torch.float32)
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(
        dict(hf.HFStoredForm.of(model, source, None).tensors(model, model.dtype, model.dtype)),
        read_weights(meant),
    )


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "lacks the tensor {}"), ((3, 2), r"{} is F32 of the shape \(3, 2")]
)
def test_wrong_scales_are_named(tiny, tmp_path, scales, cause):
    stored, _ = in_fp8(read_weights(tiny("qwen3")))
    del stored[name := "model.layers.1.mlp.up_proj.weight_scale_inv"]
    stored |= {name: torch.ones(scales)} if scales else {}
    with pytest.raises(InputError, match=cause.format(name)):
        read_plain(restored(tiny("qwen3"), tmp_path / "wrong", stored, quantization_config=FP8))


def test_kimi_k2_is_read_as_deepseek_v3_and_keeps_its_config(tiny, tmp_path):
    plain = tiny("deepseek_v3")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kimi = restored(
        plain, tmp_path / "k2", read_weights(plain), model_type="kimi_k2", auto_map=code
    )
    (kimi / "own.py").write_text("raise SystemExit('it ran')")
    source = ModelSource(kimi)
    assert Architecture.of(source).layer_specs == Architecture.of(ModelSource(plain)).layer_specs
    assert_same(load_model(source, torch.float32).state_dict(), in_transformers(plain).state_dict())
    export.write_export(tmp_path / "out", exported(kimi).items(), Codec(source))
    for name in ("config.json", "own.py"):
        assert (tmp_path / "out" / name).read_bytes() == (kimi / name).read_bytes()


def test_a_tiktoken_vocabulary_alone_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    (folder / "tiktoken.model").touch()
    Codec(ModelSource(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"convert it to a tokenizer\.json"):
        ModelSource(folder)


@pytest.fixture
def with_extras(tiny, tmp_path):
    """DeepSeek-V3 with a multi-token layer that is partly in FP8, and a bias in bf16."""
    tensors = read_weights(tiny("deepseek_v3"))
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    tensors |= {bias: tensors[bias].bfloat16(), "model.layers.3.enorm.weight": torch.randn(48)}
    stored, meant = in_fp8({MULTI_TOKEN: torch.randn(48, 96)})
    folder = restored(
        tiny("deepseek_v3"), tmp_path / "in", tensors | stored, quantization_config=FP8
    )
    return folder, tensors | {MULTI_TOKEN: meant[MULTI_TOKEN].bfloat16()}


def test_a_checkpoint_keeps_the_form_and_shares_its_untrained_tensors(
    with_extras, tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "SHARD_BYTES", 100)
    folder, expected = with_extras
    form, plain = form_of(folder), {n: t.float() for n, t in read_plain(folder).items()}
    (folder / "model.safetensors").unlink()

    def save(name):
        (staging := tmp_path / "run" / ".partial").mkdir(parents=True)
        form.save(staging, torch.bfloat16)
        checkpoint = staging.rename(staging.with_name(name))
        assert_same(
            dict(form_of(folder, checkpoint).export(plain.items(), torch.float32)), expected
        )
        return [path.stat().st_nlink for path in sorted(checkpoint.glob("*.safetensors"))]

    assert [save("first"), save("second")] == [[1, 1], [2, 2]]
    shutil.rmtree(tmp_path / "run" / "first")
    assert save("third") == [2, 2]
    monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    assert save("fourth") == [1, 1]


def test_a_model_in_the_plain_form_adds_nothing_to_a_checkpoint(tiny, tmp_path):
    for family in ("mixtral", "deepseek_v3", "gpt_oss"):
        form_of(tiny(family)).save(tmp_path, torch.float32)
    assert not any(tmp_path.iterdir())


def test_version_1_of_the_record_is_read(tiny, tmp_path):
    form = form_of(tiny("qwen3_5_moe"), FIXTURE)
    assert form.layout == StoredLayout("model.language_model.", fused_experts=True)
    assert_same(dict(form.untrained.tensors(torch.float32)), {"mtp.fc.weight": torch.eye(2).half()})
    text = (FIXTURE / "stored_form.json").read_text()
    for damaged in (text.replace(": 1,", ": 2,"), text.replace("untrained_0", "../0"), "[]", "{"):
        (tmp_path / "stored_form.json").write_text(damaged)
        with pytest.raises(InputError, match="damaged or from a newer release"):
            form_of(tiny("qwen3_5_moe"), tmp_path)
