"""The gated delta rule over packed runs of tokens, a chunk at a time.

It runs in torch, or on the Triton kernels of flash-linear-attention (fla).
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.ops.invariant_linear import is_batch_invariant
from megatron_rl.ops.selector import best_implementation, release_of
from megatron_rl.util.text import excerpt

CHUNK = 64
_NEGLIGIBLE = -30.0  # Stronger decay counts as total, since denormal numbers are slow on a CPU.

_OLDEST = (0, 6, 2)
_INSTALL = "pip install 'megatron-rl[fla]'"


class RuleInputs(NamedTuple):
    """What the rule takes after the convolution. All are fp32."""

    query: Tensor  # [tokens, key heads, key_dim], already scaled.
    key: Tensor  # [tokens, key heads, key_dim], of unit length.
    value: Tensor  # [tokens, value heads, value_dim].
    decay: Tensor  # [tokens, value heads].
    strength: Tensor  # [tokens, value heads].


class _ChunkOrder(NamedTuple):
    """Chunks are ordered by step: every run's first, then the second of those that have one.

    The longest runs come first within a step, so the runs that go on are always the leading ones.
    """

    size: int  # The tokens in a chunk.
    runs_by_step: list[int]
    longest_first: Tensor  # [runs]
    places: Tensor  # [tokens]: where each token lies among all the chunks' tokens.


def chunked_rule(
    inputs: RuleInputs, lengths: Sequence[int], matrices: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the results and each run's last matrices, given its first. No run may be empty."""
    layout = _lay_out(tuple(lengths), matrices.device)
    key_heads = inputs.key.shape[1]
    query, key, value = (_in_chunks(tensor, layout, key_heads) for tensor in inputs[:3])
    decay, strength = (_in_chunks(tensor[..., None], layout, key_heads) for tensor in inputs[3:])

    # Summing each interval by itself keeps the digits that a difference of two sums would lose.
    # torch documents no deterministic `cumsum` on a GPU, so masks select the terms.
    so_far = decay.new_ones((layout.size, layout.size)).tril()
    earlier = so_far * decay.mT
    between = _exp(earlier @ so_far.tril(-1)).tril()
    since_start = _exp(earlier.sum(-1, keepdim=True))
    until_end = between[..., -1, :, None]

    # What a token writes depends on the chunk's earlier writes, which is a triangular system.
    # Decay scales its rows and columns inversely, so it can be applied to the solution instead.
    overlaps = strength * (key @ key.mT)
    identity = torch.eye(layout.size, device=key.device).expand_as(overlaps)
    inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    writes, reads = inverse * between * strength.mT, (query @ key.mT) * between

    state = matrices.index_select(0, layout.longest_first).unflatten(1, (key_heads, -1))
    results, finished = [], []
    by_chunk = (query, key, value, since_start, until_end, writes, reads)
    steps = zip(*(tensor.split(layout.runs_by_step) for tensor in by_chunk), strict=True)
    for q, k, v, since, until, write, read in steps:
        if len(q) < len(state):
            state, ended = state.split([len(q), len(state) - len(q)])
            finished.append(ended)
        written = write @ (v - since * (k @ state))
        results.append(since * (q @ state) + read @ written)
        state = since[..., -1:, :] * state + k.mT @ (until * written)

    padded = torch.cat(results).flatten(1, 2).transpose(1, 2).flatten(0, 1)
    last = torch.cat([state, *reversed(finished)]).flatten(1, 2)
    original_order = layout.longest_first.argsort()
    return padded.index_select(0, layout.places), last.index_select(0, original_order)


def _exp(logarithm: Tensor) -> Tensor:
    return logarithm.masked_fill(logarithm < _NEGLIGIBLE, -torch.inf).exp()


def _in_chunks(tensor: Tensor, layout: _ChunkOrder, key_heads: int) -> Tensor:
    """Returns [chunks, key heads, heads of each, size, dim]. Padding with 0 changes no state."""
    padded = tensor.new_zeros(sum(layout.runs_by_step) * layout.size, *tensor.shape[1:])
    chunks = padded.index_copy_(0, layout.places, tensor).unflatten(0, (-1, layout.size))
    return chunks.transpose(1, 2).unflatten(1, (key_heads, -1)).contiguous()


@lru_cache(maxsize=32)  # Every layer asks for the same.
@torch.inference_mode(False)  # Training may reuse what generation asked for.
def _lay_out(lengths: tuple[int, ...], device: torch.device) -> _ChunkOrder:
    size = min(CHUNK, max(lengths))
    longest_first = np.argsort(np.negative(lengths), kind="stable")
    runs_by_step = [sum(n > start for n in lengths) for start in range(0, max(lengths), size)]
    first_chunks = np.array([0, *accumulate(runs_by_step)])
    steps, offsets = np.divmod(np.concatenate([np.arange(n) for n in lengths]), size)
    chunks = first_chunks[steps] + np.repeat(np.argsort(longest_first), lengths)
    indices = (torch.from_numpy(i).to(device) for i in (longest_first, chunks * size + offsets))
    return _ChunkOrder(size, runs_by_step, *indices)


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
    # fla would raise, but only in the first backward pass.
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    if (
        is_hopper
        and release_of(import_module("triton").__version__) < (3, 7, 1)
        and find_spec("tilelang") is None
    ):
        return "on Hopper, fla's backward needs Triton 3.7.1 or later, or tilelang"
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
    if release_of(version) < _OLDEST:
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
