"""The GRPO family: against the papers' formulas, against TRL, and in whole runs."""

from collections import defaultdict
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from megatron_rl import load_rollouts
from megatron_rl.algorithms.columns import (
    ADVANTAGE,
    ENTROPY,
    LOG_PROB,
    OLD,
    REFERENCE,
    SAMPLE_ID,
    WEIGHT,
)
from megatron_rl.algorithms.losses import PolicyLoss, token_weights
from megatron_rl.config import LossConfig
from megatron_rl.record import ROLLOUT_LOG_PROBS
from tests.support import batches, reference
from tests.support.backend import LAYOUTS
from tests.support.checkpoints import differing_state, iteration, timeless_metrics
from tests.support.gradients import MODES, gradients_off_policy
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.ranks import on_ranks
from tests.support.runs import read_metrics, read_weights, refusal, train, try_train

OWN = FIXTURES / "algorithms.py"


@pytest.mark.megatron
@pytest.mark.parametrize(
    "layout", ["dp2", *map(slow, ["one", "tp2", "pp2", "tp2_pp2", "tp2_dp2", "pp2_dp2"])]
)
def test_every_loss_aggregation_and_micro_batch_gives_the_plain_gradient(tiny, layout):
    ranks, flags = LAYOUTS[layout]
    folders = tiny("qwen2"), tiny("qwen2", rms_norm_eps=0.03)
    model, old = map(reference.load, folders)
    seen = on_ranks(ranks, gradients_off_policy, *folders, flags)
    for (policy, dual, mode), (metrics, found) in seen.items():
        options = {"mode": mode, "max_len": 13, "old": old, "policy": policy, "dual": dual}
        expected = reference.gradients(model, batches.experiences(), **options)
        assert reference.relative_error(found, expected) < 1e-4
        value = reference.loss(model, batches.experiences(), **options).item()
        assert metrics["actor/loss"] == pytest.approx(value, rel=1e-4)
        assert metrics["actor/pg_clipfrac"] > 0
        assert metrics["actor/computed_token_share"] == 25 / 28  # One sample has no advantage.
        others = (gradient for key, (_, gradient) in seen.items() if key != (policy, dual, mode))
        assert all(reference.relative_error(other, expected) > 1e-2 for other in others)


def trl_loss(settings, new, old, sampled, initial, advantages, mask):
    trl = pytest.importorskip("trl")

    class Trainer(SimpleNamespace):
        def __getattr__(self, name):  # Every other option is off.
            return None

    same = lambda value: value  # noqa: E731
    trainer = Trainer(
        **{"importance_sampling_level": "token", "epsilon_low": 0.2, "epsilon_high": 0.28}
        | settings,
        top_entropy_quantile=1.0,
        beta=0.1,
        max_completion_length=6,
        current_gradient_accumulation_steps=1,
        args=Trainer(steps_per_generation=1, sapo_temperature_pos=1.0, sapo_temperature_neg=1.05),
        model=Trainer(training=False),
        accelerator=Trainer(num_processes=1, gather=same, reduce=lambda value, **_: value),
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *a, **k: (new, torch.zeros_like(new), None),
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs |= {"advantages": advantages, "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": old, "sampling_per_token_logps": sampled}
    return trl.GRPOTrainer._compute_loss(trainer, None, inputs | {"ref_per_token_logps": initial})


def corrected(level, mode):
    theirs = {"loss_type": "dapo", "use_vllm": True, "vllm_importance_sampling_correction": True}
    theirs |= {"vllm_importance_sampling_mode": f"{level}_{mode}"}
    theirs |= {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.5}
    ours = {"importance_sampling_level": level, "importance_sampling_mode": mode}
    return theirs, ours | {"tis_clip_low": 0.7, "rl_importance_sampling_truncation_coef": 1.5}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "dapo"}, {}),
        ({"loss_type": "grpo"}, {"loss_aggregation": MODES[1]}),
        ({"loss_type": "dr_grpo"}, {"loss_aggregation": MODES[2]}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"loss_aggregation": MODES[1], "advantage_estimator": "gspo"},
        ),
        (
            {"loss_type": "cispo", "epsilon_high": 1.28},
            {"policy_loss": "cispo", "grpo_clamp_eps_lower": 1.0},
        ),
        ({"loss_type": "sapo"}, {"policy_loss": "sapo", "loss_aggregation": MODES[1]}),
        *(corrected(level, how) for level in ("token", "sequence") for how in ("truncate", "mask")),
    ],
)
def test_trl_gives_the_same_value_and_gradient(theirs, ours):
    noise = torch.randn(5, 8, 6, generator=torch.Generator().manual_seed(0))
    new = (noise[0] - 4).requires_grad_()
    old, initial = new.detach() + 0.5 * noise[1], new.detach() + noise[2]
    sampled, advantages = old + 0.3 * noise[3], noise[4, :, 0]
    mask = torch.arange(6) < torch.tensor([1, 2, 6, 3, 5, 4, 6, 2])[:, None]
    expected = trl_loss(theirs, new, old, sampled, initial, advantages, mask.float())

    config, owners = (
        LossConfig(grpo_clamp_eps_upper=0.28, grpo_kl_beta=0.1, **ours),
        mask.nonzero()[:, 0],
    )
    weights = torch.tensor(token_weights(config.loss_aggregation, mask.sum(1).tolist(), 6))
    columns = {ADVANTAGE: advantages[owners], SAMPLE_ID: owners, WEIGHT: weights[owners]}
    columns |= {ROLLOUT_LOG_PROBS: sampled[mask], OLD: old[mask], REFERENCE: initial[mask]}
    columns |= {LOG_PROB: new[mask], ENTROPY: old[mask]}
    loss = PolicyLoss(config, weights_move=True)(columns).loss
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, new), torch.autograd.grad(expected, new))


