"""Advantages and losses, against the functions of the trainers that define them.

`make test-peers` installs verl. For slime and prime-rl, put their checkouts on PYTHONPATH.
"""

import ast
import inspect
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_rl import Sample
from megatron_rl.algorithms import columns as named
from megatron_rl.algorithms.critic import Spread, ValueLoss, advantages_and_targets
from megatron_rl.algorithms.losses import PolicyLoss, token_weights
from megatron_rl.config import Config, CriticConfig, LossConfig
from megatron_rl.record import ROLLOUT_LOG_PROBS, TOP_LOG_PROBS, TOP_TOKENS
from tests.support.gradients import MODES
from tests.support.steps import build_experiences

MASK = torch.tensor(
    [[int(c) for c in row] for row in ("1000000", "1100000", "1111111", "1001100", "0110110")]
).bool()
OWNERS = MASK.nonzero()[:, 0]


def functions_of(package, file, **names):
    """Runs a file's own functions without its imports, which would need Ray and GPUs."""
    found = find_spec(package)
    if not (found and (path := Path(found.submodule_search_locations[0], file)).exists()):
        pytest.skip(f"needs {package}'s {file}")
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for function in tree.body:
        function.decorator_list = []
    names |= {"torch": torch, "np": np}
    exec(f"from __future__ import annotations\n{ast.unparse(tree)}", names)
    return SimpleNamespace(**names)


def noise(count):
    return torch.randn(count, *MASK.shape, generator=torch.Generator().manual_seed(0))


def assert_same_loss(ours, theirs, *leaves):
    torch.testing.assert_close(ours, theirs)
    ours, theirs = (torch.autograd.grad(own, leaves, retain_graph=True) for own in (ours, theirs))
    torch.testing.assert_close(ours, theirs)
    assert all(gradient.any() for gradient in ours)


def our_loss(loss, new, old, sampled, advantages, more=None):
    """Every token weighs 1."""
    given = {named.LOG_PROB: new, named.OLD: old, ROLLOUT_LOG_PROBS: sampled}
    given |= {named.ADVANTAGE: advantages, named.WEIGHT: MASK.float(), named.ENTROPY: old}
    columns = {name: own[MASK] for name, own in (given | (more or {})).items()}
    return loss(columns | {named.SAMPLE_ID: OWNERS})


@pytest.fixture(scope="module")
def verl():
    helpers = functions_of("verl", "utils/torch_functional.py")
    return functions_of("verl", "trainer/ppo/core_algos.py", verl_F=helpers)


