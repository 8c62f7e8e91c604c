"""The gradient and the update do not depend on how the work is split."""

import copy
import math
from unittest.mock import patch

import pytest
import torch

from megatron_rl import SamplingParams
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, gradients, open_backend
from tests.support.gradients import DISTRIBUTED, FULL_RECOMPUTE, OVERLAPPED, one_gradient
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.steps import Experience, train_step

pytestmark = pytest.mark.megatron


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        slow("qwen3", "tp2", ["--sequence-parallel"]),
        ("llama_biased", "tp2", ["--sequence-parallel"]),
        slow(
            "llama", "tp2_pp2", ["--sequence-parallel", *FULL_RECOMPUTE, "--recompute-num-layers=1"]
        ),
        ("qwen2", "one", [*FULL_RECOMPUTE, "--recompute-num-layers=2"]),
        (
            "llama",
            "tp2",
            [*FULL_RECOMPUTE, "--recompute-num-layers=1", "--distribute-saved-activations"],
        ),
        ("qwen3", "pp2", ["--recompute-granularity=selective"]),
        ("qwen3", "one", ["--recompute-granularity=selective", "--recompute-modules", "mlp"]),
        (
            "mistral",
            "dp2",
            ["--overlap-grad-reduce", "--ddp-bucket-size=5000", "--micro-batch-size=3"],
        ),
    ],
)
def test_memory_and_overlap_options_keep_the_gradient(tiny, family, layout, flags):
    ranks, layout_flags = LAYOUTS[layout]
    _, found = on_ranks(ranks, one_gradient, tiny(family), [*layout_flags, *flags])
    expected = reference.gradients(reference.load(tiny(family)), batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4


def with_our_own_products(folder, flags):
    """As on a processor that MKL is not tuned for."""
    from megatron_rl.ops.cpu import linear

    linear.beats_mkl = lambda: True
    with patch.object(linear, "product", wraps=linear.product) as product:
        return one_gradient(folder, flags)[1], product.call_count


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("llama_biased", "tp2", []),
        ("llama_biased", "tp2", ["--sequence-parallel"]),
        ("qwen3_moe", "tp2_ep2", []),
    ],
)
def test_our_own_products_keep_the_gradient(tiny, family, layout, flags):
    ranks, layout_flags = LAYOUTS[layout]
    found, calls = on_ranks(ranks, with_our_own_products, tiny(family), [*layout_flags, *flags])
    expected = reference.gradients(reference.load(tiny(family)), batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4 and calls >= 2 * 4 * 3 + 3


def test_entropy_bonus_and_importance_weights(tiny):
    flags = ["--entropy-coef", 0.3, "--rl-importance-sampling-truncation-coef", 1.5]
    _, found = on_ranks(2, one_gradient, tiny("llama"), [*LAYOUTS["tp2"][1], *flags])
    model = reference.load(tiny("llama"))
    expected = reference.gradients(model, batches.experiences(), entropy=0.3, cap=1.5)
    assert reference.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("flags", [[], ["--overlap-grad-reduce"]])
def test_a_rank_with_no_samples_finishes(tiny, flags):
    _, found = on_ranks(2, one_gradient, tiny("llama"), flags, 1)
    expected = reference.gradients(reference.load(tiny("llama")), batches.experiences()[:1])
    assert reference.relative_error(found, expected) < 1e-4


def three_steps(folder, flags, count=None):
    with open_backend(folder, "--lr", 3e-3, "--adam-eps", 1e-4, *flags) as (backend, config):
        steps = [
            train_step(backend.trainer, batches.experiences()[:count], config) for _ in range(3)
        ]
        return steps, dict(backend.trainer.hf_tensors())


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("llama", "one", []),
        slow("qwen2", "pp2", DISTRIBUTED),
        slow("qwen3", "tp2", ["--sequence-parallel"]),
        slow("llama_biased", "dp2", DISTRIBUTED),
        ("mistral", "dp2", [*OVERLAPPED, "--ddp-pad-buckets-for-high-nccl-busbw"]),
        pytest.param("llama", "pp2_dp2", OVERLAPPED, marks=pytest.mark.slow),
        pytest.param("qwen3", "tp2_dp2", DISTRIBUTED, marks=pytest.mark.slow),
    ],
)
def test_several_updates_a_step_with_kl_match_torchs_adamw(tiny, family, layout, flags):
    ranks, layout_flags = LAYOUTS[layout]
    settings = ["--global-batch-size=4", "--grpo-iterations=2", "--grpo-kl-beta=0.2"]
    settings += ["--weight-decay=0.5", "--lr-decay-style=cosine", "--clip-grad=0.5"]
    steps, weights = on_ranks(ranks, three_steps, tiny(family), [*layout_flags, *settings, *flags])

    model, initial = reference.load(tiny(family)), reference.load(tiny(family))
    optimizer = reference.adamw(model, 3e-3, weight_decay=0.5)
    for step, metrics in enumerate(steps):
        lr = 3e-3 * (1 + math.cos(math.pi * step / 3)) / 2
        assert metrics["actor/lr"] == pytest.approx(lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        old = copy.deepcopy(model)
        for part in [batches.experiences()[:4], batches.experiences()[4:]] * 2:
            reference.gradients(model, part, old=old, initial=initial, beta=0.2)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert steps[0]["actor/pg_clipfrac"] > 0 and steps[-1]["actor/kl_loss"] > 0
    assert reference.largest_difference(weights, dict(model.named_parameters())) < 2e-5


def test_sgd_matches_torchs(tiny):
    flags = ["--optimizer=sgd", "--sgd-momentum=0.5", "--weight-decay=0", "--clip-grad=0"]
    _, weights = on_ranks(1, three_steps, tiny("llama"), flags)
    model = reference.load(tiny("llama"))
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3, momentum=0.5)
    for _ in range(3):
        reference.gradients(model, batches.experiences())
        optimizer.step()
    assert reference.largest_difference(weights, dict(model.named_parameters())) < 1e-6


