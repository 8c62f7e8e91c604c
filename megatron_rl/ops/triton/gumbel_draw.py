"""Keyed Gumbel-max over one shard of the vocabulary, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import LOWEST, ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch

_CHUNK = 2048
_NO_COLUMN = tl.constexpr(2**30)


def gumbel_draw(
    logits: Tensor, keys: Tensor, cutoffs: Tensor, first_id: int, temperature: float
) -> Tensor:
    """Returns fp32 [rows, 4]: the best score, its token, its scaled logit and the log normaliser.

    `logits` is [rows, width] for the ids from `first_id` on, and `keys` is int32 [rows, 2]. A
    logit below its row's cutoff cannot win, but counts in the normaliser. Temperature 0 takes
    the largest logit, unscaled.
    """
    (rows, width), scale = logits.shape, 1 / (temperature or 1)
    chunk = min(_CHUNK, max(16, power_of_two(width)))
    chunks, tile_rows = ceil_div(width, chunk), _CHUNK // chunk
    draws = logits.new_empty((rows, chunks, 4), dtype=torch.float32)
    launch(
        _draw_from_chunks,
        (ceil_div(rows, tile_rows), chunks),
        *(logits, logits.stride(0), keys, cutoffs.float().contiguous(), draws),
        *(rows, width, first_id, scale),
        NOISY=temperature > 0,
        ROWS=tile_rows,
        CHUNK=chunk,
    )
    if chunks == 1:
        return draws[:, 0]
    best = draws.new_empty((rows, 4))
    launch(_merge_draws, (rows,), draws, best, chunks, PADDED_CHUNKS=power_of_two(chunks))
    return best


@triton.jit(do_not_specialize=["count", "first_id"])
def _draw_from_chunks(
    logits: tl.tensor,
    row_stride: tl.tensor,
    keys: tl.tensor,
    cutoffs: tl.tensor,
    draws: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    scale: tl.tensor,
    NOISY: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    rows, chunk = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    exists, starts = rows < count, logits + rows * row_stride
    mask = exists[:, None] & (columns < width)
    raw = tl.load(starts[:, None] + columns, mask, other=float("-inf")).to(tl.float32)
    scaled = raw * scale
    # A NaN logit never wins, so that the token is in range. It shows in the normaliser.
    scores = tl.where(raw >= tl.load(cutoffs + rows, exists)[:, None], scaled, float("-inf"))
    if NOISY:
        first_key = tl.load(keys + rows * 2, exists).to(tl.uint32)[:, None]
        second_key = tl.load(keys + rows * 2 + 1, exists).to(tl.uint32)[:, None]
        ids = (first_id + columns).to(tl.uint32)
        scores += _gumbel(_scramble(_scramble(ids ^ first_key) + second_key))

    score = tl.max(scores, 1)
    column = tl.min(tl.where(scores == score[:, None], columns, _NO_COLUMN), 1)
    draw = draws + (rows * tl.num_programs(1) + chunk) * 4
    tl.store(draw, score, exists)
    tl.store(draw + 1, (first_id + column).to(tl.float32), exists)
    tl.store(draw + 2, tl.load(starts + column, exists).to(tl.float32) * scale, exists)
    peak = tl.maximum(tl.max(scaled, 1), LOWEST)
    tl.store(draw + 3, peak + tl.log(tl.sum(tl.exp(scaled - peak[:, None]), 1)), exists)


@triton.jit
def _merge_draws(
    draws: tl.tensor, best: tl.tensor, chunks: tl.tensor, PADDED_CHUNKS: tl.constexpr
) -> None:
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    start, fields = draws + row * chunks * 4, tl.arange(0, 4)
    scores = tl.load(start + numbers * 4, numbers < chunks, other=float("-inf"))
    log_masses = tl.load(start + numbers * 4 + 3, numbers < chunks, other=float("-inf"))
    winner = tl.min(tl.where(scores == tl.max(scores), numbers, _NO_COLUMN))
    peak = tl.maximum(tl.max(log_masses), LOWEST)
    log_mass = peak + tl.log(tl.sum(tl.exp(log_masses - peak)))
    draw = tl.load(start + winner * 4 + fields)
    tl.store(best + row * 4 + fields, tl.where(fields == 3, log_mass, draw))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """Applies Wellons' lowbias32 hash to uint32."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    """Returns -log(-log(1 - u)), for the uniform u that the upper 31 bits give."""
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Small uniforms make the winning noise, and 1 - u would round them away. Since the rounding
    # error e is known exactly, -log(1 - u) is -log(rounded) + e / rounded, to first order in e.
    rounded = 1 - uniform
    error = uniform - (1 - rounded)
    return -tl.log(error / rounded - tl.log(rounded))
