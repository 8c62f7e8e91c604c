"""Mixture-of-experts models: through sync, replay and resume."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from megatron_rl import SamplingParams, load_rollouts, save_rollouts
from megatron_rl.samples import Routes, make_groups
from tests.support import batches, reference
from tests.support.audits import audit
from tests.support.backend import CP, EP, GPP, GTP, PP, TP, gradients, open_backend
from tests.support.checkpoints import differing_state, iteration
from tests.support.gradients import FULL_RECOMPUTE
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import export, read_metrics, read_weights, refusal, reward_only_in, train
from tests.support.steps import Experience, train_step
from tests.support.syncs import check_both_syncs, sync_perturb_sync

pytestmark = pytest.mark.megatron

GEP, REPLAY = "--rl-inference-expert-model-parallel-size", "--use-rollout-routing-replay"


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3_moe", 2, [EP, 2, GEP, 1, GTP, 2]),
        slow("mixtral", 4, [EP, 2, PP, 2, GPP, 1, GEP, 4]),
        ("mixtral", 3, [GEP, 2, "--rollout-num-gpus=2"]),
    ],
)
@pytest.mark.pretend(kernels=False)
def test_weights_sync_across_differing_ep(tiny, family, ranks, flags, device):
    seen = on_ranks(ranks, sync_perturb_sync, tiny(family), flags, device=device)
    check_both_syncs(tiny(family), seen)


def routes_of(model, sample):
    tokens = torch.tensor([[*sample.prompt_tokens, *sample.response_tokens[:-1]]])
    logits = model(tokens, output_router_logits=True).router_logits
    return np.sort(
        torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok).indices.numpy()
    )


def with_shifted_routes(folder, flags):
    flags = ["--lr=0", "--clip-grad=0", "--micro-batch-size=2", "--grpo-iterations=2", *flags]
    with open_backend(folder, REPLAY, *flags) as (backend, config):
        backend.sync_weights(0)
        prompts = make_groups(batches.prompts()[:3], 3)
        samples = backend.generate(prompts, SamplingParams(max_new_tokens=9))
        own = train_step(backend.trainer, [Experience(s, 1.0) for s in samples], config)
        shifted = [replace(s, routes=Routes.of((s.routes.array() + 1) % 4)) for s in samples]
        other = train_step(backend.trainer, [Experience(s, 1.0) for s in shifted], config)
        return samples, own, other, gradients(backend)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        slow(4, [TP, 2, EP, 2, PP, 2, *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
        (2, [CP, 2, EP, 2]),
        slow(4, [PP, 2, EP, 2, "--overlap-grad-reduce"]),
    ],
)
@pytest.mark.pretend(kernels=False)
def test_routing_replay_trains_on_the_generators_experts(tiny, ranks, flags, device):
    folder = tiny("mixtral")
    samples, own, other, found = on_ranks(ranks, with_shifted_routes, folder, flags, device=device)
    model = reference.load(folder)
    for sample in samples:
        assert np.array_equal(sample.routes.array(), routes_of(model, sample))
    assert (own["actor/routing_disagreement"], other["actor/pg_clipfrac"]) == (0, 0)
    assert other["actor/routing_disagreement"] > 0.5

    forced = {s.prompt_tokens + s.response_tokens: s.routes.array() for s in samples}
    experiences = [Experience(sample, 1.0) for sample in samples]
    assert reference.relative_error(found, reference.gradients(model, experiences)) > 0.1
    tokens = []
    model.register_forward_pre_hook(lambda _, args: tokens.append(tuple(args[0][0].tolist())))

    def force(layer, module, args, output):
        known = torch.tensor((forced[tokens[-1]][:, layer] + 1) % 4).long()
        experts = torch.cat([known, output[2][-1:]])
        return output[0], output[0].gather(1, experts).softmax(1), experts

    for layer, block in enumerate(model.model.layers):
        block.mlp.gate.register_forward_hook(partial(force, layer))
    assert reference.relative_error(found, reference.gradients(model, experiences)) < 1e-4


@pytest.fixture
def flags(run_flags, tiny):
    return [*run_flags, "--hf-checkpoint", tiny("qwen3_moe"), "--train-iters=3"]


@pytest.mark.parametrize("suffix", ["parquet", slow("pt")])
def test_recordings_keep_the_routes(flags, tiny, tmp_path, suffix):
    template, first = tmp_path / f"{{rollout_id}}.{suffix}", tmp_path / f"0.{suffix}"
    flags += [REPLAY, "--train-iters=1"]
    train(*flags, "--save-debug-rollout-data", template)
    samples, model = load_rollouts(first)[0], reference.load(tiny("qwen3_moe"))
    assert all(np.array_equal(s.routes.array(), routes_of(model, s)) for s in samples)
    inject = ["--ci-inject-rollout-data-path", template, "--grpo-prompts-per-step=2"]
    train(*flags, *inject, EP, 2, "--save", tmp_path / "run", ranks=2)
    assert read_metrics(tmp_path / "run")[0]["actor/routing_disagreement"] == 0
    for routes, cause in [(None, "has no"), (Routes.of(samples[0].routes.array() + 3), "not this")]:
        save_rollouts(first, [replace(samples[0], routes=routes)])
        assert cause in refusal(*flags, "--load-debug-rollout-data", template)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        slow(2, [EP, 2, "--use-distributed-optimizer", "--no-fp32", "--bf16"]),
        slow(2, [EP, 2]),
        slow(2, [TP, 2]),
        slow(4, [TP, 2, EP, 2, "--use-distributed-optimizer"]),
    ],
)
def test_a_run_resumes_into_ep1_and_is_audited_and_exported(flags, tmp_path, ranks, layout):
    a, b, c = (tmp_path / name for name in "abc")
    flags += ["--audit-trail", *layout]
    varied = partial(reward_only_in, {1, 2})
    train(*flags, "--save", a, "--save-hf", a / "model", ranks=ranks, prepare=varied)
    for stop in (["--exit-interval=1"], []):
        train(*flags, "--save", b, *stop, ranks=ranks, prepare=varied)
    status, report = audit("updates", a, "--against", b)
    assert (status, report["useful_steps"]) == (0, [1, 2])

    train(*flags, EP, 1, TP, 1, "--load", a, "--ckpt-step=1", "--save", c, prepare=varied)
    assert differing_state(iteration(a, 1), iteration(c, 1), same_layout=False) == []
    if "--bf16" not in layout:
        assert audit("compare", iteration(a, 3), iteration(c, 3), "--atol=1e-5")[0] == 0
    assert export(a, tmp_path / "out")[0] == 0
    assert (
        reference.largest_difference(read_weights(tmp_path / "out"), read_weights(a / "model")) == 0
    )


def grouped_names(folder):
    """Transformer Engine's grouped experts keep their weights side by side."""
    from megatron_rl.backends.megatron.parameters import local_parameters

    with open_backend(folder, EP, 2) as (backend, _):
        before = local_parameters(backend.model)
        for layer in backend.model.decoder.layers:
            experts, grouped = layer.mlp.experts.local_experts, torch.nn.Module()
            for name in ("linear_fc1", "linear_fc2"):
                weights = {f"weight{n}": getattr(e, name).weight for n, e in enumerate(experts)}
                grouped.add_module(name, torch.nn.ParameterDict(weights))
            layer.mlp.experts = grouped
        after = local_parameters(backend.model)
        assert before.keys() == after.keys() and all(after[n] is before[n] for n in before)
        return backend.job.everyone.concatenate([n for n in after if "1.mlp.experts" in n])


def test_grouped_experts_have_the_same_names(tiny):
    names = on_ranks(2, grouped_names, tiny("mixtral"))
    assert len(set(names)) == 8 and "decoder.layers.1.mlp.experts.3.linear_fc2.weight" in names


@pytest.mark.parametrize(
    ("family", "given", "cause"),
    [
        ("llama", [EP, 2], "is for a model with experts"),
        ("llama", [REPLAY], "is for a model with experts"),
        ("llama", ["--num-experts=8"], "is for a model with experts"),
        ("mixtral", [EP, 2], "the model's 4 experts and a stage's 1 ranks; use 1"),
        ("mixtral", ["--moe-router-topk=3"], "disagrees with the model, which has 2"),
        ("mixtral", ["--moe-aux-loss-coeff=0.01"], "the router has no auxiliary loss"),
    ],
)
def test_refusals(run_flags, tiny, family, given, cause):
    assert cause in refusal(*run_flags, "--hf-checkpoint", tiny(family), *given)
