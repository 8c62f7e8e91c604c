"""A gated delta layer, token by token. `ops/delta_states.py` has the formula.

Many programs of the recurrence need the same key head's channels. Were each to convolve them, one
could overwrite a tail that another has yet to read, so the convolution is a launch of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, LayerStates
from megatron_rl.ops.gated_delta import LENGTH_EPSILON
from megatron_rl.ops.triton.arithmetic import ceil_div, power_of_two, sigmoid
from megatron_rl.ops.triton.launch import launch

_NO_STATE = tl.constexpr(NO_STATE)
_LENGTH_EPSILON = tl.constexpr(LENGTH_EPSILON)
_CHANNELS_A_PROGRAM = 1024
_CELLS_A_PROGRAM = 4096


def advance(
    inputs: DeltaInputs, states: LayerStates, sources: Tensor, targets: Tensor, bounds: Tensor
) -> Tensor:
    """Takes each run of tokens from its source state to its target.

    A token's bits depend neither on the other runs, nor on how long its own is.
    """
    mixed, shape, runs = inputs.mixed, inputs.shape, (sources, targets, bounds)
    convolved = torch.empty_like(mixed, dtype=torch.float32)
    columns = min(_CHANNELS_A_PROGRAM, power_of_two(shape.channels))
    launch(
        _convolve,
        (len(sources), ceil_div(shape.channels, columns)),
        *(mixed, inputs.taps, states.addresses, *runs, convolved),
        CHANNELS=shape.channels,
        WIDTH=shape.conv_width,
        PADDED_WIDTH=power_of_two(shape.conv_width),
        COLUMNS=columns,
    )

    out = mixed.new_empty((len(mixed), shape.value_heads, shape.value_dim))
    padded_key_dim = power_of_two(shape.key_dim)
    columns = min(_CELLS_A_PROGRAM // padded_key_dim, power_of_two(shape.value_dim))
    launch(
        _recur,
        (ceil_div(shape.value_dim, columns), shape.value_heads, len(sources)),
        *(convolved, inputs.decay, inputs.strength, states.addresses, *runs, out),
        QUERY_SCALE=shape.key_dim**-0.5,
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        PADDED_KEY_DIM=padded_key_dim,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["sources", "targets", "bounds"])
def _convolve(
    mixed: tl.tensor,
    taps: tl.tensor,
    addresses: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    convolved: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program convolves some channels of one run, and moves their tail on to its end."""
    run = tl.program_id(0)
    source, target = tl.load(sources + run).to(tl.int64), tl.load(targets + run).to(tl.int64)
    first, count = tl.load(bounds + run), tl.load(bounds + run + 1) - tl.load(bounds + run)
    tails = tl.multiple_of(tl.load(addresses + 1).to(mixed.dtype), 16)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    times, exists = tl.arange(0, PADDED_WIDTH)[:, None], channels < CHANNELS
    in_window = exists & (times < WIDTH)
    weights = tl.load(taps + channels * WIDTH + times, in_window, other=0.0).to(tl.float32)

    own = first.to(tl.int64) * CHANNELS + channels
    tail_end = tails + (source + 1) * (WIDTH - 1) * CHANNELS + channels
    window = tl.full([PADDED_WIDTH, COLUMNS], 0, tl.float32)
    for token in tl.range(0, count, num_stages=1):
        places = token + times - (WIDTH - 1)  # A negative one lies in the tail.
        is_stored = in_window & (places < tl.where(source == _NO_STATE, -WIDTH, 0))
        older = tl.load(tail_end + places * CHANNELS, is_stored, other=0.0)
        newer = tl.load(mixed + own + places * CHANNELS, in_window & (places >= 0), other=0.0)
        window = tl.where(places < 0, older, newer).to(tl.float32)
        total = tl.sum(window * weights, 0, keep_dims=True)
        tl.store(convolved + own + token * CHANNELS, total * sigmoid(total), exists)

    tl.debug_barrier()  # A thread may overwrite a part of the tail that another one reads.
    is_kept = in_window & (times > 0)
    tl.store(tails + (target * (WIDTH - 1) + times - 1) * CHANNELS + channels, window, is_kept)


@triton.jit(do_not_specialize_on_alignment=["sources", "targets", "bounds", "decay", "strength"])
def _recur(
    convolved: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    addresses: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    QUERY_SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles, value heads, runs). A tile is some columns of one matrix."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    head, run = tl.program_id(1), tl.program_id(2)
    source, target = tl.load(sources + run).to(tl.int64), tl.load(targets + run).to(tl.int64)
    dims = tl.arange(0, PADDED_KEY_DIM)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_dim, has_column = dims < KEY_DIM, columns < VALUE_DIM

    matrices = tl.multiple_of(tl.load(addresses).to(convolved.dtype), 16)
    cells, mask = matrices + (head * KEY_DIM + dims) * VALUE_DIM + columns, has_dim & has_column
    STATE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    is_stored = has_column & (dims < tl.where(source == _NO_STATE, 0, KEY_DIM))
    matrix = tl.load(cells + source * STATE, is_stored, other=0.0)

    for token in tl.range(tl.load(bounds + run), tl.load(bounds + run + 1), num_stages=1):
        row = tl.cast(token, tl.int64)
        own = convolved + (row * KEY_HEADS + head // GROUP) * (2 * KEY_DIM + GROUP * VALUE_DIM)
        query = _to_unit_length(tl.load(own + dims, has_dim, other=0.0)) * QUERY_SCALE
        key = _to_unit_length(tl.load(own + KEY_DIM + dims, has_dim, other=0.0))
        value = tl.load(own + 2 * KEY_DIM + head % GROUP * VALUE_DIM + columns, has_column, 0.0)

        pair = row * VALUE_HEADS + head
        matrix *= tl.exp(tl.load(decay + pair))
        written = tl.load(strength + pair) * (value - tl.sum(key * matrix, 0, keep_dims=True))
        matrix += key * written
        result = tl.sum(query * matrix, 0, keep_dims=True)
        tl.store(out + pair * VALUE_DIM + columns, result, has_column)
    tl.debug_barrier()  # Several threads may read one cell of a small tile.
    tl.store(cells + target * STATE, matrix, mask)


@triton.jit
def _to_unit_length(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0, keep_dims=True) + _LENGTH_EPSILON)
