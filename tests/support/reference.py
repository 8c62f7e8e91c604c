"""GRPO on a transformers model, one sample at a time, sharing no code with the package."""

from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


def load(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    if model.config.model_type == "gpt_oss":  # transformers 5.17 always clamps at 7.
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)
    return model


def response_distributions(model, sample, temperature=1.0):
    tokens = torch.tensor([[*sample.prompt_tokens, *sample.response_tokens]])
    logits = model(tokens).logits[0, len(sample.prompt_tokens) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)


def log_probs(model, sample, temperature=1.0, ends=()):
    rows = response_distributions(model, sample, temperature)
    if ends:
        rows = rows.clone()
        rows[:, ends] = rows[:, ends].logsumexp(-1, keepdim=True)
    return rows[torch.arange(len(rows)), list(sample.response_tokens)]


def objective(new, before, advantage, policy, dual=None):
    """Of one response's tokens, as the papers write it."""
    ratio = (new - before).exp()
    if policy == "cispo":
        return ratio.clamp(0.8, 1.2).detach() * advantage * new
    if policy == "gspo":
        ratio = (ratio.prod() ** (1 / max(len(new), 1))).expand(len(new))
    value = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return value.clamp(min=dual * advantage) if dual and advantage < 0 else value


def loss(
    model, experiences, *, mode="token-mean", temperature=1.0, old=None, initial=None, **terms
):
    """`old` and `initial` are models. `terms`: policy, dual, cap, beta, entropy, max_len, and
    a teacher with its coef and the `ends` that count as one token.
    """
    episodes = defaultdict(list)
    for place, sample, advantage in _segments(experiences):
        mask = torch.tensor(sample.loss_mask or [1] * len(sample.response_tokens)).bool()
        new = log_probs(model, sample, temperature)[mask]
        before = log_probs(old or model, sample, temperature)[mask].detach()
        if "teacher" in terms:
            ours, theirs = (
                log_probs(one, sample, temperature, terms.get("ends", ()))[mask].detach()
                for one in (old or model, terms["teacher"])
            )
            advantage = advantage - terms["coef"] * (ours - theirs)
        row = -objective(new, before, advantage, terms.get("policy", "ppo"), terms.get("dual"))
        if "cap" in terms:
            behaviour = torch.tensor(sample.rollout_log_probs)[mask]
            row = row * (before - behaviour).exp().clamp(max=terms["cap"])
        if "beta" in terms:
            gap = log_probs(initial, sample, temperature)[mask].detach() - new
            row = row + terms["beta"] * (gap.exp() - gap - 1)
        if "entropy" in terms:
            whole = response_distributions(model, sample, temperature)[mask]
            row = row + terms["entropy"] * (whole.exp() * whole).sum(-1)
        if mask.any():
            episodes[place].append(row)
    rows = list(map(torch.cat, episodes.values()))
    if mode == "token-mean":
        return torch.cat(rows).mean()
    if mode == "seq-mean-token-mean":
        return torch.stack([row.mean() for row in rows]).mean()
    return torch.stack([row.sum() / terms["max_len"] for row in rows]).mean()


def _segments(experiences):
    for place, experience in enumerate(experiences):
        whole = experience.sample
        for sample in whole.samples() if hasattr(whole, "later") else [whole]:
            yield place, sample, experience.advantage


def gradients(model, experiences, **options):
    model.zero_grad()
    loss(model, experiences, **options).backward()
    found = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    return revert_weight_conversion(model, found)  # Experts are stored one by one.


def adamw(model, lr, weight_decay=0.01):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, eps=1e-4, weight_decay=weight_decay)


def relative_error(actual, expected):
    """Of the worst tensor. One whose true gradient is 0, as a key's bias, is judged by the rest."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(tensor.norm() for tensor in expected.values())
    return _worst(
        float((actual[name].float() - tensor).norm() / tensor.norm().clamp(min=floor))
        for name, tensor in expected.items()
    )


def largest_difference(actual, expected):
    assert actual.keys() == expected.keys()
    return _worst((actual[name] - tensor).abs().max().item() for name, tensor in expected.items())


def _worst(errors):
    """Python's max() would pass over a NaN."""
    return torch.tensor(list(errors)).max().item()
