"""Adapters' settings and files: what is read, and what is refused."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from megatron_rl.config import AdapterConfig
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter, Projection
from megatron_rl.models.adapters.resolve import resolve_adapter
from megatron_rl.models.source import ModelSource
from tests.support.adapters import load_with_peft, read_adapter, save_peft_adapter
from tests.support.tiny import MIXTURES


def resolve(base, seed=0, note=print, **settings):
    return resolve_adapter(AdapterConfig(**settings), ModelSource(base), seed, note)


@pytest.fixture
def load(tiny, tmp_path):
    """Reads an adapter of PEFT's, after changes to its settings or its tensors."""
    base = tiny("llama")
    save_peft_adapter(base, tmp_path)

    def run(settings=None, change=lambda tensors: None, **flags):
        path, tensors = tmp_path / "adapter_config.json", read_adapter(tmp_path)
        path.write_text(json.dumps(json.loads(path.read_text()) | (settings or {})))
        change(tensors)
        save_file(
            {k: v.clone() for k, v in tensors.items()}, tmp_path / "adapter_model.safetensors"
        )
        return resolve(base, lora_adapter_path=str(tmp_path), **flags)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"megatron_config": {"a": 1}},
        {"a_later_variant": 1},
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(load, settings):
    with pytest.raises(InputError, match=f"its {next(iter(settings))} is"):
        load(settings)


@pytest.mark.parametrize(
    "settings", [{"lora_alpha": torch.nan}, {"alpha_pattern": {"q_proj": torch.inf}}]
)
def test_an_alpha_must_be_finite(load, settings):
    with pytest.raises(InputError, match="not a finite number"):
        load(settings)


NAME = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda tensors: tensors[NAME].fill_(torch.nan), "finite"),
        (lambda tensors: tensors.update({NAME: torch.zeros(79, 3)}), "size mismatch"),
        (lambda tensors: tensors.update({NAME.replace(".1.", ".7."): tensors[NAME]}), "no place"),
        (lambda t: t.update({"base_model.model.model.norm.weight": torch.ones(48)}), "no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(load, change, cause):
    with pytest.raises(InputError, match=cause):
        load(change=change)


@pytest.mark.parametrize(
    "flags", [{"lora_rank": 4}, {"lora_alpha": 32}, {"target_modules": ("q_proj",)}]
)
def test_flags_must_agree_with_the_adapter(load, flags):
    assert load(lora_rank=3, lora_alpha=5, target_modules=("all-linear",)).stored
    with pytest.raises(InputError, match="disagrees"):
        load(**flags)


def test_dropout_gets_a_note_and_a_pickle_is_never_read(load, tiny, tmp_path):
    notes = []
    load({"lora_dropout": 0.05}, note=notes.append)
    assert "lora_dropout of 0.05 is not applied" in notes[0]
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="safetensors only"):
        resolve(tiny("llama"), lora_adapter_path=str(tmp_path))


@pytest.mark.parametrize(
    ("family", "targets", "cause"),
    [
        ("llama", ("q_proj", "linear_qkv"), "linear_qkv is no module .* q_proj, k_proj"),
        ("qwen3_5", ("conv1d",), "conv1d"),
        ("llama", ("mlp",), "PEFT cannot fit"),
        ("llama", ("all-linear", "q_proj"), "only embed_tokens and lm_head beside all-linear"),
        ("llama", ("all-linear", "gate"), "only embed_tokens and lm_head beside all-linear"),
        ("gpt_oss", ("up_proj",), "both or neither"),
    ],
)
def test_targets_that_cannot_be_adapted_are_refused(tiny, family, targets, cause):
    with pytest.raises(InputError, match=cause):
        resolve(tiny(family), lora_rank=2, target_modules=targets)


@pytest.mark.parametrize("family", MIXTURES)
def test_the_experts_are_adapted_in_every_family(tiny, family):
    for targets in (), ("gate_proj,up_proj,down_proj",):
        adapter = resolve(tiny(family), lora_rank=3, lora_alpha=6, target_modules=targets)
        stacked = [own for own in adapter.projections.values() if own.experts]
        found = {(own.weight.rpartition(".")[2], own.rank, own.scale) for own in stacked}
        assert found == {("gate_up_proj", 6, 2), ("down_proj", 3, 2)}


