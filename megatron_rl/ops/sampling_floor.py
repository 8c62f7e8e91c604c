"""The lowest logit of each row that top-k, and then top-p, keep."""

from torch import Tensor

from megatron_rl.ops.selector import kernels_for


def sampling_floor(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Returns fp32 [rows]. At least one of the two filters must be on."""
    kernels = kernels_for("sampling_floor", logits)
    if kernels is None or logits.stride(1) != 1:
        return sampling_floor_reference(logits, temperature, top_k, top_p)
    return kernels.sampling_floor(logits, temperature, top_k, top_p)


def sampling_floor_reference(
    logits: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    ranked = largest(logits, top_k).float().sort(dim=1, descending=True).values
    if not 0 < top_p < 1:
        return ranked[:, -1]
    # Summed as integers, since torch documents no deterministic `cumsum` of floats on a GPU.
    mass = ((ranked / temperature).softmax(dim=1) * 2.0**60).long().cumsum(dim=1) * 2.0**-60
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return ranked.gather(1, last)[:, 0]


def largest(logits: Tensor, top_k: int) -> Tensor:
    """Returns each row's `top_k` largest in falling order, or all logits if top-k is off."""
    return logits.topk(min(top_k, logits.shape[1]), dim=1).values if top_k > 0 else logits
