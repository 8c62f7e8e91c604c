"""The learning rates of Megatron's scheduler, which this backend must not import."""

import math

from megatron_rl.config import OptimizerSettings


def learning_rate(settings: OptimizerSettings, steps_done: int, run_steps: int) -> float:
    peak, floor, warmup = settings.lr, settings.min_lr, settings.lr_warmup_iters
    end = settings.lr_decay_iters or run_steps
    if warmup and steps_done <= warmup:
        return settings.lr_warmup_init + (peak - settings.lr_warmup_init) * steps_done / warmup
    if settings.lr_decay_style == "constant":
        return peak
    if steps_done > end:
        return floor
    if settings.lr_decay_style == "inverse-square-root":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(steps_done, 1)))
    progress = (steps_done - warmup) / (end - warmup)
    is_linear = settings.lr_decay_style == "linear"
    left = 1 - progress if is_linear else (1 + math.cos(math.pi * progress)) / 2
    return floor + left * (peak - floor)
