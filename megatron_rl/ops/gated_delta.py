"""A gated delta layer's convolution and recurrence, for training, prefill and decode.

`delta_states.py` has the formula. It is computed in fp32, and results have the model's dtype.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from megatron_rl.ops.chunked_delta import RuleInputs, chunked_rule, fla_problem, fla_rule
from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, DeltaShape, LayerStates, StateRun
from megatron_rl.ops.segment_attention import Segment
from megatron_rl.ops.selector import Implementation, implementation, kernels_for
from megatron_rl.runtime.device import to_device

LENGTH_EPSILON = 1e-6  # Added to the squared length of a query or key.


class Wave(NamedTuple):
    """Consecutive runs, none of which writes a state that another one uses."""

    tokens: slice
    sources: Tensor
    targets: Tensor
    bounds: Tensor  # Where each run's tokens start in the wave, and where the last one's end.


class _DeltaState(NamedTuple):
    matrix: Tensor
    tail: Tensor


def over_segments(inputs: DeltaInputs, segments: Sequence[Segment]) -> Tensor:
    """Differentiable. A segment with a prefix goes on from that prefix's last state."""
    zeros = _zero_state(inputs)
    origins = [zeros if prefix is None else prefix for _, prefix in segments]
    return _in_waves(inputs, [segment.length for segment in segments], origins)[0]