def test_a_users_functions_stand_in_for_ours(run_flags, tmp_path):
    own = [f"--custom-advantage-function-path={OWN}:centred"]
    own += [f"--custom-loss-function-path={OWN}:reinforce"]
    choices = {"own": own, "same": ["--advantage-estimator=dr_grpo"], "other": []}
    for name, choice in choices.items():
        train(*run_flags, *choice, "--clip-grad=0", "--save-hf", tmp_path / name)
    own, same, other = (read_weights(tmp_path / name) for name in choices)
    assert reference.largest_difference(own, same) < 1e-6
    assert reference.largest_difference(own, other) > 1e-4


@pytest.mark.parametrize(
    ("flag", "status", "cause"),
    [
        (f"--custom-advantage-function-path={OWN}:one_short", 1, "a finite number for each sample"),
        (f"--custom-loss-function-path={OWN}:summed", 1, "a loss for each token, not ()"),
        (f"--custom-loss-function-path={OWN}:detached", 1, "have no gradient"),
        (f"--custom-loss-function-path={OWN}:absent", 2, "no attribute 'absent'"),
    ],
)
def test_a_faulty_function_is_named(run_flags, flag, status, cause):
    outcome = try_train(*run_flags, flag)
    assert outcome.statuses == [status] and cause in outcome.output


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--advantage-estimator=gspo", "--policy-loss=ppo"], "picks that loss"),
        (["--policy-loss=cispo", "--eps-clip-c=3"], "--eps-clip-c needs"),
        (["--importance-sampling-mode=mask"], "needs --rl-importance-sampling-truncation-coef"),
        (["--overlong-buffer-len=9"], "is above --rollout-max-response-len"),
        (["--over-sampling-batch-size=4"], "needs --dynamic-sampling-max-rounds"),
    ],
)
def test_refusals(run_flags, given, cause):
    assert cause in refusal(*run_flags, *given)


@pytest.mark.parametrize(
    ("ranks", "placement"), [(1, []), slow(2, ["--rollout-num-gpus=1", "--rl-generation-lag=1"])]
)
def test_dynamic_sampling_is_bounded_and_resumes_exactly(run_flags, tmp_path, ranks, placement):
    flags = [
        *run_flags,
        *placement,
        "--train-iters=6",
        "--seed=3",
        "--dynamic-sampling-max-rounds=2",
    ]
    flags += ["--grpo-group-size=2", "--over-sampling-batch-size=3", "--grpo-prompts-per-step=3"]
    a, b = tmp_path / "a", tmp_path / "b"
    train(*flags, "--save", a, "--save-debug-rollout-data", a / "{rollout_id}.pt", ranks=ranks)
    for _ in range(2):
        train(*flags, "--save", b, "--exit-interval=3", ranks=ranks)
    assert differing_state(iteration(a, 6), iteration(b, 6)) == []
    assert timeless_metrics(a) == timeless_metrics(b)

    drawn, kinds = 0, set()
    for step, row in enumerate(read_metrics(a)):
        groups = [
            list(g) for _, g in groupby(load_rollouts(a / f"{step}.pt")[0], lambda s: s.group_index)
        ]
        varied = sum(group[0].reward != group[1].reward for group in groups)
        rounds = row["experience_pipeline/sampling_rounds"]
        assert len(groups) == 3 and (rounds == 2 or (rounds, varied) == (1, 3))
        assert all(drawn <= group[0].group_index < drawn + 3 * rounds for group in groups)
        assert row["experience_pipeline/discarded_groups"] == 3 * rounds - 3
        drawn += 3 * rounds
        kinds.add((rounds, varied == 3))
    assert {(2, True), (2, False)} <= kinds
