"""The gated delta rule over packed runs of tokens, a chunk at a time, in torch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
_NEGLIGIBLE = -30.0  # Stronger decay counts as total, since denormal numbers are slow on a CPU.


class RuleInputs(NamedTuple):
    """What the rule takes after the convolution. All are fp32."""

    query: Tensor  # [tokens, key heads, key_dim], already scaled.
    key: Tensor  # [tokens, key heads, key_dim], of unit length.
    value: Tensor  # [tokens, value heads, value_dim].
    decay: Tensor  # [tokens, value heads].
    strength: Tensor  # [tokens, value heads].


class _Layout(NamedTuple):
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
    """Returns the tokens' results and the runs' last matrices, given their first. None is empty."""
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


def _in_chunks(tensor: Tensor, layout: _Layout, key_heads: int) -> Tensor:
    """Returns [chunks, key heads, heads of each, size, dim]. Padding with 0 changes no state."""
    padded = tensor.new_zeros(sum(layout.runs_by_step) * layout.size, *tensor.shape[1:])
    chunks = padded.index_copy_(0, layout.places, tensor).unflatten(0, (-1, layout.size))
    return chunks.transpose(1, 2).unflatten(1, (key_heads, -1)).contiguous()


@lru_cache(maxsize=32)  # Every layer asks for the same.
@torch.inference_mode(False)  # Training may reuse what generation asked for.
def _lay_out(lengths: tuple[int, ...], device: torch.device) -> _Layout:
    size = min(CHUNK, max(lengths))
    longest_first = np.argsort(np.negative(lengths), kind="stable")
    runs_by_step = [sum(n > start for n in lengths) for start in range(0, max(lengths), size)]
    first_chunks = np.array([0, *accumulate(runs_by_step)])
    steps, offsets = np.divmod(np.concatenate([np.arange(n) for n in lengths]), size)
    chunks = first_chunks[steps] + np.repeat(np.argsort(longest_first), lengths)
    indices = (torch.from_numpy(i).to(device) for i in (longest_first, chunks * size + offsets))
    return _Layout(size, runs_by_step, *indices)
