"""A resumed run is the same run."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_rl.run.loop import Loop
from tests.support import reference
from tests.support.audits import audit
from tests.support.backend import LAYOUTS, open_backend
from tests.support.checkpoints import (
    assert_same_run,
    checkpoint_names,
    differing_state,
    into,
    iteration,
    manifest,
    read_tensors,
    timeless_metrics,
)
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.ranks import on_ranks, started
from tests.support.runs import (
    command,
    export,
    read_metrics,
    read_weights,
    refusal,
    save_at_once,
    train,
)
from tests.support.tiny import write_prompts

pytestmark = pytest.mark.megatron

DISTRIBUTED = "--use-distributed-optimizer"


@pytest.fixture
def flags(tiny, prompt_file):
    """6 shuffled prompts, 2 a step, 2 epochs, cosine LR, 2 updates a step, KL on, bf16."""
    return [
        *("--hf-checkpoint", tiny("qwen2"), "--prompt-data", prompt_file, "--rm-type=exact"),
        *("--num-epoch=2", "--grpo-prompts-per-step=2", "--grpo-group-size=4", "--lr=1e-3"),
        *("--lr-decay-style=cosine", "--global-batch-size=4", "--grpo-kl-beta=0.1"),
        *("--rollout-max-response-len=8", "--make-vocab-size-divisible-by=20", "--bf16"),
    ]


@pytest.mark.long
def test_a_restart_after_every_step(flags, prompt_file, tmp_path):
    flags += ["--save-interval=1", "--eval-prompt-data", "held", prompt_file, "--eval-interval=2"]
    train(*flags, *into(tmp_path / "unbroken"))
    for step in range(1, 7):
        output = train(*flags, *into(tmp_path / "resumed"), "--exit-interval=1").output
        assert ("stopped:" in output) == (step < 6) and ("resume:" in output) == (step > 1)
        folders = [iteration(tmp_path / name, step) for name in ("unbroken", "resumed")]
        assert differing_state(*folders) == []
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    assert all(row["actor/kl_loss"] > 0 for row in read_metrics(tmp_path / "resumed")[2:])

    changed = set(differing_state(iteration(tmp_path / "resumed", 5), folders[1]))
    assert {"optimizer", "schedule", "step", "prompts_drawn"} <= changed
    assert "optimizer.state.fp32_param.decoder.final_layernorm.weight" in changed


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        slow("tp2", []),
        slow("pp2", [DISTRIBUTED]),
        *(slow(name, []) for name in ("one", "dp2", "pp2")),
        *(slow(name, [DISTRIBUTED]) for name in ("one", "dp2", "tp2")),
        ("one", ["--optimizer=sgd"]),
        ("dp2", [DISTRIBUTED, "--overlap-grad-reduce", "--overlap-param-gather", "--async-save"]),
        pytest.param("tp2_pp2", ["--sequence-parallel"], marks=pytest.mark.slow),
        pytest.param("pp2_dp2", [DISTRIBUTED], marks=pytest.mark.slow),
        pytest.param("tp2_dp2", [DISTRIBUTED], marks=pytest.mark.slow),
    ],
)
def test_one_restart_at_an_epochs_end(flags, tmp_path, layout, extra):
    ranks, layout_flags = LAYOUTS[layout]
    flags += [*layout_flags, *extra, "--save-interval=3"]
    train(*flags, *into(tmp_path / "unbroken"), ranks=ranks)
    for _ in range(2):
        train(*flags, *into(tmp_path / "resumed"), "--exit-interval=3", ranks=ranks)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("extra", [[], [DISTRIBUTED, "--async-save"]])
@pytest.mark.pretend(kernels=False)
def test_state_comes_back_on_a_gpu(flags, tmp_path, extra):
    train(*flags, *extra, "--save", tmp_path / "a", "--exit-interval=2", device="cuda")
    train(
        *flags,
        *extra,
        "--load",
        tmp_path / "a",
        "--save",
        tmp_path / "b",
        prepare=save_at_once,
        device="cuda",
    )
    assert differing_state(iteration(tmp_path / "a", 2), iteration(tmp_path / "b", 2)) == []


@pytest.mark.parametrize(
    ("precision", "family", "source", "target"),
    [
        slow("--fp32", "qwen3", ("tp2", []), ("pp2", [DISTRIBUTED])),
        slow("--fp32", "qwen2", ("dp2", [DISTRIBUTED]), ("tp2_pp2", [])),
        slow("--bf16", "llama_biased", ("pp2", []), ("tp2_dp2", [DISTRIBUTED])),
        ("--bf16", "llama", ("pp2_dp2", [DISTRIBUTED]), ("one", [])),
    ],
)
def test_resume_in_another_layout(flags, tiny, tmp_path, precision, family, source, target):
    flags = [*flags[:-1], precision, "--hf-checkpoint", tiny(family), "--adam-eps=1e-4"]

    def run(layout, *more, **options):
        ranks, layout_flags = LAYOUTS[layout[0]]
        train(*flags, *layout_flags, *layout[1], *more, ranks=ranks, **options)

    first = tmp_path / "first"
    run(source, "--save", first, "--save-interval=2", "--exit-interval=4")
    load = ["--load", first, "--ckpt-step=2", "--make-vocab-size-divisible-by=128"]
    run(target, *load, "--save", tmp_path / "loaded", prepare=save_at_once)
    assert (
        differing_state(iteration(first, 2), iteration(tmp_path / "loaded", 2), same_layout=False)
        == []
    )
    if precision == "--fp32":
        run(target, *load, "--save", tmp_path / "on", "--exit-interval=4")
        states = [read_tensors(iteration(folder, 4)) for folder in (first, tmp_path / "on")]
        states = [{k: v for k, v in state.items() if "rng" not in k} for state in states]
        assert reference.largest_difference(*states) < 1e-5


def test_each_rank_writes_its_own_share_of_the_distributed_optimizer(flags, tmp_path):
    train(*flags, DISTRIBUTED, "--save", tmp_path, "--exit-interval=1", ranks=2)
    total = sum(tensor.nbytes for tensor in read_tensors(iteration(tmp_path, 1)).values())
    assert iteration(tmp_path, 1).joinpath("__1_0.distcp").stat().st_size > total / 3


def draw_random_numbers():
    step = Loop._step
    Loop._step = lambda loop, watch: step(loop, watch) | {"random": torch.rand(()).item()}


def test_the_rng_goes_on_where_it_was(flags, tmp_path):
    train(*flags, *into(tmp_path / "unbroken"), prepare=draw_random_numbers)
    for _ in range(2):
        train(*flags, *into(tmp_path / "resumed"), "--exit-interval=4", prepare=draw_random_numbers)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


def test_the_manifest_describes_the_live_optimizer(flags, tmp_path):
    train(
        *flags,
        *LAYOUTS["pp2"][1],
        "--adam-beta2=0.95",
        "--save",
        tmp_path,
        "--exit-interval=2",
        ranks=2,
    )
    stored = manifest(iteration(tmp_path, 2))
    optimizer = stored["trainer"]["optimizer"]
    assert (optimizer["class"], optimizer["decoupled_weight_decay"]) == (
        "torch.optim.adamw.AdamW",
        True,
    )
    assert optimizer["step"] == 4 and stored["format_version"] == 1
    decayed, undecayed = optimizer["groups"]
    assert (decayed["betas"], decayed["eps"], decayed["weight_decay"]) == ([0.9, 0.95], 1e-8, 0.01)
    assert undecayed["weight_decay"] == 0 and "decoder.final_layernorm.weight" in undecayed["keys"]
    rates = [row["actor/lr"] for row in read_metrics(tmp_path) for _ in range(2)]
    assert stored["run_state"]["learning_rates"] == rates
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"


def test_a_changed_dataset_or_model_is_refused_and_a_moved_one_is_not(flags, tiny, tmp_path):
    flags += ["--save", tmp_path / "run"]
    train(*flags, "--exit-interval=1")
    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")

    def with_prompts(count):
        return [*flags[:3], write_prompts(tmp_path / f"{count}.jsonl", count), *flags[4:]]

    train(*with_prompts(6), "--exit-interval=1", "--hf-checkpoint", model)

    weights = {
        name: value.clone() for name, value in load_file(model / "model.safetensors").items()
    }
    weights["model.layers.1.mlp.up_proj.weight"][7, 7] += 1
    save_file(weights, model / "model.safetensors")
    before = timeless_metrics(tmp_path / "run")
    for changed, cause in [
        (with_prompts(7), "--prompt-data (6 rows"),
        ([*flags, "--system-prompt=hi"], "tokens or labels of --prompt-data"),
        ([*flags, "--seed=5"], "--seed (1234 then, 5 now)"),
        (
            [*flags, "--hf-checkpoint", tiny("qwen2", num_hidden_layers=4)],
            "num_layers (2 then, 4 now)",
        ),
        ([*flags, "--hf-checkpoint", model], "the initial weights"),
        ([*flags, "--no-bf16", "--fp32"], "precision (bf16 then, fp32 now)"),
        ([*flags, "--optimizer=sgd"], "--no-load-optim"),
        ([*flags, "--load", tmp_path / "model"], "holds no checkpoint"),
    ]:
        assert cause in refusal(*changed)
    assert timeless_metrics(tmp_path / "run") == before


@pytest.mark.parametrize("length", ["--num-epoch=2", "--train-iters=6"])
@pytest.mark.long
def test_another_length_moves_the_decay_only_on_request(flags, tmp_path, length):
    flags.remove("--num-epoch=2")
    train(*flags, length, "--save", tmp_path / "unbroken")
    run = [*flags, "--save", tmp_path / "run"]
    train(*run, length, "--exit-interval=3")
    for change, steps in [
        (["--train-iters=9"], 9),
        (["--num-epoch=2", "--grpo-prompts-per-step=3"], 4),
    ]:
        assert f"decays over 6 steps, and this run has {steps}." in refusal(*run, *change)
    run += ["--num-epoch=3"]
    train(*run, "--lr-decay-iters=6", "--exit-interval=3")
    assert differing_state(*(iteration(tmp_path / one, 6) for one in ("unbroken", "run"))) == []
    assert "decays over 6 steps" in refusal(*run)
    train(*run, "--lr-decay-iters=9")
    rates = [row["actor/lr"] for row in read_metrics(tmp_path / "run")]
    assert len(rates) == 9 and rates[6] > rates[5]


def test_an_earlier_step_keeps_the_later_ones_apart(flags, tmp_path):
    flags += ["--save", tmp_path, "--save-interval=2"]
    train(*flags)
    expected = timeless_metrics(tmp_path)
    train(*flags, "--ckpt-step=2", "--exit-interval=4", "--max-checkpoints-to-keep=1")
    assert checkpoint_names(tmp_path) == [
        "iter_0000004",
        "superseded_1_iter_0000004",
        "superseded_1_iter_0000006",
    ]
    assert timeless_metrics(tmp_path) == expected[:4]
    assert differing_state(iteration(tmp_path, 4), tmp_path / "superseded_1_iter_0000004") == []


def test_an_edited_tracker_chooses_the_step_as_in_megatron_lm(flags, tmp_path):
    flags += ["--save", tmp_path, "--save-interval=1", "--exit-interval=2"]
    train(*flags)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1\n")
    assert "after step 1, from" in train(*flags).output


@pytest.mark.parametrize("save", ["a", "b"])
def test_a_requeued_job_applies_its_starting_point_once(flags, tmp_path, save):
    train(*flags, "--save", tmp_path / "a", "--save-interval=1", "--exit-interval=3")
    start = ["--load", tmp_path / "a", "--ckpt-step=1", "--no-load-optim", "--exit-interval=2"]
    for _ in range(2):
        train(*flags, *start, "--save", tmp_path / save)
    assert manifest(iteration(tmp_path / save, 4))["trainer"]["optimizer"]["step"] == 2 * 3
    assert "only [1, 2" in refusal(*flags, "--load", tmp_path / "a", "--ckpt-step=9")
    assert "past this run's 3 steps" in refusal(*flags, "--save", tmp_path / save, "--num-epoch=1")


def test_no_load_optim_keeps_the_weights_and_the_cursor(flags, tmp_path):
    train(*flags, "--save", tmp_path / "a", "--exit-interval=2")
    train(
        *flags,
        "--load",
        tmp_path / "a",
        "--save",
        tmp_path / "b",
        "--no-load-optim",
        prepare=save_at_once,
    )
    a, b = (read_tensors(iteration(tmp_path / name, 2)) for name in "ab")
    key = "decoder.layers.mlp.linear_fc2.weight"
    assert torch.equal(a[key], b[key]) and torch.equal(
        a[key].float(), b[f"optimizer.state.fp32_param.{key}"]
    )
    assert (
        a[f"optimizer.state.exp_avg.{key}"].any() and not b[f"optimizer.state.exp_avg.{key}"].any()
    )
    assert manifest(iteration(tmp_path / "b", 2))["run_state"]["prompts_drawn"] == 4


def signal_rank_1_in_step_2():
    step = Loop._step

    def signalled_step(loop, watch):
        if loop.state.step == 1 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return step(loop, watch)

    Loop._step = signalled_step


def test_sigterm_finishes_the_step_saves_and_exits_0(flags, tmp_path):
    outcome = train(
        *flags,
        "--save",
        tmp_path,
        "--exit-signal-handler",
        ranks=2,
        prepare=signal_rank_1_in_step_2,
    )
    assert checkpoint_names(tmp_path) == ["iter_0000002"] and "for SIGTERM" in outcome.output


def test_exit_duration(flags, tmp_path):
    train(*flags, "--save", tmp_path, "--exit-duration-in-mins=1e-9", "--save-hf", tmp_path / "hf")
    assert checkpoint_names(tmp_path) == ["iter_0000001"] and not (tmp_path / "hf").exists()


def stall():
    Loop._step = lambda *args: time.sleep(3600)


def test_two_live_runs_cannot_share_a_folder_and_the_lock_dies_with_its_process(flags, tmp_path):
    flags += ["--save", tmp_path]
    with started(1, command, ["train", *flags], stall) as ((holder,), _):
        while not (tmp_path / "config.yaml").exists():
            assert holder.is_alive()
            time.sleep(0.05)
        assert "another run is using" in refusal(*flags, ranks=2)
        holder.kill()
        holder.join()
    train(*flags, "--exit-interval=1")


def test_export_equals_what_the_run_exported(flags, tmp_path):
    flags += [*LAYOUTS["tp2_pp2"][1], "--save", tmp_path / "run", "--save-interval=3"]
    train(*flags, "--save-hf", tmp_path / "hf_{rollout_id}", ranks=4)
    for source, expected in ((tmp_path / "run", "hf_5"), (iteration(tmp_path / "run", 3), "hf_2")):
        assert export(source, tmp_path / "out")[0] == 0
        exported = read_weights(tmp_path / "out")
        assert reference.largest_difference(exported, read_weights(tmp_path / expected)) == 0
    assert exported["model.norm.weight"].dtype == torch.bfloat16
    assert reference.load(tmp_path / "out").config.vocab_size == 64


def save_as_megatron_lm_does(folder, out):
    from argparse import Namespace

    from megatron.core import dist_checkpointing

    with open_backend(folder, *LAYOUTS["tp2"][1]) as (backend, _):
        metadata = {"dp_cp_group": backend.model.pg_collection.dp_cp}
        state = {"model": backend.model.sharded_state_dict(metadata=metadata)}
        dist_checkpointing.save({**state, "args": Namespace(lr=1), "iteration": 9}, str(out))


def test_a_megatron_lm_checkpoint_gives_the_initial_weights(flags, tiny, tmp_path):
    (tmp_path / "lm" / "release").mkdir(parents=True)
    (tmp_path / "lm" / "latest_checkpointed_iteration.txt").write_text("release\n")
    on_ranks(2, save_as_megatron_lm_does, tiny("qwen3"), tmp_path / "lm" / "release")
    config_only = shutil.copytree(tiny("qwen3"), tmp_path / "config")
    (config_only / "model.safetensors").unlink()
    flags += LAYOUTS["pp2"][1]
    pretrained = ["--pretrained-checkpoint", tmp_path / "lm"]

    train(*flags, "--hf-checkpoint", tiny("qwen3"), *into(tmp_path / "a"), ranks=2)
    train(*flags, "--hf-checkpoint", config_only, *pretrained, *into(tmp_path / "b"), ranks=2)
    assert_same_run(tmp_path / "a", tmp_path / "b")

    assert "--hf-checkpoint" in export(tmp_path / "lm", tmp_path / "out")[1]
    assert export(tmp_path / "lm", tmp_path / "out", "--hf-checkpoint", config_only)[0] == 0
    assert (
        reference.largest_difference(read_weights(tmp_path / "out"), read_weights(tiny("qwen3")))
        == 0
    )
    for model, cause in [
        (tiny("mistral"), "has no place"),
        (tiny("qwen3", intermediate_size=96), "has the shape"),
    ]:
        assert cause in refusal(*flags, "--hf-checkpoint", model, *pretrained, ranks=2)
    assert "--pretrained-checkpoint" in refusal(*flags, "--load", tmp_path / "lm", ranks=2)


@pytest.mark.parametrize("run", [".", "hf_backend"])
def test_a_checkpoint_of_format_1_resumes_whole(tmp_path, run):
    inputs = FIXTURES / "checkpoint_v1"
    fixture = inputs / run
    flags = ["--config", fixture / "config.yaml", "--hf-checkpoint", inputs / "model"]
    flags += ["--prompt-data", inputs / "prompts.jsonl", "--load", fixture]
    train(*flags, "--save", tmp_path / "again", prepare=save_at_once)
    assert differing_state(iteration(fixture, 2), iteration(tmp_path / "again", 2)) == []
    output = train(*flags, "--save", tmp_path / "on", "--train-iters=3").output
    assert json.loads((tmp_path / "on" / "trainer_meta.json").read_text())["latest_iteration"] == 3
    # Settings that were added since are no change.
    assert "--train-iters 2 to 3" in output and "--log-samples" not in output


def test_a_split_runs_audit_trail_of_format_1_qualifies_and_resumes_whole(tmp_path):
    inputs = FIXTURES / "checkpoint_v1"
    fixture = inputs / "split_trail"
    assert audit("updates", fixture)[1]["useful_steps"] == [1]
    flags = ["--config", fixture / "config.yaml", "--hf-checkpoint", inputs / "model"]
    flags += ["--prompt-data", inputs / "prompts.jsonl", "--load", fixture, "--save", tmp_path]
    train(*flags, ranks=2)
    found = audit("compare", iteration(fixture, 1), iteration(tmp_path, 1))[1]["differences"]
    assert [item for item in found if not item["key"].startswith("hf/")] == []
