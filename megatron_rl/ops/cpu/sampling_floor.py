"""The lowest logit that top-k and top-p keep. Sorting a vocabulary would take most of a step."""

from torch import Tensor

from megatron_rl.ops.native import launch
from megatron_rl.ops.sampling_floor import largest


def sampling_floor(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    pool = largest(logits, top_k).float().contiguous()
    if not 0 < top_p < 1:
        return pool[:, -1]
    floors = pool.new_empty(len(pool))
    launch("nucleus_floor", pool, floors, *pool.shape, 1 / temperature, top_p)
    return floors
