"""The lowest logit that top-k and then top-p keep, found without sorting.

A float's bits map to an unsigned integer of the same order, here called its rank. Both filters ask
for the highest rank that has enough weight at or above it: k logits, or the share p of the mass.
A pass over a row weighs several thresholds at once, and so settles the next bits of the answer.

Each pass is a launch, so that a row is spread over many programs. A program leaves its chunk's
weights, and a second, small kernel adds them up in a fixed order and chooses the bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import LOWEST, ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch

_CHUNK = 2048
_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)


def sampling_floor(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Returns fp32 [rows] for logits [rows, width]. Logits that tie with the floor are kept.

    `top_k` is off unless positive, and `top_p` unless between 0 and 1. One of them must be on.
    """
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    top_k = min(top_k, logits.shape[1])
    floors = logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)
    if top_k > 0:
        floors = _search(logits, floors, floors, 0.0, top_k, 0.0)
    if 0 < top_p < 1:
        floors = _search(logits, floors, logits.amax(dim=1).float(), 1 / temperature, top_k, top_p)
    return floors


def _search(
    logits: Tensor, floors: Tensor, peaks: Tensor, scale: float, top_k: int, top_p: float
) -> Tensor:
    """Finds the k-th logit if `top_p` is 0. Otherwise finds the nucleus above `floors`."""
    rows, width = logits.shape
    chunk = min(_CHUNK, max(16, power_of_two(width)))
    chunks, tile_rows = ceil_div(width, chunk), max(1, 1024 // chunk)
    tiles, bits = ceil_div(rows, tile_rows), 16 if logits.dtype == torch.bfloat16 else 32
    weights = floors.new_empty((rows, chunks, _DIGITS.value))
    counts = floors.new_empty((rows, chunks))
    ranks = floors.new_zeros(rows, dtype=torch.int32)
    goals, found = floors.new_empty(rows), floors.new_empty(rows)
    for shift in range(32 - _DIGIT_BITS.value, 31 - bits, -_DIGIT_BITS.value):
        launch(
            _weigh_thresholds,
            (tiles, chunks),
            *(logits, logits.stride(0), floors, peaks, ranks, weights, counts),
            *(rows, width, shift, scale),
            BY_MASS=top_p > 0,
            ROWS=tile_rows,
            CHUNK=chunk,
        )
        launch(
            _choose_digit,
            (tiles,),
            *(weights, counts, floors, peaks, ranks, goals, found),
            *(rows, chunks, shift, scale, max(top_k, 0), top_p),
            BY_MASS=top_p > 0,
            ROWS=tile_rows,
            PADDED_CHUNKS=power_of_two(chunks),
        )
    return found


@triton.jit(do_not_specialize=["count", "shift"])
def _weigh_thresholds(
    logits: tl.tensor,
    row_stride: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    ranks: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Weighs the chunk's logits at or above each rank that the next digit could give."""
    rows, chunk = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    exists, entries = rows < count, rows * tl.num_programs(1) + chunk
    mask = exists[:, None] & (columns < width)
    cells = logits + rows[:, None] * row_stride + columns
    values = tl.load(cells, mask, other=float("-inf")).to(tl.float32)
    if BY_MASS:
        # The logits that tie with the k-th are left to `_choose_digit`, which counts just enough.
        above = values > tl.load(floors + rows, exists)[:, None]
        peak = tl.maximum(tl.load(peaks + rows, exists), LOWEST)[:, None]
        weight = tl.where(above, tl.exp((values - peak) * scale), 0.0)
        tl.store(counts + entries, tl.sum(above.to(tl.float32), 1), exists)
    else:
        weight = mask.to(tl.float32)

    bits = values.to(tl.int32, bitcast=True)
    rank = (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32)
    settled = tl.load(ranks + rows, exists).to(tl.uint32)
    digits = tl.arange(0, _DIGITS).to(tl.uint32)
    thresholds = settled[:, None] | (digits << shift.to(tl.uint32))[None, :]
    reached = rank[:, None, :] >= thresholds[:, :, None]
    sums = tl.sum(tl.where(reached, weight[:, None, :], 0.0), 2)
    tl.store(weights + entries[:, None] * _DIGITS + digits[None, :], sums, exists[:, None])


@triton.jit(do_not_specialize=["count", "chunks", "shift", "top_k"])
def _choose_digit(
    weights: tl.tensor,
    counts: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    ranks: tl.tensor,
    goals: tl.tensor,
    found: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    BY_MASS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
) -> None:
    """Appends the highest digit that has enough weight to `ranks`, and decodes it into `found`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    numbers, digits = tl.arange(0, PADDED_CHUNKS)[None, :], tl.arange(0, _DIGITS)[None, :]
    exists, entries = rows < count, rows[:, None] * chunks + numbers
    filled = exists[:, None] & (numbers < chunks)
    cells = weights + entries[:, :, None] * _DIGITS + digits[:, None, :]
    sums = tl.sum(tl.load(cells, filled[:, :, None], other=0.0), 1)
    floor = tl.load(floors + rows, exists)
    if not BY_MASS:
        goal = tl.full([ROWS], 0, tl.float32) + top_k
    elif shift + _DIGIT_BITS < 32:
        goal = tl.load(goals + rows, exists)
    else:
        # In the first pass, the lowest threshold admits every logit above the floor.
        ties = tl.maximum(top_k - tl.sum(tl.load(counts + entries, filled, other=0.0), 1), 0.0)
        peak = tl.maximum(tl.load(peaks + rows, exists), LOWEST)
        goal = top_p * (tl.max(sums, 1) + ties * tl.exp((floor - peak) * scale))
        tl.store(goals + rows, goal, exists)

    digit = tl.max(tl.where((sums >= goal[:, None]) & (sums > 0), digits, 0), 1)
    rank = tl.load(ranks + rows, exists) | (digit << shift)
    tl.debug_barrier()  # Every warp must read the old rank before one of them replaces it.
    tl.store(ranks + rows, rank, exists)
    # The bits that are not settled are zeros in the float, as all of bf16's lower half is.
    value = (tl.where(rank < 0, rank ^ -(2**31), ~rank) >> shift << shift).to(
        tl.float32, bitcast=True
    )
    # The rank stays zero, which decodes as NaN, if the nucleus needs logits that tie with the k-th.
    tl.store(found + rows, tl.where(value > floor, value, floor), exists)
