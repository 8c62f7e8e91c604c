"""Every family in every layout, against transformers in one process."""

from functools import cache

import pytest
import torch

from megatron_rl import SamplingParams
from megatron_rl.algorithms.advantages import Experience
from megatron_rl.algorithms.updates import train_step
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import EVERY_LAYOUT, LAYOUTS, gradients, logits, open_backend
from tests.support.ranks import on_ranks
from tests.support.runs import read_weights
from tests.support.tiny import EOS, EOT, FAMILIES

pytestmark = pytest.mark.megatron

TOKENS = tuple(range(63, 10, -1))
SAMPLING = SamplingParams(max_new_tokens=20, temperature=0.6, top_p=0.8, seed=7)
GREEDY = SamplingParams(max_new_tokens=20, temperature=0)
FROZEN = ["--lr", 0, "--clip-grad", 0, "--rl-default-temperature", 0.6]


def observe(folder, flags):
    with open_backend(folder, *FROZEN, *flags) as (backend, config):
        backend.sync_weights(0)
        sampled = backend.generate(make_groups(batches.prompts(), 3), SAMPLING)
        on_policy = train_step(backend.trainer, [Experience(s, 1.0) for s in sampled], config)
        return {
            "weights": dict(backend.trainer.hf_tensors()),
            "logits": logits(backend, TOKENS),
            "greedy": backend.generate(batches.prompts(), GREEDY),
            "sampled": sampled,
            "alone": backend.generate(sampled[7:8], SAMPLING),
            "on_policy": on_policy,
            "metrics": train_step(backend.trainer, batches.experiences(), config),
            "gradients": gradients(backend),
        }


@cache
def observed(folder, layout, device, kernels=True):
    ranks, flags = LAYOUTS[layout]
    env = {"MEGATRON_RL_KERNELS": str(int(kernels))}
    return on_ranks(ranks, observe, folder, flags, env=env, device=device)


def check_logits(seen, model):
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert (seen["logits"] - expected).abs().max() < 1e-4


def check_gradients(seen, model):
    expected = reference.gradients(model, batches.experiences(), temperature=0.6)
    assert reference.relative_error(seen["gradients"], expected) < 1e-4
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert seen["metrics"]["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-4)


def check_greedy(seen, model):
    for sample in seen["greedy"]:
        prompt = torch.tensor([sample.prompt_tokens])
        expected = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20, do_sample=False
        )
        assert list(sample.response_tokens) == expected[0, prompt.shape[1] :].tolist()
        assert (sample.finish_reason == "stop") == (sample.response_tokens[-1] in (EOS, EOT))


def check_log_probs(seen, model):
    for sample in seen["sampled"]:
        expected = reference.log_probs(model, sample, 0.6)
        assert (torch.tensor(sample.rollout_log_probs) - expected).abs().max() < 1e-4
    assert seen["on_policy"]["actor/rollout_logprob_diff"] < 1e-4


CHECKS = [check_logits, check_gradients, check_greedy, check_log_probs]


def responses(samples):
    return [sample.response_tokens for sample in samples]


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
@pytest.mark.parametrize("family", FAMILIES)
class TestFamilyInLayout:
    @pytest.mark.parametrize("check", CHECKS)
    def test_agrees_with_transformers(self, tiny, family, layout, check, device):
        check(observed(tiny(family), layout, device), reference.load(tiny(family)))

    def test_samples_do_not_depend_on_layout_or_batch(self, tiny, family, layout, device):
        seen = observed(tiny(family), layout, device)
        sampled = responses(seen["sampled"])
        assert sampled == responses(observed(tiny(family), "one", "cpu")["sampled"])
        assert responses(seen["alone"]) == sampled[7:8]
        assert len(set(sampled)) > 15, "members of a group must draw different streams"

    def test_weights_come_back_to_the_bit(self, tiny, family, layout, device):
        stored = read_weights(tiny(family))
        assert (
            reference.largest_difference(observed(tiny(family), layout, device)["weights"], stored)
            == 0
        )


@pytest.mark.parametrize(("family", "layout"), [("llama", "one"), ("qwen3", "tp2_pp2")])
def test_torch_references_give_the_same(tiny, family, layout):
    seen = observed(tiny(family), layout, "cpu", kernels=False)
    for check in CHECKS:
        check(seen, reference.load(tiny(family)))
    assert responses(seen["sampled"]) == responses(observed(tiny(family), "one", "cpu")["sampled"])


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_notices_swapped_gate_and_up(tiny, check):
    model = reference.load(tiny("llama"))
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    with pytest.raises(AssertionError):
        check(observed(tiny("llama"), "one", "cpu"), model)
