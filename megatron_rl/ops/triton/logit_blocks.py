"""The softmax's share of the work on one block of logits [rows, width].

`columns` gives each row's target, and falls outside the block where another block holds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import LOWEST, ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch

_ELEMENTS_A_STEP = 4096


def summarise_logits(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    """Returns fp32 [rows, 3]: the block's log mass, its mean logit, and the target's logit or 0."""
    out, shape = logits.new_empty((len(logits), 3), dtype=torch.float32), _tile_shape(logits)
    tensors = (logits.contiguous(), columns.contiguous(), out)
    grid = (ceil_div(len(logits), shape["ROWS"]),)
    launch(_summarise_logits, grid, *tensors, *logits.shape, scale, **shape)
    return out


def differentiate_logits(logits: Tensor, columns: Tensor, terms: Tensor, scale: float) -> Tensor:
    """Overwrites contiguous logits with their gradient, and returns it.

    `terms` is fp32 [rows, 4]: over the whole vocabulary, the log of the mass and the mean logit;
    then the gradients of the target's log-probability and of the entropy.
    """
    logits, shape = logits.contiguous(), _tile_shape(logits)
    tensors = (logits, columns.contiguous(), terms.contiguous())
    grid = (ceil_div(len(logits), shape["ROWS"]), ceil_div(logits.shape[1], shape["STEP"]))
    launch(_differentiate_logits, grid, *tensors, *logits.shape, scale, **shape)
    return logits


def _tile_shape(logits: Tensor) -> dict[str, int]:
    step = min(max(16, power_of_two(logits.shape[1])), _ELEMENTS_A_STEP)
    return {"ROWS": _ELEMENTS_A_STEP // step, "STEP": step, "num_warps": 8}


@triton.jit(do_not_specialize=["count"])
def _summarise_logits(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists, starts = rows < count, logits + rows * width
    peak = tl.full([ROWS], LOWEST, tl.float32)
    mass, moment = tl.full([ROWS], 0, tl.float32), tl.full([ROWS], 0, tl.float32)
    for first in range(0, width, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        mask = exists[:, None] & (columns < width)
        z = tl.load(starts[:, None] + columns, mask, other=0.0).to(tl.float32) * scale
        candidates = tl.where(mask, z, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(candidates, 1))
        weights, decay = tl.exp(candidates - new_peak[:, None]), tl.exp(peak - new_peak)
        mass, moment = mass * decay + tl.sum(weights, 1), moment * decay + tl.sum(weights * z, 1)
        peak = new_peak
    target = tl.load(targets + rows, exists, other=-1)
    held = (target >= 0) & (target < width)
    target_logit = tl.load(starts + target, held, other=0.0).to(tl.float32) * scale
    tl.store(out + rows * 3, peak + tl.log(mass), exists)
    tl.store(out + rows * 3 + 1, moment / mass, exists)
    tl.store(out + rows * 3 + 2, target_logit, exists)


@triton.jit(do_not_specialize=["count"])
def _differentiate_logits(
    logits: tl.tensor,
    targets: tl.tensor,
    terms: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    exists = rows < count
    log_mass, mean = tl.load(terms + rows * 4, exists), tl.load(terms + rows * 4 + 1, exists)
    d_target = tl.load(terms + rows * 4 + 2, exists)
    d_entropy = tl.load(terms + rows * 4 + 3, exists)
    cells, mask = logits + rows * width + columns, exists & (columns < width)
    z = tl.load(cells, mask).to(tl.float32) * scale
    # d log p(t) / dz = onehot(t) - p, and d entropy / dz = -p (z - mean z).
    d_z = tl.exp(z - log_mass) * ((mean - z) * d_entropy - d_target)
    d_z += tl.where(columns == tl.load(targets + rows, exists), d_target, 0.0)
    tl.store(cells, d_z * scale, mask)
