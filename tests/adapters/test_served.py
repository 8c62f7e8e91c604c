"""What transformers and PEFT load with their defaults is the model that was trained."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_rl import Sample, load_rollouts
from megatron_rl.models.stored.precision import Precision
from tests.support import reference
from tests.support.adapters import read_adapter
from tests.support.backend import PP, TP
from tests.support.checkpoints import iteration, read_tensors
from tests.support.marks import slow
from tests.support.runs import export, read_weights, refusal, train
from tests.support.stored import FP8, in_fp8, in_mxfp4, restored
from tests.support.tiny import FAMILIES, save_with_vision_tower

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:.*tie:UserWarning")]

HF, MEGATRON = "--train-backend=hf", "--train-backend=megatron"
TOKENS = torch.randint(3, 61, (120,), generator=torch.Generator().manual_seed(0)).tolist()
TEXT = Sample(prompt_tokens=TOKENS[:1], response_tokens=TOKENS[1:])
ENDS = ["--target-modules", "all-linear", "embed_tokens", "lm_head"]


@pytest.fixture
def small_steps(run_flags):
    flags = ["--bf16" if flag == "--fp32" else flag for flag in run_flags]
    return [*flags, "--train-iters=3", "--lr=1e-5", "--adam-eps=1e-8"]


def published_in_bf16(folder, target):
    tensors = {name: t.bfloat16() for name, t in read_weights(folder).items()}
    return restored(folder, target, tensors, dtype="bfloat16")


@torch.no_grad()
def scores(model):
    """In fp32, since bf16's own noise would hide so small an update."""
    return reference.response_distributions(model.float(), TEXT)


def kept_and_error(found, trained, base):
    """The share of the update that `found` has, and its error in units of the median token's.

    A token that the update sends to another expert can outweigh all the others.
    """
    ours, update = found - base, trained - base
    error = (ours - update).square().sum(-1).mean().sqrt() / update.norm(dim=-1).median()
    return float((ours * update).sum() / update.square().sum()), float(error)


def trained_scores(base, run):
    """Before and after. The parity tests show that PEFT computes what a trainer does."""
    folder = iteration(run, 3)
    live = [
        t for name, t in read_tensors(folder).items() if "lora_" in name and "state" not in name
    ]
    values = (
        torch.cat([tensor.flatten() for tensor in tensors]).sort().values
        for tensors in (live, read_adapter(folder / "adapter").values())
    )
    assert torch.equal(*values)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    before = scores(model)
    return before, scores(PeftModel.from_pretrained(model, folder / "adapter"))


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("llama", 2, [PP, 2]),
        ("qwen3_moe", 1, [HF]),
        *(slow(family, 1, []) for family in FAMILIES if family != "llama"),
        slow("glm4_moe", 1, ["--target-modules", "all-linear", "gate"]),
        slow("llama", 1, [HF, "--target-modules", "embed_tokens", "q_proj"]),
    ],
    ids=str,
)
def test_a_small_update_survives_in_bf16(small_steps, tiny, tmp_path, family, ranks, flags):
    # transformers rounds Gemma's scale of the embedding to the precision that it loads in.
    source = tiny(family, **{"hidden_size": 64} if "gemma" in family else {})
    base, run = published_in_bf16(source, tmp_path / "base"), tmp_path / "run"
    outputs = ["--save", run, "--save-hf", run / "model", "--save-lora", run / "lora"]
    flags = [*small_steps, *flags, "--hf-checkpoint", base, "--lora-rank=8", *outputs]
    outcome = train(*flags, ranks=ranks)
    before, trained = trained_scores(base, run)
    served = {
        "export": AutoModelForCausalLM.from_pretrained(run / "model"),
        "adapter": AutoPeftModelForCausalLM.from_pretrained(run / "lora"),
        "rounded": AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.bfloat16),
    }
    found = {name: kept_and_error(scores(own), trained, before) for name, own in served.items()}
    for kept, error in (found["export"], found["adapter"]):
        assert kept == pytest.approx(1, abs=0.01) and error < 0.05
    assert found["rounded"][1] > 0.1  # As a server that loads it in bf16 would have it.
    assert "the export is in fp32" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "settings", "backend"),
    [("qwen3", in_fp8, FP8, HF), ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}, MEGATRON)],
    ids=["fp8", "mxfp4"],
)
def test_it_survives_on_a_quantized_base(
    small_steps, tiny, tmp_path, family, quantize, settings, backend
):
    folder, run = tiny(family, **{"hidden_size": 64} if family == "gpt_oss" else {}), tmp_path / "r"
    stored, meant = quantize(read_weights(folder))
    base = restored(folder, tmp_path / "base", stored, quantization_config=settings)
    flags = ["--hf-checkpoint", base, "--lora-rank=8", "--save", run, "--save-hf", run / "model"]
    train(*small_steps, backend, *flags)
    before, trained = trained_scores(restored(folder, tmp_path / "meant", meant), run)
    served = scores(AutoModelForCausalLM.from_pretrained(run / "model"))
    kept, error = kept_and_error(served, trained, before)
    assert kept == pytest.approx(1, abs=0.01) and error < 0.05


