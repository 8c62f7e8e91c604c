"""The lowest logit of each row that top-p keeps."""

from torch import Tensor

from megatron_rl.ops.native import has_kernels, launch


def nucleus_floor(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """From fp32 [rows, width]. On a CPU, sorting a whole vocabulary would take most of a step."""
    if not has_kernels(logits):
        return nucleus_floor_reference(logits, temperature, top_p)
    floors = logits.new_empty(len(logits))
    launch("nucleus_floor", logits.contiguous(), floors, *logits.shape, 1 / temperature, top_p)
    return floors


def nucleus_floor_reference(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    ranked = logits.sort(dim=1, descending=True).values
    mass = (ranked / temperature).softmax(dim=1).cumsum(dim=1)
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp(max=logits.shape[1] - 1)
    return ranked.gather(1, last)[:, 0]