@pytest.mark.parametrize(("gamma", "lambd"), [(1, 1), (0.9, 0.8), (1, 0), (0, 0.5)])
def test_verls_advantages_and_returns(verl, gamma, lambd):
    rewards, values = noise(2).double()
    whitened, returns = verl.compute_gae_advantage_return(
        rewards, values, MASK.double(), gamma, lambd
    )
    config, rows = CriticConfig(gamma=gamma, lambd=lambd), zip(rewards, values, MASK, strict=True)
    found = [advantages_and_targets(r[m].numpy(), v[m].numpy(), config) for r, v, m in rows]
    spread = sum((Spread.of(advantages) for advantages, _ in found), Spread())
    advantages, targets = map(np.concatenate, zip(*found, strict=True))
    np.testing.assert_allclose(spread.whitened(advantages), whitened[MASK], atol=1e-7)
    np.testing.assert_allclose(targets, returns[MASK], atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_verls_value_loss(verl, mode):
    old, change, targets = noise(3)
    values = (old + 0.4 * change).requires_grad_()
    theirs, clipped = verl.compute_value_loss(values, targets, old, MASK.float(), 0.2, mode)
    weights = torch.tensor(token_weights(mode, MASK.sum(1).tolist(), MASK.shape[1]))
    given = {named.VALUE: values, named.OLD_VALUE: old, named.VALUE_TARGET: targets}
    ours = ValueLoss(0.2)(
        {n: own[MASK] for n, own in given.items()} | {named.WEIGHT: weights[OWNERS]}
    )
    assert_same_loss(ours.loss, theirs, values)
    assert 0 < clipped == pytest.approx(ours.means["value_clipfrac"].total / len(OWNERS))


def test_prime_rls_dppo():
    theirs = functions_of("prime_rl", "trainer/rl/loss.py", LossOutputs=SimpleNamespace)
    new, sampled, old, advantages = noise(4)
    new, sampled = (-new.abs()).requires_grad_(), -sampled.abs()
    settings = {"dppo_mask_low": 0.1, "dppo_mask_high": 0.3}
    given = {"trainer_logprobs": new, "inference_logprobs": sampled, "advantages": advantages}
    inputs = SimpleNamespace(**given, loss_mask=MASK, loss_weights=None)
    expected = theirs.default_loss_fn(inputs, SimpleNamespace(**settings, adv_tau=1, kl_tau=0.1))
    config = LossConfig(policy_loss="dppo", dppo_kl_tau=0.1, **settings)
    ours = our_loss(PolicyLoss(config, weights_move=True), new, old, sampled, advantages)
    assert_same_loss(ours.loss, expected.loss, new)
    assert expected.metrics["is_masked_low"] > 0 and expected.metrics["is_masked_high"] > 0


@pytest.mark.parametrize("is_fresh", [True, False])
def test_slimes_opsm(is_fresh):
    """For stale tokens, slime is given the generator's log-probs, as by --use-rollout-logprobs."""
    slime = functions_of("slime", "utils/ppo_utils.py")
    new, old, sampled, advantages = noise(4)
    new.requires_grad_()
    rows = new, old if is_fresh else sampled, advantages, MASK
    kept, _ = slime.compute_opsm_mask(SimpleNamespace(opsm_delta=0.05), *map(list, rows))
    losses, _ = slime.compute_policy_loss(old - new, advantages, 0.2, 0.2)
    loss = PolicyLoss(LossConfig(use_opsm=True, opsm_delta=0.05), True, marks_fresh=True)
    ours = our_loss(loss, new, old, sampled, advantages, {named.IS_FRESH: MASK & is_fresh})
    assert_same_loss(ours.loss, (losses * kept.view_as(MASK))[MASK].sum(), new)
    assert 0 < ours.means["opsm_clipfrac"].total < (advantages < 0)[MASK].sum()


def centred(bounds, mode):
    """Returns our loss, its logits, and the tensors that a peer needs."""
    rng = torch.Generator().manual_seed(0)
    logits, change = 2 * torch.randn(2, *MASK.shape, 12, generator=rng)
    p, q = logits.requires_grad_().log_softmax(2), (logits.detach() + change / 4).log_softmax(2)
    head, tokens = q.topk(4), torch.randint(12, (*MASK.shape, 1), generator=rng)
    new, sampled, advantages = p.gather(2, tokens)[..., 0], q.gather(2, tokens)[..., 0], noise(1)[0]
    listed = p.gather(2, head.indices)
    weighting = {"tis_clip_low": bounds[0], "rl_importance_sampling_truncation_coef": bounds[1]}
    config = LossConfig(use_score_centering=True, importance_sampling_mode=mode, **weighting)
    more = {TOP_TOKENS: head.indices, TOP_LOG_PROBS: head.values, named.LISTED_LOG_PROBS: listed}
    ours = our_loss(PolicyLoss(config, centres=True), new, new.detach(), sampled, advantages, more)
    return ours.loss, logits, (new, sampled, advantages, listed, head.values)


@pytest.mark.parametrize(
    ("theirs", "bounds", "ours"),
    [("none", (0, None), "truncate"), ("tis", (0.8, 1.2), "truncate"), ("mis", (0.8, 1.2), "mask")],
)
def test_slimes_score_centering(theirs, bounds, ours):
    weigh = getattr(functions_of("slime", "utils/ppo_utils.py"), "importance_weights", None)
    slime = functions_of("slime", "utils/score_centering.py", importance_weights=weigh)
    loss, logits, (new, sampled, advantages, *heads) = centred(bounds, ours)
    correction = slime.score_centering_correction(
        *heads, mode=theirs, low=bounds[0], high=bounds[1]
    )
    weights = weigh((new.detach() - sampled).exp(), theirs, *bounds)
    assert_same_loss(loss, (advantages * (correction[0] - weights * new))[MASK].sum(), logits)


def branch_of(function, condition, **names):
    """Runs the first `if` of a peer's long function that tests for this, and returns its names."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function))))
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If))
    body = next(node.body for node in tests if ast.unparse(node.test).endswith(condition))
    names = inspect.unwrap(function).__globals__ | names
    exec(ast.unparse(ast.Module(body, [])), names)
    return SimpleNamespace(**names)


def test_trls_score_centering():
    trl = pytest.importorskip("trl.trainer.async_grpo_trainer")
    loss, logits, parts = centred((0.8, 1.2), "mask")
    new, sampled, advantages, listed, head = (own[MASK] for own in parts)
    ratio, everything = (new - sampled).exp(), slice(None)
    theirs = branch_of(
        trl.AsyncGRPOTrainer.compute_loss,
        "args.score_centering",
        **{"outputs": SimpleNamespace(score_log_probs=listed[None]), "low": 0.8, "high": 1.2},
        **{"inputs": {"sampler_log_probs": head}, "mask_bool": everything, "log_probs": new},
        **{"token_index": everything, "coef_1": ratio, "advantages": advantages},
        is_masked=(ratio < 0.8) | (ratio > 1.2),
    )
    assert_same_loss(loss, theirs.per_token_loss.sum(), logits)


def test_trls_gdpo():
    trl = pytest.importorskip("trl")
    weights, scores = (
        [1.0, -0.5, 3.0],
        torch.randn(12, 3, generator=torch.Generator().manual_seed(0)),
    )
    scores[4:8, 0], scores[1, 1], scores[8:, 2] = 0.35, torch.nan, scores[8:, 2] > 0
    scores[:3, 2] = torch.nan  # Then a function has one score in that group.
    trainer = SimpleNamespace(reward_funcs=weights, reward_weights=torch.tensor(weights).double())
    theirs = branch_of(
        trl.GRPOTrainer._generate_and_score_completions,
        "== 'normalize_then_sum'",
        **{"self": trainer, "rewards_per_func": scores.double(), "num_generations": 4},
        **{"device": "cpu", "unscorable_mask": torch.zeros(12, dtype=torch.bool)},
    )
    rows = [[None if np.isnan(score) else score for score in row] for row in scores.tolist()]
    terms = [tuple(zip(weights, row, strict=True)) for row in rows]
    samples = [
        Sample(group_index=n // 4, reward=n, reward_terms=own) for n, own in enumerate(terms)
    ]
    found, _ = build_experiences(samples, Config().changed(advantage_estimator="gdpo"))
    assert [one.advantage for one in found] == pytest.approx(theirs.advantages.tolist(), abs=1e-6)