@pytest.mark.parametrize("backend", [MEGATRON, slow(HF)])
@pytest.mark.parametrize("adapter", [["--lora-rank=2"], slow([])], ids=["lora", "whole"])
def test_the_precision_can_be_chosen(small_steps, tmp_path, backend, adapter):
    run, narrow, wide = tmp_path / "run", tmp_path / "narrow", tmp_path / "wide"
    flags = [*small_steps, backend, *adapter, "--save", run, "--save-hf", narrow]
    assert ("keeps it" in train(*flags, "--save-hf-dtype=bf16").output) == bool(adapter)
    assert export(run, wide, "--dtype=fp32")[0] == 0
    for folder, dtype in (narrow, torch.bfloat16), (wide, torch.float32):
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
        assert {tensor.dtype for tensor in read_weights(folder).values()} == {dtype}
    rounded = {name: tensor.bfloat16() for name, tensor in read_weights(wide).items()}
    assert reference.largest_difference(rounded, read_weights(narrow)) == 0


def test_a_precision_needs_an_export(run_flags):
    assert "--save-hf-dtype needs --save-hf" in refusal(*run_flags, "--save-hf-dtype=fp32")


@given(st.floats(-7, 1), st.integers(0, 9))
def test_the_default_precision_keeps_all_but_a_hundredth_of_any_update(power, seed):
    base, update = torch.randn(2, 40, 30, generator=torch.Generator().manual_seed(seed))
    merged = (base := base.bfloat16()) + update * 10**power
    dtype = Precision().choose(torch.bfloat16, [(base, merged)])
    assert (merged.to(dtype) - merged).norm() <= 0.01001 * (merged - base).norm()
    assert dtype == torch.bfloat16 or power < 0


def sampled_gap(model, recording):
    samples = load_rollouts(recording)[0]
    gaps = [reference.log_probs(model, s) - torch.tensor(s.rollout_log_probs) for s in samples]
    return float(torch.cat(gaps).detach().abs().max())


def large_steps(folder):
    """The last step's samples are of the first step's exports."""
    return [
        *("--lora-rank=3", "--lr=1e-2", "--save", folder, "--save-interval=1"),
        *("--save-lora", folder / "lora{rollout_id}", "--save-hf", folder / "model{rollout_id}"),
        *("--save-debug-rollout-data", folder / "{rollout_id}.parquet"),
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("llama", 1, []),
        slow("llama", 1, [HF]),
        slow("qwen3", 2, [TP, 2, "--use-distributed-optimizer"]),
        slow("qwen3_moe", 1, [HF]),
    ],
    ids=str,
)
def test_an_adapted_embedding_and_output_layer_are_served(
    run_flags, tiny, tmp_path, family, ranks, flags
):
    """All but Qwen3 tie the two, which a merged model cannot."""
    more = ["--hf-checkpoint", tiny(family), *flags, *ENDS, *large_steps(tmp_path)]
    train(*run_flags, *more, ranks=ranks)
    for name, tensor in read_adapter(tmp_path / "lora0").items():
        assert tensor.any() or not ("lm_head" in name or "embed_tokens" in name)
    recording = tmp_path / "1.parquet"
    assert sampled_gap(reference.load(tiny(family)), recording) > 1e-2
    assert (
        sampled_gap(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora0"), recording) < 1e-4
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model0")
    assert sampled_gap(merged, recording) < 1e-4
    assert not json.loads((tmp_path / "model0/config.json").read_text())["tie_word_embeddings"]
    assert export(tmp_path, tmp_path / "again")[0] == 0
    again, last = (read_weights(tmp_path / name) for name in ("again", "model1"))
    assert reference.largest_difference(again, last) == 0


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5", [HF]),
        slow("qwen3_5", ENDS),
        slow("qwen3_5_moe", []),
        ("gemma3", []),
        slow("gemma3", ENDS),
        slow("gemma4", ENDS),
        slow("gemma4_moe", []),
    ],
    ids=str,
)
def test_an_adapter_beside_a_vision_tower_acts_on_the_published_class(
    run_flags, tmp_path, family, flags, recwarn
):
    tied = {"tie_word_embeddings": family != "qwen3_5_moe"}
    base, run = save_with_vision_tower(tmp_path / "base", family, **tied), tmp_path / "run"
    train(*run_flags, "--hf-checkpoint", base, *flags, *large_steps(run))
    published, recording = AutoModelForImageTextToText.from_pretrained(base), run / "1.parquet"
    assert sampled_gap(published, recording) > 1e-2
    assert sampled_gap(PeftModel.from_pretrained(published, run / "lora0"), recording) < 1e-4
    assert sampled_gap(AutoPeftModel.from_pretrained(run / "lora0"), recording) < 1e-4
    merged = AutoModelForImageTextToText.from_pretrained(run / "model0")
    assert sampled_gap(merged, recording) < 1e-4
    assert not [warning for warning in recwarn if "missing" in str(warning.message)]
    assert export(run, tmp_path / "again")[0] == 0
    again, last = read_weights(tmp_path / "again"), read_weights(run / "model1")
    assert reference.largest_difference(again, last) == 0