@pytest.mark.parametrize("family", MIXTURES)
def test_the_default_targets_leave_the_routers_frozen(tiny, family):
    weights = resolve(tiny(family), lora_rank=3).projections
    assert not {"gate", "router"} & {part for weight in weights for part in weight.split(".")}


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "mixtral", "gemma4_moe"])
def test_routers_are_adapted_only_on_request_and_with_a_note(tiny, tmp_path, family):
    base, notes, router = tiny(family), [], "router.proj" if "gemma" in family else "gate"
    plain = resolve(base, note=notes.append, lora_rank=3).projections
    assert not notes
    more = resolve(base, note=notes.append, lora_rank=3, target_modules=("all-linear", router))
    assert "changes the routers" in notes.pop()
    added = more.projections.keys() - plain.keys()
    assert added and all(weight.endswith(f".{router}.weight") for weight in added)
    theirs = resolve(base, lora_adapter_path=str(save_peft_adapter(base, tmp_path)))
    assert more.projections.keys() == theirs.projections.keys()


@pytest.mark.parametrize("kind", ["mixtral", "minimax", "minimax_m2", "phimoe"])
def test_renamed_mlps_pairs_have_the_files_names_and_mean_the_same_in_peft(tiny, tmp_path, kind):
    base, ours = tiny("mixtral", model_type=kind, num_experts_per_tok=2), tmp_path / "ours"
    # PEFT cannot run its own pair on Phi's router.
    targets = {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]}
    theirs = save_peft_adapter(base, tmp_path, **targets if kind == "phimoe" else {})
    adapter = resolve(base, lora_adapter_path=str(theirs))
    adapter.write(ours, adapter.stored)
    assert {name.split(".")[5] for name in read_adapter(ours)} == {"self_attn", "block_sparse_moe"}
    assert resolve(base, lora_adapter_path=str(ours)).fingerprint == adapter.fingerprint
    tokens = torch.arange(3, 30)[None]
    assert torch.equal(*(load_with_peft(base, at)(tokens).logits for at in (ours, tmp_path)))


def test_an_adapter_from_before_the_experts_were_stacked_means_the_same(tiny, tmp_path):
    shapes = {"gate_proj": (24, 48), "up_proj": (24, 48), "down_proj": (48, 24)}
    stem, tensors = "base_model.model.model.layers.{}.mlp.experts.{}.{}.lora_{}.weight", {}
    for layer, expert, name in ((a, b, c) for a in range(2) for b in range(6) for c in shapes):
        tensors[stem.format(layer, expert, name, "A")] = torch.randn(3, shapes[name][1])
        tensors[stem.format(layer, expert, name, "B")] = torch.randn(shapes[name][0], 3)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": list(shapes)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))

    adapter = resolve(tiny("qwen3_moe"), lora_adapter_path=str(tmp_path))
    for weight, parts in ("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]):
        projection = adapter.projections[f"model.layers.1.mlp.experts.{weight}"]
        a, b = adapter.initial(projection.pairs[4])
        pairs = [[tensors[stem.format(1, 4, part, side)] for side in "BA"] for part in parts]
        expected = torch.cat([2 * up @ down for up, down in pairs])
        assert torch.allclose(projection.scale * b @ a, expected, atol=1e-5)


def test_a_is_drawn_from_the_seed_and_its_name_alone(tiny):
    def draw(seed, *targets):
        return resolve(tiny("llama"), seed, lora_rank=5, target_modules=targets).initial_tensors()

    name, first = "model.layers.1.self_attn.v_proj.lora_A", draw(1)
    assert torch.equal(first[name], draw(1, "v_proj")[name])
    assert not torch.equal(first[name], draw(2)[name])
    assert not torch.equal(first[name], first[name.replace("v_proj", "k_proj")])
    assert 0.9 < first[name].abs().max() * 48**0.5 <= 1 and not first[name[:-1] + "B"].any()


@given(*[st.integers(1, 5)] * 3, st.integers(0, 4))
def test_pefts_form_gives_the_pairs_back(inputs, outputs, rank, experts):
    projections = {"w": Projection("w", "key", inputs, outputs, rank, 1.0, experts)}
    adapter, rng = Adapter({}, projections, 0), torch.Generator().manual_seed(0)
    pairs = {n: torch.rand(t.shape, generator=rng) for n, t in adapter.initial_tensors().items()}
    again = Adapter({}, projections, 0, adapter.in_peft_form(pairs)).initial_tensors()
    assert all(torch.equal(again[name], tensor) for name, tensor in pairs.items())