def allocate(
    count: int, shape: DeltaShape, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the matrices and the tails of `count` states."""
    matrix = (shape.value_heads, shape.key_dim, shape.value_dim)
    return (
        torch.zeros(count, *matrix, dtype=torch.float32, device=device),
        torch.zeros(count, shape.conv_width - 1, shape.channels, dtype=dtype, device=device),
    )


def prefill(inputs: DeltaInputs, states: LayerStates, runs: Sequence[StateRun]) -> Tensor:
    """The runs cover the tokens in order. A run may start from what an earlier one wrote."""
    latest: dict[int, _DeltaState | int] = {NO_STATE: _zero_state(inputs)}
    origins = []
    for place, (_, source, target) in enumerate(runs):
        if source not in latest:
            latest[source] = _DeltaState(states.matrices[source], states.tails[source])
        origins.append(latest[source])
        latest[target] = place
    results, ends = _in_waves(inputs, [run.tokens for run in runs], origins)
    for target, writer in latest.items():
        if isinstance(writer, int):
            states.matrices[target], states.tails[target] = ends[writer]
    return results


def has_decode_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return implementation("gated_delta", device, dtype) != Implementation.REFERENCE


def decode(inputs: DeltaInputs, states: LayerStates, sources: Tensor, targets: Tensor) -> Tensor:
    """Takes one token a row from the state in `sources` to that in `targets`, both int32 [rows].

    A source is NO_STATE, the row's own target, or a state that no row writes. Nothing is read back
    from the device.
    """
    kernels = kernels_for("gated_delta", inputs.mixed)
    if kernels is None:
        return decode_reference(inputs, states, sources, targets)
    bounds = torch.arange(len(sources) + 1, dtype=torch.int32, device=sources.device)
    return kernels.advance(inputs, states, sources, targets, bounds)


def decode_reference(
    inputs: DeltaInputs, states: LayerStates, sources: Tensor, targets: Tensor
) -> Tensor:
    fresh, stored = (sources == NO_STATE)[:, None, None], sources.clamp(min=0)
    rows = torch.cat([states.tails[stored].masked_fill(fresh, 0), inputs.mixed[:, None]], dim=1)
    query, key, value = _heads(_convolve(rows, inputs.taps)[:, 0], inputs.shape)
    group = inputs.shape.value_heads // inputs.shape.key_heads
    query, key = (tensor.repeat_interleave(group, dim=1)[..., None] for tensor in (query, key))

    matrices = states.matrices[stored].masked_fill(fresh[..., None], 0)
    matrices = matrices * inputs.decay.exp()[..., None, None]
    written = inputs.strength[..., None] * (value - (key * matrices).sum(-2))
    matrices = matrices + key * written[..., None, :]
    states.matrices[targets], states.tails[targets] = matrices, rows[:, 1:]
    return (query * matrices).sum(-2).to(inputs.mixed.dtype)


def waves_of(runs: Sequence[StateRun], device: torch.device) -> list[Wave]:
    """Prepares the runs, of which none is empty, for `token_by_token` in every layer."""
    waves, first = [], 0
    for own in _independent(runs):
        counts, sources, targets = zip(*own, strict=True)
        numbers = np.array([*sources, *targets, 0, *accumulate(counts)], np.int32)
        columns = to_device(numbers, device).tensor_split([len(own), 2 * len(own)])
        waves.append(Wave(slice(first, first := first + sum(counts)), *columns))
    return waves


def token_by_token(inputs: DeltaInputs, states: LayerStates, waves: Sequence[Wave]) -> Tensor:
    """Like `prefill`, but with the bits of `decode`. The chunked rule rounds differently."""
    advance = kernels_for("gated_delta", inputs.mixed).advance
    return torch.cat([advance(inputs.of_tokens(tokens), states, *runs) for tokens, *runs in waves])


def _independent(runs: Sequence[StateRun]) -> Iterator[list[StateRun]]:
    wave, read, written = list[StateRun](), set[int](), set[int]()
    for run in runs:
        if run.source in written or run.target in written or run.target in read:
            yield wave
            wave, read, written = [], set(), set()
        wave.append(run)
        read.add(run.source)
        written.add(run.target)
    yield wave


def _zero_state(inputs: DeltaInputs) -> _DeltaState:
    matrices, tails = allocate(1, inputs.shape, inputs.mixed.dtype, inputs.mixed.device)
    return _DeltaState(matrices[0], tails[0])


def _in_waves(
    inputs: DeltaInputs, lengths: Sequence[int], origins: Sequence[_DeltaState | int]
) -> tuple[Tensor, dict[int, _DeltaState]]:
    """Returns the results and each run's last state. An origin is a state or an earlier run.

    All the runs whose first state is known go together: prefixes, and then their continuations.
    """
    depths: list[int] = []
    for origin in origins:
        depths.append(depths[origin] + 1 if isinstance(origin, int) else 0)
    by_run = [t.split(list(lengths)) for t in (inputs.mixed, inputs.decay, inputs.strength)]
    results: dict[int, Tensor] = {}
    ends: dict[int, _DeltaState] = {}
    for depth in range(max(depths) + 1):
        wave = []
        for place, origin in enumerate(origins):
            if depths[place] == depth:
                start = ends[origin] if isinstance(origin, int) else origin
                if lengths[place]:
                    ends[place] = start
                    wave.append(place)
                else:  # `prefill` may overwrite the stored state that this is a view of.
                    ends[place] = _DeltaState(start.matrix.clone(), start.tail.clone())
        if wave:
            mixed, decay, strength = ([pieces[place] for place in wave] for pieces in by_run)
            outputs, last = _advance(inputs, mixed, decay, strength, [ends[p] for p in wave])
            results.update(zip(wave, outputs, strict=True))
            ends.update(zip(wave, last, strict=True))
    return torch.cat([results[place] for place in sorted(results)]), ends


def _advance(
    inputs: DeltaInputs,
    mixed: list[Tensor],
    decay: list[Tensor],
    strength: list[Tensor],
    starts: list[_DeltaState],
) -> tuple[Sequence[Tensor], list[_DeltaState]]:
    """Returns the results and the last state of each of these independent runs."""
    lengths, reach = [len(rows) for rows in mixed], inputs.shape.conv_width - 1
    # Each run follows its own tail, so one convolution serves all. What straddles two is dropped.
    rows = torch.cat([*chain(*zip((start.tail for start in starts), mixed, strict=True))])
    sizes = [size for length in lengths for size in (length, reach)]
    tails = rows.split(sizes)[1::2]
    convolved = torch.cat(_convolve(rows, inputs.taps).split(sizes[:-1])[::2])

    rule = chunked_rule if fla_problem(rows.device, rows.dtype) else fla_rule
    tokens = RuleInputs(*_heads(convolved, inputs.shape), torch.cat(decay), torch.cat(strength))
    results, matrices = rule(tokens, lengths, torch.stack([start.matrix for start in starts]))
    ends = [_DeltaState(*pair) for pair in zip(matrices.unbind(), tails, strict=True)]
    return results.to(rows.dtype).split(lengths), ends


def _convolve(rows: Tensor, taps: Tensor) -> Tensor:
    """Takes [..., tokens, channels], and returns a row for each token that has a whole window."""
    rows, count = rows.float(), rows.shape[-2] - taps.shape[1] + 1
    first, *others = taps.float().T.contiguous()
    total = rows[..., :count, :] * first
    for shift, tap in enumerate(others, start=1):
        total = total.addcmul(rows[..., shift : shift + count, :], tap)
    return silu(total)


def _heads(convolved: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scaled queries and keys, and the values."""
    widths = [shape.key_dim, shape.key_dim, shape.head_channels - 2 * shape.key_dim]
    query, key, value = convolved.unflatten(1, (shape.key_heads, -1)).split(widths, dim=-1)
    values = value.reshape(-1, shape.value_heads, shape.value_dim)
    return (
        query * (_inverse_length(query) * shape.key_dim**-0.5),
        key * _inverse_length(key),
        values,
    )


def _inverse_length(vectors: Tensor) -> Tensor:
    return torch.rsqrt(vectors.square().sum(-1, keepdim=True) + LENGTH_EPSILON)
