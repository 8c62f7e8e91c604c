"""Keyed sampling over a vocabulary that is split across ranks.

A token's noise depends on the seed, the sample's id, the position in the response and the
token's id, and on nothing else: not the batch, the layout or what was sampled before.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.keys import derive_seed, mix
from megatron_rl.ops.gumbel_draw import LOG_NORMALISER, LOGIT, SCORE, TOKEN, gumbel_draw
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.ops.nucleus_floor import nucleus_floor
from megatron_rl.runtime.ranks import stack_over
from megatron_rl.samples import SamplingParams


def noise_keys(seed: int, sample_ids: ArrayLike, positions: ArrayLike) -> Tensor:
    """int32 [rows, 2]."""
    keys = mix(mix(derive_seed(seed, "sampling"), sample_ids), positions)
    return torch.from_numpy(keys.astype("<u8").view("<i4").astype(np.int32).reshape(-1, 2))


def sample(logits: Tensor, keys: Tensor, shard: VocabShard, params: SamplingParams) -> Tensor:
    """fp32 [rows, 2]: each row's token, and its log-probability before top-p and top-k."""
    cutoffs = _cutoffs(logits, shard, params)
    local = gumbel_draw(logits[:, : shard.size], keys, cutoffs, shard.first_id, params.temperature)
    draws = stack_over(shard.group, local)
    winner = draws[:, :, SCORE].argmax(dim=0)
    best = draws[winner, torch.arange(len(winner), device=winner.device)]
    log_prob = best[:, LOGIT] - draws[:, :, LOG_NORMALISER].logsumexp(dim=0)
    return torch.stack([best[:, TOKEN], log_prob], dim=1)


def _cutoffs(logits: Tensor, shard: VocabShard, params: SamplingParams) -> Tensor:
    """The lowest logit of each row that top-k, and then top-p, keep. Ties with it are kept."""
    uses_top_k, uses_top_p = params.top_k > 0, 0 < params.top_p < 1
    if params.temperature == 0 or not (uses_top_k or uses_top_p):
        return logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)

    padding = logits.shape[1] - shard.size
    pool = pad(logits[:, : shard.size].float(), (0, padding), value=-torch.inf)
    if uses_top_k:
        pool = _largest(pool, params.top_k)
    pool = stack_over(shard.group, pool).transpose(0, 1).flatten(1)
    if uses_top_k:
        pool = _largest(pool, params.top_k)
    return nucleus_floor(pool, params.temperature, params.top_p) if uses_top_p else pool[:, -1]


def _largest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, values.shape[1]), dim=1).values
