"""What a backend computes, and the checks of that against transformers."""

from functools import cache

import pytest
import torch

from megatron_rl import Sample, SamplingParams
from megatron_rl.engine.capacity import Blocks
from megatron_rl.engine.sequences import Turn
from megatron_rl.samples import make_groups
from tests.support import batches, reference
from tests.support.backend import LAYOUTS, gradients, logits, open_backend, open_engine
from tests.support.ranks import on_ranks
from tests.support.steps import Experience, train_step
from tests.support.tiny import EOS, EOT

TOKENS = tuple(range(63, 10, -1))
SAMPLING = SamplingParams(max_new_tokens=20, temperature=0.6, top_p=0.8, seed=7)
GREEDY = SamplingParams(max_new_tokens=20, temperature=0)
FROZEN = ["--lr", 0, "--clip-grad", 0, "--rl-default-temperature", 0.6]


def two_turns(generator):
    """Returns samples in which given tokens, whose log-probs are NaN, lie between two turns."""
    turn, prompts = Turn(max_new_tokens=5, keeps_pages=True), batches.prompts()[::4] * 2
    with open_engine(generator, SAMPLING, Blocks(40, 40, 10)) as engine:
        sequences = [
            engine.submit(prompt.prompt_tokens, turn, sample_id=number, seed=3)
            for number, prompt in enumerate(prompts)
        ]
        while engine.has_work:
            engine.step()
        for sequence, given in zip(sequences, (20, 0, 1, 2), strict=True):
            engine.extend(sequence, range(5, 5 + given), turn)
        while engine.has_work:
            engine.step()
    return [
        Sample(
            prompt_tokens=prompt.prompt_tokens,
            response_tokens=tuple(sequence.response),
            rollout_log_probs=tuple(sequence.log_probs),
        )
        for prompt, sequence in zip(prompts, sequences, strict=True)
    ]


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
            "in_turns": two_turns(backend.generator),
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


def check_turns(seen, model):
    for sample in seen["in_turns"]:
        found, expected = (
            torch.tensor(sample.rollout_log_probs),
            reference.log_probs(model, sample, 0.6),
        )
        assert found[-1].isfinite() and (found - expected)[~found.isnan()].abs().max() < 1e-4


CHECKS = [check_logits, check_gradients, check_greedy, check_log_probs, check_turns]


def responses(samples):
    return [sample.response_tokens for sample in samples]
