"""PPO on transformers' models, one token at a time, sharing no code with the package."""

import random
from collections import namedtuple

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from megatron_rl import Sample
from megatron_rl.record import Record
from tests.support import batches, reference
from tests.support.runs import read_weights
from tests.support.steps import Experience, as_record
from tests.support.stored import restored

Token = namedtuple("Token", "turn log_prob reference value")
TEMPERATURE, GAMMA, LAMBDA, KL, CLIP = 0.7, 0.9, 0.8, 0.3, 0.2
FLAGS = [
    *("--advantage-estimator=ppo", f"--gamma={GAMMA}", f"--lambd={LAMBDA}", f"--kl-coef={KL}"),
    *("--normalize-advantages", f"--rollout-temperature={TEMPERATURE}"),
    *("--rollout-max-response-len=13", "--lr=0", "--clip-grad=0"),
]


def save_critic(base, folder):
    """The base's layers under a random head, as a classifier of tokens stores them."""
    tensors = {name: own for name, own in read_weights(base).items() if name != "lm_head.weight"}
    rng, width = torch.Generator().manual_seed(0), len(tensors["model.norm.weight"])
    head = {"score.weight": 0.15 * torch.randn(1, width, generator=rng)}
    head["score.bias"] = torch.tensor([0.3])
    kinds = ["TinyForTokenClassification"]
    return restored(base, folder, tensors | head, architectures=kinds, id2label={0: "value"})


def earlier_values(values):
    """Stands for the critic before the step, so that some values are clipped and some are not."""
    return 0.7 * values + 0.1


def episodes():
    """Kind A, whose advantages serve as rewards, and two episodes that fork.

    In the first, the agent goes back to its first segment. The second has no record of its turns.
    """
    rng = random.Random(2)

    def words(count):
        return tuple(rng.randrange(3, 64) for _ in range(count))

    def segment(prompt, turns, *, is_numbered=True):
        mask = tuple(int(turn >= 0) for turn in turns)
        own = Record.of(
            Sample(prompt_tokens=prompt, response_tokens=words(len(mask)), loss_mask=mask)
        )
        return own.with_columns(turns=np.array(turns).clip(0)) if is_numbered else own

    start = words(36)
    returning = [
        segment((60, *start), [0, 0, -1, -1, 2, 2, 2, -1]),
        segment((5, *start), [1, 1, 1]),
    ]
    plain = [segment((*start, n), [0, -1, 0], is_numbered=False) for n in (50, 9, 30)]
    forked = [Experience(Record.of_segments(own), r) for own, r in ((returning, 1), (plain, -0.5))]
    return [*batches.experiences(), *forked]


def gradients(policy, initial, critic, head, experiences, mode):
    """Returns the policy's and the critic's. `head` has the critic's two further tensors."""
    head = {name: own.clone().requires_grad_() for name, own in head.items()}
    policy.zero_grad(), critic.zero_grad()
    found = [(_tokens(policy, initial, critic, head, one), one.advantage) for one in experiences]
    rows = [(tokens, *_estimates(tokens, reward)) for tokens, reward in found if tokens]
    everything = torch.tensor([value for _, advantages, _ in rows for value in advantages])
    mean, scale = everything.mean(), (everything.var() + 1e-8).sqrt()
    total = 0
    for tokens, advantages, targets in rows:
        divisor = {
            "token-mean": len(everything),
            "seq-mean-token-mean": len(tokens) * len(rows),
            "seq-mean-token-sum-norm": 13 * len(rows),
        }[mode]
        for token, advantage, target in zip(tokens, advantages, targets, strict=True):
            old = earlier_values(token.value.detach())
            near = old + (token.value - old).clamp(-CLIP, CLIP)
            value_loss = max((token.value - target) ** 2, (near - target) ** 2) / 2
            total = total + (value_loss - (advantage - mean) / scale * token.log_prob) / divisor
    total.backward()
    return _gradients_of(policy), _gradients_of(critic) | {n: t.grad for n, t in head.items()}


def _tokens(policy, initial, critic, head, experience):
    tokens = []
    for number, record in enumerate(as_record(experience.sample).segments()):
        sample, turns = record.sample(), record.columns.get("turns")
        ours, theirs = (reference.log_probs(m, sample, TEMPERATURE) for m in (policy, initial))
        hidden = critic.base_model(torch.tensor([record.tokens.tolist()])).last_hidden_state[0]
        values = (
            hidden[len(sample.prompt_tokens) - 1 :] @ head["score.weight"][0]
            + head["score.bias"][0]
        )
        for n in range(len(sample.response_tokens)):
            if sample.loss_mask is None or sample.loss_mask[n]:
                turn = number if turns is None else turns[n]
                tokens.append(Token(turn, ours[n], theirs[n], values[n]))
    return sorted(tokens, key=lambda token: token.turn)


@torch.no_grad()
def _estimates(tokens, reward):
    advantages, targets, advantage, following = [], [], 0.0, 0.0
    for token in reversed(tokens):
        value = float(earlier_values(token.value))
        own = -KL * float(token.log_prob - token.reference) + (0 if advantages else reward)
        advantage = own + GAMMA * following - value + GAMMA * LAMBDA * advantage
        advantages.insert(0, advantage)
        targets.insert(0, advantage + value)
        following = value
    return advantages, targets


def _gradients_of(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return revert_weight_conversion(model, found)