@pytest.mark.slow
def test_an_adapter_that_peft_made_on_the_published_class_is_read(run_flags, tmp_path):
    base = save_with_vision_tower(tmp_path / "base", "qwen3_5")
    settings = LoraConfig(
        target_modules=r"model\.language_model\..*\.(q|up)_proj",
        rank_pattern={"model.language_model.layers.0.mlp.up_proj": 2},
        init_lora_weights=False,
    )
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), settings)
    model.save_pretrained(tmp_path / "theirs")
    flags = ["--lora-adapter-path", tmp_path / "theirs", "--save-lora", tmp_path / "ours", "--lr=0"]
    flags += ["--save-debug-rollout-data", tmp_path / "{rollout_id}.parquet"]
    train(*run_flags, "--hf-checkpoint", base, *flags)
    for own in model, AutoPeftModel.from_pretrained(tmp_path / "ours"):
        assert sampled_gap(own, tmp_path / "0.parquet") < 1e-4


def adapter_on_gemma(folder, targets, *, changes_tower=False):
    base = save_with_vision_tower(folder / "base", "gemma3")
    settings = LoraConfig(target_modules=targets, init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), settings)
    for name, parameter in model.named_parameters():
        if "vision_tower" in name and "lora_B" in name and not changes_tower:
            parameter.data.zero_()
    model.save_pretrained(folder / "theirs")
    return model, ["--hf-checkpoint", base, "--lora-adapter-path", folder / "theirs"]


@pytest.mark.parametrize(
    ("targets", "is_older"), [("all-linear", False), slow(["q_proj", "v_proj"], True)], ids=str
)
def test_pairs_that_leave_the_tower_as_it_is_are_passed_over(
    run_flags, tmp_path, targets, is_older
):
    model, flags = adapter_on_gemma(tmp_path, targets)
    if is_older:
        new, old = "model.model.language_model.", "model.language_model.model."
        tensors = {n.replace(new, old): t for n, t in read_adapter(tmp_path / "theirs").items()}
        save_file(tensors, tmp_path / "theirs/adapter_model.safetensors")
    train(*run_flags, *flags, "--save-debug-rollout-data", tmp_path / "{rollout_id}.parquet")
    assert sampled_gap(model, tmp_path / "0.parquet") < 1e-4


@pytest.mark.slow
def test_an_adapter_that_changes_the_tower_is_refused(run_flags, tmp_path):
    _, flags = adapter_on_gemma(tmp_path, ["q_proj"], changes_tower=True)
    assert "beside the text model" in refusal(*run_flags, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora-rank=4", *ENDS]], ids=len)
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "gemma4_moe"])
def test_gemmas_head_is_tied_as_its_published_class_has_it(
    run_flags, tmp_path, family, is_tied, flags
):
    base = save_with_vision_tower(tmp_path / "base", family, tie_word_embeddings=is_tied)
    config = json.loads((base / "config.json").read_text())
    config["text_config"]["tie_word_embeddings"] = not is_tied
    (base / "config.json").write_text(json.dumps(config))
    outputs = [
        "--save-hf",
        tmp_path / "model{rollout_id}",
        "--save-interval=1",
        "--save",
        tmp_path / "run",
    ]
    outputs += ["--save-debug-rollout-data", tmp_path / "{rollout_id}.parquet"]
    train(*run_flags, "--hf-checkpoint", base, "--lr=1e-2", *flags, *outputs)
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "model0")
    assert sampled_gap(exported, tmp_path / "1.parquet") < 1e-4
