"""Controls from real runs: which steps' updates came from the rewards."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import load_rollouts, save_rollouts
from megatron_rl.audit.adamw import Moments, Movement, ParamGroup
from tests.support.audits import audit, forge, refused, set_element
from tests.support.backend import PP, TP
from tests.support.checkpoints import checkpoint_names, differing_state, iteration
from tests.support.runs import read_metrics, refusal, reward_only_in, train

BF16, DISTRIBUTED = ["--no-fp32", "--bf16"], "--use-distributed-optimizer"
FC2 = "decoder.layers.mlp.linear_fc2.weight"
INCONSISTENT = "inconsistent evidence"


@pytest.fixture
def flags(run_flags):
    return [*run_flags, "--train-iters=3", "--adam-eps=1e-8", "--weight-decay=0.1", "--audit-trail"]


def run(flags, folder, varied, ranks=1):
    train(*flags, "--save", folder, ranks=ranks, prepare=partial(reward_only_in, varied))
    return folder


def verdicts(folder):
    status, report = audit("updates", folder)
    found = [step["verdict"] for step in report["steps"]]
    assert report["useful_steps"] == [n for n, v in enumerate(found, 1) if v == "useful"]
    assert status == ("useful" not in found or INCONSISTENT in found)
    return found


SETUPS = {
    "plain": (1, []),
    "dp2_distributed": (2, [DISTRIBUTED]),
    "tp2": (2, [TP, 2]),
    "pp2": (2, [PP, 2, DISTRIBUTED]),
    "hf": (1, ["--train-backend=hf"]),
}
QUICK = {("plain", 1e-3, "fp32"), ("hf", 1e-6, "bf16")}


@pytest.mark.parametrize(
    ("setup", "lr", "precision"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for case in [(s, lr, p) for s in SETUPS for lr in (1e-3, 1e-6) for p in ("fp32", "bf16")]
    ],
)
def test_controls(flags, tmp_path, setup, lr, precision):
    ranks, layout = SETUPS[setup]
    flags += [*layout, "--lr", lr, *(BF16 if precision == "bf16" else [])]
    assert verdicts(run(flags, tmp_path / "a", {1, 2, 3}, ranks)) == ["useful"] * 3
    assert verdicts(run(flags, tmp_path / "b", set(), ranks)) == ["decay only"] * 3
    assert verdicts(run(flags, tmp_path / "c", {1}, ranks)) == ["useful", *["old momentum"] * 2]
    first, *later = verdicts(run([*flags, "--grpo-kl-beta=0.5"], tmp_path / "d", {1}, ranks))
    assert first == "useful" and set(later) <= {"KL or entropy only", "old momentum"}
    assert lr < 1e-3 or set(later) == {"KL or entropy only"}

    changed = audit("updates", tmp_path / "a")[1]["steps"][0]["evidence"]["weights_changed_share"]
    assert changed < 0.05 if (lr, precision) == (1e-6, "bf16") else changed > 0.5


@pytest.mark.megatron
@pytest.mark.long
def test_several_updates_a_schedule_and_a_deleted_checkpoint(flags, tmp_path):
    flags += ["--train-iters=5", "--global-batch-size=3", "--grpo-iterations=2", PP, 2, *BF16]
    flags += ["--lr-decay-style=cosine", "--lr-warmup-iters=1", "--max-checkpoints-to-keep=1"]
    expected = ["useful", "useful", *["old momentum"] * 3]
    assert verdicts(run([*flags, "--async-save"], tmp_path, {1, 2}, 2)) == expected
    shutil.rmtree(iteration(tmp_path, 3))
    assert verdicts(tmp_path) == expected
    for key in (FC2, f"optimizer.state.fp32_param.{FC2}"):
        set_element(iteration(tmp_path, 2), key, 2.0)
    assert verdicts(tmp_path)[:2] == ["useful", INCONSISTENT]


@pytest.mark.megatron
def test_other_terms_are_told_apart_and_the_trail_changes_nothing(flags, tmp_path):
    (tmp_path / "experts.jsonl").write_text('{"prompt": "a", "response": "b c"}')
    flags += ["--expert-data", tmp_path / "experts.jsonl", "--entropy-coef=0.1", DISTRIBUTED, *BF16]
    flags += ["--overlap-grad-reduce", "--overlap-param-gather", "--ddp-bucket-size=3000"]
    a, b = (
        run(flags, tmp_path / "a", {2}, 2),
        run([*flags, "--no-audit-trail"], tmp_path / "b", {2}, 2),
    )
    assert verdicts(a) == ["expert data only", "useful", "expert data only"]
    assert differing_state(iteration(a, 3), iteration(b, 3)) == []
    assert "no step under --audit-trail" in refused("updates", b)


def plant(fault):
    from megatron.core.optimizer.optimizer import FP32Optimizer

    from megatron_rl.algorithms import losses

    reward_only_in({1, 2, 3})
    sound, step = losses.token_losses, torch.optim.AdamW.step

    def at_twice_the_rate(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 2e-6
        step(optimizer)

    if fault == "detached":
        losses.token_losses = lambda *given: [part.detach() for part in sound(*given)]
    elif fault == "rate":
        torch.optim.AdamW.step = at_twice_the_rate
    else:
        FP32Optimizer.step_with_ready_grads = lambda optimizer: True


@pytest.mark.parametrize(
    ("fault", "verdict", "problem"),
    [
        ("detached", INCONSISTENT, "the policy term has no gradient"),
        ("rate", INCONSISTENT, "did not move as the new moments imply"),
        ("no step", "skipped", ""),
    ],
)
def test_a_broken_trainer_never_passes(flags, tmp_path, fault, verdict, problem):
    flags += ["--entropy-coef=0.1", "--lr=1e-6", "--save", tmp_path]
    train(*flags, prepare=partial(plant, fault))
    assert verdicts(tmp_path) == [verdict] * 3
    assert problem in str(audit("updates", tmp_path)[1]["steps"][1]["problems"])


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def trail(flags, kept, tmp_path, tmp_path_factory):
    if not kept:
        kept["run"] = run([*flags, *BF16], tmp_path_factory.mktemp("trail"), {1, 2, 3})
    return shutil.copytree(kept["run"], tmp_path / "run")


def flatten_rewards(folder):
    path = folder / "audit_rollouts" / "2.parquet"
    save_rollouts(path, [replace(s, reward=0.5) for s in load_rollouts(path)[0]])


def halve_logged_norm(folder):
    rows = read_metrics(folder)
    rows[2]["actor/grad_norm"] = min(rows[2]["actor/grad_norm"], 1) / 2
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))


def spoil(key, value):
    return lambda folder: set_element(iteration(folder, 3), key, value)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (flatten_rewards, "the recording gives it no advantage"),
        (halve_logged_norm, "the moments give a gradient norm of"),
        (lambda folder: (folder / "audit_rollouts" / "2.parquet").unlink(), "cannot read"),
        (lambda folder: (iteration(folder, 3) / "__0_0.distcp").write_bytes(b""), "read whole"),
        (lambda folder: shutil.rmtree(iteration(folder, 3)), "its audit trail is missing"),
        (spoil(FC2, 9), "not their fp32 masters"),
        (spoil(f"optimizer.state.exp_avg_sq.{FC2}", 9), "second moments do not fit"),
        (spoil(f"optimizer.state.exp_avg.{FC2}", torch.nan), "not finite"),
    ],
)
def test_evidence_that_disagrees(trail, damage, problem):
    damage(trail)
    assert verdicts(trail) == ["useful", "useful", INCONSISTENT]
    assert problem in str(audit("updates", trail)[1]["steps"][2]["problems"])


@pytest.mark.long
def test_against_needs_equal_runs(trail, kept):
    assert audit("updates", trail, "--against", kept["run"])[0] == 0
    set_element(iteration(trail, 2), "rng_state.cpu", 77)
    status, report = audit("updates", trail, "--against", kept["run"])
    assert status == 1 and report["useful_steps"] == report["against"]["useful_steps"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda trainer: trainer["optimizer"].update(decoupled_weight_decay=False), "coupled"),
        (lambda trainer: trainer["optimizer"].update(amsgrad=True), "AMSGrad"),
        (lambda trainer: trainer.pop("optimizer"), "no optimizer identity"),
    ],
)
def test_other_optimizers_cannot_qualify(trail, kept, change, reason):
    forge(iteration(trail, 2), lambda manifest: change(manifest["trainer"]))
    for words in ([trail], [kept["run"], "--against", trail]):
        message = refused("updates", *words)
        assert "cannot qualify" in message and reason in message


def test_a_length_penalty_is_no_reward_and_a_rate_of_0_is_no_pass(flags, tmp_path):
    flags += ["--train-iters=1", "--grpo-group-size=16"]
    assert verdicts(run([*flags, "--overlong-buffer-len=8"], tmp_path / "a", ())) == [
        "no reward signal"
    ]
    status, report = audit("updates", run([*flags, "--lr=0"], tmp_path / "b", {1}))
    assert (status, report["useful_steps"]) == (1, [1])


def test_sgd_cannot_qualify(flags, tmp_path):
    assert "is SGD" in refused("updates", run([*flags, "--optimizer=sgd"], tmp_path, {1}))


def test_a_trail_may_start_late_and_outlives_retention(flags, tmp_path):
    flags += ["--save", tmp_path]
    train(*flags, "--no-audit-trail", "--train-iters=1")
    assert "would break" in refusal(*flags, "--no-load-optim")
    train(*flags, prepare=partial(reward_only_in, {3}))
    train(
        *flags,
        "--no-audit-trail",
        "--train-iters=5",
        "--save-interval=1",
        "--max-checkpoints-to-keep=1",
    )
    assert checkpoint_names(tmp_path) == [f"iter_{step:07}" for step in (1, 2, 3, 5)]
    assert audit("updates", tmp_path)[1]["useful_steps"] == [3]
    train(*flags, "--train-iters=6")
    status, report = audit("updates", tmp_path)
    assert (status, [step["step"] for step in report["steps"]]) == (0, [2, 3, 6])


def test_a_resume_from_the_initial_state_logs_step_0_once(flags, prompt_file, tmp_path):
    flags += ["--save", tmp_path, "--eval-prompt-data", "held", prompt_file]
    train(*flags, "--train-iters=1")
    train(*flags, "--ckpt-step=0")
    assert [row["step"] for row in read_metrics(tmp_path)] == [0, 1, 2, 3]


@given(
    st.sampled_from([1e-3, 1e-6, 1e-8]),
    st.sampled_from([(0.9, 0.999), (0.9, 0.95), (0.0, 0.9999)]),
    st.integers(1, 4),
    st.sampled_from([{"fused": True}, {"foreach": True}, {}]),
    st.sampled_from([0, 1e-3]),
)
def test_the_tolerance_holds_for_each_of_torchs_adamws(lr, betas, updates, kind, size):
    torch.manual_seed(0)
    weight = torch.randn(4000) * torch.logspace(-6, 1, 4000)
    optimizer = torch.optim.AdamW([weight], lr, betas, 1e-8, 0.1, **kind)

    def after(count, size):
        for _ in range(count):
            weight.grad = size * torch.randn(4000) * torch.logspace(0, -9, 4000)
            optimizer.step()
        state = optimizer.state[weight]
        return Moments(weight.clone(), state["exp_avg"].clone(), state["exp_avg_sq"].clone())

    moved = Movement()
    moved.add(after(3, 1), after(updates, size), ParamGroup(betas, 1e-8, 0.1), 3, [lr] * updates)
    assert (moved.fresh_moments > 3000) if size else moved.fresh_moments + moved.fresh_masters == 0
    assert moved.unexplained_masters + moved.unexplained_second_moments == 0
