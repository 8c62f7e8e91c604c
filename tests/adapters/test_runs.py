"""Whole runs with an adapter, on both backends."""

import json
import shutil

import pytest
import torch

from megatron_rl import load_rollouts
from tests.support import batches, reference
from tests.support.adapters import load_with_peft, read_adapter, save_peft_adapter
from tests.support.audits import audit
from tests.support.backend import EP, GPP, GTP, PP, TP, open_backend
from tests.support.checkpoints import (
    differing_state,
    iteration,
    manifest,
    read_tensors,
    timeless_metrics,
)
from tests.support.gradients import DISTRIBUTED, OVERLAPPED
from tests.support.marks import slow
from tests.support.paths import ROOT
from tests.support.ranks import launch, on_ranks
from tests.support.rows import write_rows
from tests.support.runs import command, export, read_metrics, read_weights, refusal, train
from tests.support.steps import train_step

pytestmark = pytest.mark.megatron

HF = ["--train-backend=hf"]
LORA = ["--lora-rank=3", "--lr=1e-2", "--grpo-kl-beta=0.1"]
MLPS_ONLY = ["--target-modules", "gate_proj", "up_proj", "down_proj"]
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint_v2"


def in_bf16(flags):
    return ["--bf16" if flag == "--fp32" else flag for flag in flags]


def outputs(folder):
    return [
        *("--save", folder, "--save-lora", folder / "lora{rollout_id}", "--save-interval=1"),
        *("--save-debug-rollout-data", folder / "{rollout_id}.parquet"),
    ]


@pytest.mark.parametrize(
    "family", ["llama", slow("glm4_moe"), slow("qwen3_5_moe"), slow("gpt_oss")]
)
def test_both_backends_train_one_adapter_that_peft_loads(run_flags, tiny, tmp_path, family):
    base, found = tiny(family), []
    for name, backend in (("megatron", []), ("hf", HF)):
        folder = tmp_path / name
        more = [*outputs(folder), "--save-hf", folder / "merged", "--audit-trail"]
        train(*run_flags, "--hf-checkpoint", base, *LORA, *backend, *more)
        # The second step's samples came from the first step's adapter.
        model = load_with_peft(base, folder / "lora0")
        for sample in load_rollouts(folder / "1.parquet")[0]:
            ours = torch.tensor(sample.rollout_log_probs)
            assert (reference.log_probs(model, sample) - ours).abs().max() < 1e-4
        assert (reference.log_probs(reference.load(base), sample) - ours).abs().max() > 1e-2
        merged, last = reference.load(folder / "merged"), load_with_peft(base, folder / "lora1")
        gap = reference.log_probs(merged, sample) - reference.log_probs(last, sample)
        assert gap.abs().max() < 1e-4

        assert export(folder, folder / "again")[0] == 0
        again, weights = read_weights(folder / "again"), read_weights(folder / "merged")
        assert reference.largest_difference(again, weights) == 0
        assert weights.keys() == read_weights(base).keys()
        status, report = audit("updates", folder)
        assert (status, report["useful_steps"]) == (0, [1, 2])
        stored = read_tensors(iteration(folder, 2))
        assert all("lora_" in key or key.startswith("rng_state") for key in stored)
        assert manifest(iteration(folder, 2))["format_version"] == 2
        assert [row["actor/kl_loss"] > 1e-6 for row in read_metrics(folder)] == [False, True]
        found.append(read_adapter(folder / "lora1"))
    assert reference.largest_difference(*found) < 1e-4
    assert family == "llama" or any(".experts." in name for name in found[0])


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("llama", 2, [*OVERLAPPED, "--update-weights-interval=2", "--async-save"]),
        slow("llama", 1, [*HF, "--update-weights-interval=2"]),
        slow("llama", 2, HF),
        slow("llama", 2, ["--rollout-num-gpus=1", "--rl-generation-lag=1"]),
        slow("llama", 4, [TP, 2, *DISTRIBUTED, GTP, 1, GPP, 2]),
        slow("llama", 2, [PP, 2, "--rl-offload-optimizer-during-inference"]),
        slow("llama", 1, ["--optimizer-cpu-offload"]),
        slow("qwen3_next", 2, [EP, 2, *OVERLAPPED, "--update-weights-interval=2"]),
        slow("glm4_moe", 2, [TP, 2, "--use-rollout-routing-replay"]),
        slow("mixtral", 1, MLPS_ONLY),
        slow("mixtral", 1, [*MLPS_ONLY, "--optimizer-cpu-offload"]),
        slow("mixtral", 2, [*MLPS_ONLY, *OVERLAPPED]),
    ],
)
def test_resume_is_to_the_bit(run_flags, tiny, tmp_path, family, ranks, flags):
    flags = [*in_bf16(run_flags), "--hf-checkpoint", tiny(family), *LORA, "--train-iters=3", *flags]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, "--save", whole, ranks=ranks)
    train(*flags, "--save", broken, "--exit-duration-in-mins=1e-9", ranks=ranks)
    assert iteration(broken, 1).exists()
    train(*flags, "--save", broken, ranks=ranks)
    assert differing_state(iteration(whole, 3), iteration(broken, 3)) == []
    assert timeless_metrics(whole) == timeless_metrics(broken)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("mixtral", [TP, 2], [EP, 2, *DISTRIBUTED]),
        slow("llama", [PP, 2], [TP, 2]),
        slow("deepseek_v3", [EP, 2, *DISTRIBUTED], [PP, 2]),
    ],
)
def test_a_run_goes_on_in_another_layout(run_flags, tiny, tmp_path, family, first, second):
    flags = [*run_flags, "--hf-checkpoint", tiny(family), *LORA]
    train(*flags, "--save-lora", tmp_path / "one")
    train(*flags, *first, "--save", tmp_path / "run", "--exit-interval=1", ranks=2)
    train(*flags, *second, "--save", tmp_path / "run", "--save-lora", tmp_path / "two", ranks=2)
    adapters = (read_adapter(tmp_path / name) for name in ("one", "two"))
    assert reference.largest_difference(*adapters) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dense_layers", [[], [0]])
