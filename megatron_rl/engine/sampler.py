"""Keyed sampling over a vocabulary that is split across ranks.

A token's noise depends on the seed, the sample's id, the place in the whole response and the
token's id, and on nothing else: not the batch, the layout or what was sampled before.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.config.spec import TopTokens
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
    top_tokens,
)
from megatron_rl.record import FAR, KEPT_FLOOR, KEPT_LOG_MASS, TOP_LOG_PROBS, TOP_TOKENS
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


def draw_width(params: SamplingParams, top: TopTokens | None) -> int:
    """Returns the numbers in a row of `sample`. An evaluation may have nothing to list."""
    is_listed = top and (params.truncates or (top.with_log_probs and not params.is_greedy))
    return 2 + (2 + top.most * (1 + top.with_log_probs) if top and is_listed else 0)


def listed_columns(
    rows: Sequence[np.ndarray], params: SamplingParams, top: TopTokens | None
) -> dict[str, np.ndarray]:
    """Turns what follows the first two numbers of a turn's draws into its record's columns."""
    if not top or not (width := draw_width(params, top) - 2):
        return {}
    table = np.array(rows, np.float32).reshape(-1, width)
    columns: dict[str, np.ndarray] = {TOP_TOKENS: table[:, 2 : 2 + top.most].astype(np.int32)}
    if params.truncates:
        columns |= {KEPT_LOG_MASS: table[:, 0].copy(), KEPT_FLOOR: table[:, 1].copy()}
    return columns | (
        {TOP_LOG_PROBS: table[:, 2 + top.most :].copy()} if top.with_log_probs else {}
    )


def sample(
    logits: Tensor,
    keys: Tensor,
    shard: VocabShard,
    params: SamplingParams,
    top: TopTokens | None = None,
) -> Tensor:
    """Returns fp32 rows: the token, its log-probability before top-p and top-k, and any list."""
    logits = shard.without_banned(logits, shard.first_id, -math.inf)
    cutoffs = _cutoffs(logits, shard, params)
    local = gumbel_draw(logits[:, : shard.size], keys, cutoffs, shard.first_id, params.temperature)
    draws = stack_over(shard.group, local)
    winner = draws[:, :, SCORE].argmax(dim=0)
    best = draws[winner, torch.arange(len(winner), device=winner.device)]
    by_shard = draws[:, :, LOG_NORMALISER]
    peak = by_shard.amax(dim=0)
    log_normaliser = peak + sum_in_pairs((by_shard - peak).exp()).log()
    drawn = torch.stack([best[:, TOKEN], best[:, LOGIT] - log_normaliser], dim=1)
    if not top or draw_width(params, top) == 2:
        return drawn
    listed = _listed(logits, cutoffs, log_normaliser, shard, params.temperature, top)
    return torch.column_stack([drawn, *listed])


def _listed(
    logits: Tensor,
    cutoffs: Tensor,
    log_normaliser: Tensor,
    shard: VocabShard,
    temperature: float,
    top: TopTokens,
) -> list[Tensor]:
    count = top.most + 1  # One more tells whether the list is complete.
    own = top_tokens(logits[:, : shard.size], cutoffs, count, temperature)
    own[:, 2 : 2 + count] += shard.first_id
    masses, dropped, ids, values = stack_over(shard.group, own).split([1, 1, count, count], dim=2)
    ids, values = (part.transpose(0, 1).flatten(1) for part in (ids, values))
    values, order = values.sort(dim=1, descending=True, stable=True)
    is_kept = values[:, :count] > -torch.inf
    log_mass = sum_in_pairs((masses[:, :, 0] - log_normaliser).exp()).log()
    # Halfway to the next logit, so that the trainer's rounding moves no token across.
    floors = ((cutoffs + dropped.amax(dim=0)[:, 0]) / 2).clamp(min=-FAR).where(is_kept[:, -1], FAR)
    ids, is_kept = ids.gather(1, order[:, : top.most]), is_kept[:, :-1]
    listed = [log_mass, floors, ids.where(is_kept, -1)]
    if top.with_log_probs:
        log_probs = values[:, : top.most] * (1 / temperature) - log_normaliser[:, None]
        listed.append(log_probs.where(is_kept, 0))
    return listed


def _cutoffs(logits: Tensor, shard: VocabShard, params: SamplingParams) -> Tensor:
    """The lowest logit of each row that top-k, and then top-p, keep. Ties with it are kept."""
    if params.temperature == 0 or not (params.top_k > 0 or 0 < params.top_p < 1):
        return logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)

    pool = logits[:, : shard.size]
    if shard.group is not None and shard.group.size() > 1:
        pool = largest(pad(pool, (0, logits.shape[1] - shard.size), value=-torch.inf), params.top_k)
        pool = stack_over(shard.group, pool).transpose(0, 1).flatten(1)
    return sampling_floor(pool, params.temperature, params.top_k, params.top_p)