def test_an_update_with_no_samples_still_steps_the_optimizer(tiny):
    steps, weights = on_ranks(
        2, three_steps, tiny("llama"), [*LAYOUTS["pp2"][1], "--weight-decay=1"], 0
    )
    assert [metrics["actor/grad_norm"] for metrics in steps] == [0, 0, 0]
    for name, before in reference.load(tiny("llama")).named_parameters():
        decay = (1 - 3e-3) ** 3 if before.dim() > 1 else 1
        torch.testing.assert_close(weights[name], before * decay)


def bf16_steps(folder, flags):
    with open_backend(folder, "--bf16", "--lr", 1e-6, *flags) as (backend, config):
        backend.sync_weights(0)
        sampled = backend.generate(
            make_groups(batches.prompts(), 2), SamplingParams(max_new_tokens=24)
        )
        on_policy = train_step(backend.trainer, [Experience(s, 1.0) for s in sampled], config)
        assert on_policy["actor/computed_token_share"] == 1
        masters = backend.trainer.optimizer.get_parameters()
        before = [master.clone() for master in masters]
        train_step(backend.trainer, batches.experiences(), config)
        moved = torch.cat([(a != b).flatten() for a, b in zip(masters, before, strict=True)])
        dtypes = {p.dtype for p in backend.model.parameters()}, {m.dtype for m in masters}
        return on_policy, gradients(backend), float(moved.float().mean()), dtypes


@pytest.mark.parametrize(
    ("layout", "flags"),
    [("one", ["--grad-reduce-in-bf16"]), ("pp2", []), ("tp2", ["--sequence-parallel"])],
)
def test_bf16_keeps_small_updates_in_fp32_masters(tiny, layout, flags):
    ranks, layout_flags = LAYOUTS[layout]
    flags = [*layout_flags, *flags, "--clip-grad=0"]
    on_policy, found, moved, dtypes = on_ranks(ranks, bf16_steps, tiny("qwen2"), flags)
    assert dtypes == ({torch.bfloat16}, {torch.float32})
    assert moved > 0.95
    assert on_policy["actor/rollout_logprob_diff"] < 0.03
    expected = reference.gradients(reference.load(tiny("qwen2")), batches.experiences())
    assert reference.relative_error(found, expected) < 0.1


def megatrons_norm(values):
    from megatron.core.utils import local_multi_tensor_l2_norm

    return local_multi_tensor_l2_norm(0, None, [[torch.full((values,), 1e-3)]], False)[0].item()


def test_the_norm_of_a_large_gradient_is_accurate():
    """torch.norm alone is wrong by percents here, and by another amount for each TP size."""
    assert on_ranks(1, megatrons_norm, 25_000_001) == pytest.approx(5.0, rel=1e-5)