@pytest.mark.parametrize("layout", [[PP, 2], [EP, 2, *DISTRIBUTED], [TP, 2, EP, 2]], ids=str)
def test_a_rank_may_train_only_experts(run_flags, tiny, tmp_path, dense_layers, layout):
    folder = tiny("qwen3_moe", mlp_only_layers=dense_layers)
    flags = [*run_flags, "--hf-checkpoint", folder, *LORA, *MLPS_ONLY, "--clip-grad=0.01"]
    train(*flags, *HF, "--save-lora", tmp_path / "peft")
    train(*flags, *layout, "--save", tmp_path / "run", "--save-lora", tmp_path / "ours", ranks=2)
    adapters = (read_adapter(tmp_path / name) for name in ("peft", "ours"))
    assert reference.largest_difference(*adapters) < 1e-4


def bits_of(model):
    """As integers, since the generator's padding rows are never set, and may be NaN."""
    from megatron_rl.backends.megatron.parameters import local_parameters

    return torch.cat([p.data.view(torch.int16).flatten() for p in local_parameters(model).values()])


def train_and_look(folder):
    from megatron_rl.backends.megatron.weights.resharding import Resharding

    with open_backend(folder, "--bf16", *LORA, TP, 2, GTP, 1) as (backend, config):
        models = backend.model, backend.generator.model
        before = list(map(bits_of, models))
        moved, run = [], Resharding.run
        Resharding.run = lambda self, source, target: (
            moved.extend(target),
            run(self, source, target),
        )
        for version in range(3):
            train_step(backend.trainer, batches.experiences(), config)
            backend.sync_weights(version)
        assert all(map(torch.equal, map(bits_of, models), before))
        (part,) = backend.trainer.optimizer.chained_optimizers
        states = sum(tensor.numel() for tensor in part.optimizer.state)
        return moved, states, backend.trainer.adapter_tensors()


def test_the_base_keeps_its_bits_and_only_the_adapter_has_state_or_moves(tiny):
    moved, states, adapter = on_ranks(2, train_and_look, tiny("llama_biased"))
    assert moved and all("lora_" in name for name in moved)
    assert states == sum(tensor.numel() for tensor in adapter.values())
    assert all(tensor.abs().max() > 1e-3 for tensor in adapter.values())


