"""The one place that starts a Triton kernel."""

from functools import partial
from typing import Any

import numpy as np
import triton

from megatron_rl.ops.native import run_as_one_call

INTERPRETED = bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Runs `kernel` over `grid`, as one call that a tape can repeat. An empty grid does nothing."""
    if 0 in grid:
        return
    # Fused multiply-adds stop being the default in Triton 3.10.
    call = partial(kernel[grid], *args, enable_fp_fusion=True, **constants)
    run_as_one_call(partial(_without_warnings, call) if INTERPRETED else call)


def compute_capability() -> int | None:
    """Returns 90 for an H100, and None in the interpreter."""
    return None if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def has_warp_groups() -> bool:
    """Says whether the GPU multiplies straight from shared memory, as an H100 or a B200 does."""
    capability = compute_capability()
    return capability is None or capability // 10 in (9, 10)


def _without_warnings(call: partial[Any]) -> None:
    # The interpreter computes with numpy, which warns of the infinities in masked lanes.
    with np.errstate(all="ignore"):
        call()
