"""A default run on a card, with real heads and vocabularies and contexts of several splits.

bf16 cannot give transformers' numbers in fp32, so it is held to transformers' own error in bf16.
"""

import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_models import write_random_model
from megatron_rl import load_rollouts, train
from megatron_rl.rewards.graders import GRADERS, Grader
from tests.support import reference
from tests.support.ranks import on_ranks
from tests.support.runs import coin

pytestmark = [pytest.mark.megatron, pytest.mark.gpu, pytest.mark.card, pytest.mark.slow]

PROMPT_LENGTHS, GROUP, RESPONSE = (37, 300, 700), 6, 600


def write_model(folder, shape):
    """The weights are large enough for attention to matter, and a recurrent state fades slowly."""
    write_random_model(folder, RESPONSE // 2, shape, num_hidden_layers=4, initializer_range=0.04)
    weights = load_file(path := folder / "model.safetensors")
    slower = {name: rate - 6 for name, rate in weights.items() if name.endswith("A_log")}
    save_file(weights | slower, path, {"format": "pt"})


def run(model, recording):
    """Returns the metrics that must repeat, and the samples, of each step."""
    rng = random.Random(0)
    texts = (" ".join(f"w{rng.randrange(3, 40000)}" for _ in range(n)) for n in PROMPT_LENGTHS)
    GRADERS["exact"] = Grader("exact", coin)
    result = train(
        hf_checkpoint=model,
        prompt_data=[{"prompt": text, "label": "-"} for text in texts],
        rm_type="exact",
        grpo_prompts_per_step=len(PROMPT_LENGTHS),
        grpo_group_size=GROUP,
        rollout_max_response_len=RESPONSE,
        train_iters=2,
        lr=1e-4,
        save_debug_rollout_data=f"{recording}/{{rollout_id}}.pt",
    )
    names = ("actor/grad_norm", "actor/rollout_logprob_diff")
    return [
        (*(row[name] for name in names), load_rollouts(recording / f"{step}.pt")[0])
        for step, row in enumerate(result.metrics)
    ]


def by_transformers(folder, samples):
    """The log-probabilities in fp32, in bf16 and with a planted fault, and the gradient's norm."""
    torch.set_default_device("cuda")
    rewards = torch.tensor([sample.reward for sample in samples]).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    pairs = zip(samples, advantages.flatten().tolist(), strict=True)
    experiences = [SimpleNamespace(sample=s, advantage=a) for s, a in pairs]
    exact, rounded = (reference.load(folder, t).cuda() for t in (torch.float32, torch.bfloat16))
    reference.loss(exact, experiences).backward()
    norm = torch.stack([weight.grad.norm() for weight in exact.parameters()]).norm().item()

    @torch.no_grad()
    def log_probs(model):
        return torch.cat([reference.log_probs(model, sample) for sample in samples]).cpu()

    found = log_probs(exact), log_probs(rounded)
    exact.model.rotary_emb.inv_freq.mul_(0.5)
    for name, weight in exact.state_dict().items():
        if name.endswith("A_log"):  # Few of a hybrid's dimensions are turned.
            weight.add_(0.5)
    return *found, log_probs(exact), norm


@pytest.mark.parametrize("shape", ["Qwen3-1.7B", "hybrid", "latent"])
def test_a_default_run_agrees_with_transformers_and_repeats(tmp_path, shape):
    model = tmp_path / "model"
    on_ranks(1, write_model, model, shape, device="cuda")
    steps = on_ranks(1, run, model, tmp_path / "first", device="cuda")
    our_norm, gap_to_trainer, samples = steps[0]
    exact, rounded, faulty, norm = on_ranks(1, by_transformers, model, samples, device="cuda")
    ours = torch.tensor([value for sample in samples for value in sample.rollout_log_probs])
    error, peers, planted = ((found - exact).abs().mean() for found in (ours, rounded, faulty))
    print(f"{shape}: {error=:.4f} {peers=:.4f} {planted=:.4f} {gap_to_trainer=:.4f}")
    print(f"{len(ours)} tokens: {our_norm=:.4f} {norm=:.4f}")
    assert error < 1.5 * peers < planted
    assert gap_to_trainer < 2 * peers
    assert our_norm == pytest.approx(norm, rel=0.02)
    assert on_ranks(1, run, model, tmp_path / "second", device="cuda") == steps