def test_a_checkpoint_knows_its_base_and_its_adapter(run_flags, tiny, prompt_file, tmp_path):
    base, run = shutil.copytree(tiny("llama"), tmp_path / "base"), tmp_path / "run"
    held_out = ["--eval-prompt-data", "held", prompt_file, "--n-samples-per-eval-prompt=4"]
    flags = [*run_flags, "--hf-checkpoint", base, "--save", run, *held_out]
    train(*flags, *LORA)
    evaluation = [
        "eval",
        "--load",
        run,
        *held_out,
        "--rm-type=exact",
        "--rollout-max-response-len=8",
    ]
    first, score = (read_metrics(run)[place]["eval/held/reward/mean@4"] for place in (0, -1))
    assert score != first
    assert f"mean@4: {score:.4f}" in launch(1, command, evaluation).output

    other = ["--hf-checkpoint", tiny("llama", rms_norm_eps=0.1)]
    assert "trained on another model" in launch(1, command, [*evaluation, *other]).output
    other = ["--lora-adapter-path", iteration(run, 2) / "adapter"]
    assert "has its own adapter" in launch(1, command, [*evaluation, *other]).output

    assert "the adapter (rank 3" in refusal(*flags, "--lora-rank=4")
    assert "then, none now" in refusal(*flags)
    assert "holds only an adapter" in refusal(*run_flags, "--pretrained-checkpoint", run)
    model = reference.load(base)
    model.model.norm.weight.data[0] += 1
    model.save_pretrained(base)
    assert "the initial weights" in refusal(*flags, *LORA)
    status, output = export(run, tmp_path / "out")
    assert status == 2 and "trained on other weights" in output
    assert "trained on other weights" in launch(1, command, evaluation).output


def test_an_adapter_on_a_checkpoint_names_that_as_its_base(run_flags, tiny, tmp_path):
    start, run, adapter = (tmp_path / name for name in ("start", "run", "adapter"))
    train(*run_flags, "--save", start, "--save-hf", tmp_path / "model")
    flags = [*run_flags, *LORA, "--pretrained-checkpoint", start, "--save", run]
    assert "to use it in PEFT" in train(*flags, "--save-lora", adapter).output
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(start)
    assert f"was trained on {start}" in train(*run_flags, "--lora-adapter-path", adapter).output

    assert export(run, tmp_path / "a", "--hf-checkpoint", tiny("llama"))[0] == 0
    shutil.rmtree(start)
    assert export(run, tmp_path / "b", "--hf-checkpoint", tmp_path / "model")[0] == 0
    assert reference.largest_difference(*(read_weights(tmp_path / name) for name in "ab")) == 0

    over_its_base = ["--hf-checkpoint", tmp_path / "model", "--save-hf", tmp_path / "model"]
    assert "its own folder" in refusal(*run_flags, *LORA, *over_its_base, "--save-lora", adapter)


def test_a_version_2_checkpoint_still_resumes_and_exports(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    base = ["--hf-checkpoint", run / "base"]
    assert export(run, tmp_path / "merged", *base)[0] == 0
    sample = batches.experiences()[2].sample
    models = (
        reference.load(tmp_path / "merged"),
        load_with_peft(base[1], iteration(run, 1) / "adapter"),
    )
    assert torch.allclose(*(reference.log_probs(model, sample) for model in models), atol=1e-4)
    rows = ["--expert-data", run / "rows.jsonl"]
    resumed = train("--config", run / "config.yaml", *base, *rows, "--save", run, "--train-iters=2")
    assert "after step 1" in resumed.output
    assert manifest(iteration(run, 2))["trainer"]["optimizer"]["step"] == 2


@pytest.mark.parametrize("backend", [[], slow(HF)])
def test_a_supervised_adapter_starts_a_run_from_rewards(run_flags, tiny, tmp_path, backend):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1+1", "response": "two"}] * 2)
    warm_up = ["--expert-data", rows, "--global-batch-size=2", "--train-iters=3", "--lr=1e-2"]
    more = ["--lora-rank=2", "--target-modules", "q_proj", "down_proj", "--fp32", *backend]
    train("--hf-checkpoint", tiny("llama"), *warm_up, *more, "--save-lora", tmp_path / "first")
    more += ["--lora-adapter-path", tmp_path / "first", "--save-lora", tmp_path / "second"]
    train(*run_flags, *more, "--lr=0")
    first, second = (read_adapter(tmp_path / name) for name in ("first", "second"))
    assert reference.largest_difference(first, second) == 0 and len(first) == 8
    assert all(tensor.abs().max() > 1e-3 for tensor in first.values())
    assert json.loads((tmp_path / "second/adapter_config.json").read_text())["r"] == 2


def test_flags_that_cannot_go_with_an_adapter(run_flags, tiny, tmp_path):
    adapter = save_peft_adapter(
        tiny("llama"), tmp_path, layers_to_transform=[0], target_modules=["q_proj"]
    )
    for flags, ranks, cause in [
        (["--save-lora", tmp_path / "out"], 1, "--save-lora needs --lora-rank"),
        (["--lora-rank=2", "--transformer-impl=transformer_engine"], 1, "cannot go with LoRA"),
        (["--lora-adapter-path", adapter, PP, 2], 2, "layers 1 to 1 has no adapter"),
    ]:
        assert cause in refusal(*run_flags, *flags, ranks=ranks)
