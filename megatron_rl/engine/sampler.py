"""Keyed sampling over a vocabulary that is split across ranks.

A token's noise depends on the seed, the sample's id, the place in the whole response and the
token's id, and on nothing else: not the batch, the layout or what was sampled before.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.errors import RunError
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.ops.sampling import (
    LOG_NORMALISER,
    LOGIT,
    SCORE,
    TOKEN,
    gumbel_draw,
    largest,
    sampling_floor,
)
from megatron_rl.runtime.ranks import stack_over, sum_in_pairs
from megatron_rl.samples import SamplingParams
from megatron_rl.util.keys import derive_seed, mix


def noise_stream(seed: int, sample_id: int) -> int:
    return int(mix(derive_seed(seed, "sampling"), [sample_id])[0])


def keys_at(streams: ArrayLike, places: ArrayLike) -> np.ndarray:
    """Returns int32 [rows, 2]: each stream's key at a place in its response."""
    return mix(streams, places).astype("<u8").view("<i4").reshape(-1, 2)


def check_finite(log_prob: float, sample_id: int) -> None:
    if not math.isfinite(log_prob):
        raise RunError(
            f"the logits of sample {sample_id} are not finite; the weights are damaged, or "
            "training has diverged (lower --lr)"
        )


def sample(logits: Tensor, keys: Tensor, shard: VocabShard, params: SamplingParams) -> Tensor:
    """fp32 [rows, 2]: each row's token, and its log-probability before top-p and top-k."""
    cutoffs = _cutoffs(logits, shard, params)
    local = gumbel_draw(logits[:, : shard.size], keys, cutoffs, shard.first_id, params.temperature)
    draws = stack_over(shard.group, local)
    winner = draws[:, :, SCORE].argmax(dim=0)
    best = draws[winner, torch.arange(len(winner), device=winner.device)]
    by_shard = draws[:, :, LOG_NORMALISER]
    peak = by_shard.amax(dim=0)
    log_normaliser = peak + sum_in_pairs((by_shard - peak).exp()).log()
    return torch.stack([best[:, TOKEN], best[:, LOGIT] - log_normaliser], dim=1)


def _cutoffs(logits: Tensor, shard: VocabShard, params: SamplingParams) -> Tensor:
    """The lowest logit of each row that top-k, and then top-p, keep. Ties with it are kept."""
    if params.temperature == 0 or not (params.top_k > 0 or 0 < params.top_p < 1):
        return logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)

    pool = logits[:, : shard.size]
    if shard.group is not None and shard.group.size() > 1:
        pool = largest(pad(pool, (0, logits.shape[1] - shard.size), value=-torch.inf), params.top_k)
        pool = stack_over(shard.group, pool).transpose(0, 1).flatten(1)
    return sampling_floor(pool, params.temperature, params.top_k, params.top_p)
