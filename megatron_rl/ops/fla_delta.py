"""The chunked gated delta rule by the Triton kernels of flash-linear-attention (fla)."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.ops.chunked_delta import RuleInputs
from megatron_rl.ops.invariant_linear import is_batch_invariant
from megatron_rl.ops.selector import best_implementation
from megatron_rl.util.text import excerpt

_OLDEST = (0, 6, 2)
_INSTALL = "pip install 'megatron-rl[fla]'"


def fla_problem(device: torch.device, dtype: torch.dtype) -> str:
    """Returns why fla does not run here, if it does not. A broken installation is an error."""
    if device.type != "cuda":
        return "fla needs a GPU"
    if torch.are_deterministic_algorithms_enabled() or is_batch_invariant():
        return "fla picks its kernels by timing, so it needs --no-deterministic-mode"
    return _problem_on_gpu(device, dtype)


@cache
def _problem_on_gpu(device: torch.device, dtype: torch.dtype) -> str:
    if problem := best_implementation(device)[1]:
        return problem
    if dtype != torch.bfloat16:
        return "fla is used in bf16 only, since its products round fp32 to tf32"
    if find_spec("fla") is None:
        return f"fla is not installed; {_INSTALL}"
    load_kernel()
    return ""


@cache
def load_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    advice = f"{_INSTALL}, or uninstall fla-core to use the slower rule in torch"
    try:
        from fla import __version__ as version
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except Exception as error:
        cause = excerpt(repr(error), 200)
        raise InputError(f"fla is installed but fails at import ({cause}); {advice}") from error
    # An old release takes any keyword in silence, and may not share key heads among value heads.
    if tuple(int(part) for part in version.split(".")[:3] if part.isdigit()) < _OLDEST:
        raise InputError(f"fla {version} is older than {'.'.join(map(str, _OLDEST))}; {advice}")
    return chunk_gated_delta_rule


def fla_rule(
    inputs: RuleInputs,
    lengths: Sequence[int],
    matrices: Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Tensor, Tensor]:
    """Does what `chunked_rule` does, with the products' operands in `dtype`."""
    query, key, value = (tensor.to(dtype)[None] for tensor in inputs[:3])
    bounds_on_host, bounds = _bounds(tuple(lengths), matrices.device)
    results, last = load_kernel()(
        query,
        key,
        value,
        g=inputs.decay[None],
        beta=inputs.strength[None],
        scale=1.0,
        initial_state=matrices,
        output_final_state=True,
        cu_seqlens=bounds,
        cu_seqlens_cpu=bounds_on_host,
    )
    return results.squeeze(0), last


@lru_cache(maxsize=32)  # fla keeps its own tables for as long as it gets the same tensors.
@torch.inference_mode(False)  # Training may reuse what generation asked for.
def _bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    on_host = torch.tensor([0, *accumulate(lengths)])
    return on_host, on_host.to(device)
