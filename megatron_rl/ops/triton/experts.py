"""A mixture's experts as grouped matrix products, with static shapes and no atomics.

An assignment is one of a token's k choices, numbered `token * k + choice`. The assignments are
sorted by expert and cut into tiles, each of one expert. A program multiplies one tile by some of
that expert's rows, so an expert with no token is never read, and a busy one gets many programs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.models.layer_specs import CLAMPED_GATE_SLOPE
from megatron_rl.ops.triton.arithmetic import add_product, bent, ceil_div, power_of_two, sigmoid
from megatron_rl.ops.triton.launch import launch

_ALIGNMENT = tl.constexpr(16)
_ASSIGNMENTS_A_STEP = tl.constexpr(2048)
_RANKS_A_STEP = tl.constexpr(16)
_CLAMPED_GATE_SLOPE = tl.constexpr(CLAMPED_GATE_SLOPE)


Factors = Sequence[tuple[Tensor, Tensor]]


class _AdapterTables(NamedTuple):
    rank: int
    down_addresses: Tensor
    up_addresses: Tensor


class ExpertWeights:
    """Finds this rank's experts where they lie, through tables of addresses on the device.

    Each of `gate_up` is [2 * ffn, hidden] with the gate's rows first, and each of `down` is
    [hidden, ffn]. A bias has one element for each of its weight's rows. Updates in place are seen.
    Build a new one if a tensor's storage moves.

    An adapter's factors are each expert's [rank, inputs] and [outputs, rank]. Their product is
    added to the weight, without being formed.

    The activation is SwiGLU, or with `gelu` GeGLU in its tanh form. With `clamp` it is gpt-oss's
    g * sigmoid(1.702 g) * (u + 1), where g is the gate, at most `clamp`, and u is the other half,
    clipped to plus or minus `clamp`.
    """

    def __init__(
        self,
        gate_up: Sequence[Tensor],
        down: Sequence[Tensor],
        gate_up_biases: Sequence[Tensor] | None = None,
        down_biases: Sequence[Tensor] | None = None,
        clamp: float | None = None,
        gate_up_factors: Factors | None = None,
        down_factors: Factors | None = None,
        gelu: bool = False,
    ) -> None:
        if not down or len(gate_up) != len(down):
            raise ValueError("There must be at least one expert, and two weights for each.")
        if clamp is not None and not clamp > 0:
            raise ValueError(f"The experts' clamp must be positive, not {clamp}.")
        self.hidden, self.ffn = down[0].shape
        self.dtype, self.device, self.clamp = down[0].dtype, down[0].device, clamp
        self.gelu = gelu
        self._kept_alive: list[Tensor] = []
        self.gate_up_addresses = self._find(gate_up, (2 * self.ffn, self.hidden))
        self.down_addresses = self._find(down, (self.hidden, self.ffn))
        self.gate_up_bias_addresses = self._find_biases(gate_up_biases, 2 * self.ffn)
        self.down_bias_addresses = self._find_biases(down_biases, self.hidden)
        self.gate_up_low_rank = self._find_factors(gate_up_factors, 2 * self.ffn, self.hidden)
        self.down_low_rank = self._find_factors(down_factors, self.hidden, self.ffn)

    def _find_factors(
        self, factors: Factors | None, outputs: int, inputs: int
    ) -> _AdapterTables | None:
        if factors is None:
            return None
        downs, ups = zip(*factors, strict=True)
        rank = len(downs[0])
        return _AdapterTables(
            rank, self._find(downs, (rank, inputs)), self._find(ups, (outputs, rank))
        )

    def _find_biases(self, biases: Sequence[Tensor] | None, width: int) -> Tensor | None:
        if biases is None:
            return None
        if len(biases) != len(self.down_addresses):
            raise ValueError(f"{len(self.down_addresses)} experts have {len(biases)} biases.")
        return self._find(biases, (width,), "biases", self.dtype.itemsize)

    def _find(
        self,
        tensors: Sequence[Tensor],
        shape: tuple[int, ...],
        kind: str = "weights",
        alignment: int = _ALIGNMENT.value,
    ) -> Tensor:
        """Returns the tensors' addresses, after checking that the kernel can read them."""
        for number, tensor in enumerate(tensors):
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, self.dtype, self.device):
                raise ValueError(f"Expert {number} differs in shape, dtype or device of {kind}.")
            if not tensor.is_contiguous() or tensor.data_ptr() % alignment:
                raise ValueError(
                    f"The {kind} of expert {number} must be contiguous and aligned to "
                    f"{alignment} bytes."
                )
        self._kept_alive += tensors
        return torch.tensor([tensor.data_ptr() for tensor in tensors], device=self.device)


def grouped_experts(
    x: Tensor, experts: Tensor, shares: Tensor, weights: ExpertWeights, first_expert: int
) -> Tensor:
    """Returns fp32 [tokens, hidden]: each token's sum of share * expert(x) over local experts.

    `experts` is int64 [tokens, k] in global numbers, and `shares` is fp32 [tokens, k].
    """
    if x.dtype != weights.dtype or x.shape[1] != weights.hidden:
        raise ValueError("The tokens must have the experts' dtype and hidden size.")
    x, experts, shares = x.contiguous(), experts.contiguous(), shares.contiguous()
    (tokens, k), hidden, ffn = experts.shape, weights.hidden, weights.ffn
    assignments, local = tokens * k, len(weights.down_addresses)
    out = x.new_empty((tokens, hidden), dtype=torch.float32)
    if tokens == 0:
        return out

    rows, columns, depth, warps = _tile_shape(min(tokens, assignments // local), x.dtype)
    if weights.gate_up_low_rank and rows >= 64 and columns > 64:
        rows, warps = 64, 8  # An adapter's product takes registers too.
    most_tiles = min(assignments // rows + min(local, assignments), local * ceil_div(tokens, rows))
    counts = experts.new_empty(local, dtype=torch.int32)
    lists = experts.new_empty((local, tokens), dtype=torch.int32)
    launch(_list_assignments, (local,), experts, counts, lists, tokens, first_expert, K=k)

    def multiply(
        source: Tensor,
        addresses: Tensor,
        outputs: int,
        bias_addresses: Tensor | None = None,
        low_rank: _AdapterTables | None = None,
        *,
        gated: bool = False,
    ) -> Tensor:
        rank = low_rank.rank if low_rank else 0
        lows = multiply(source, low_rank.down_addresses, rank) if low_rank else None
        target = x.new_empty((assignments, outputs))
        width = columns // 2 if gated else columns  # The gated product keeps two sums.
        launch(
            _multiply_tiles,
            (most_tiles * ceil_div(outputs, width),),
            *(source, addresses, bias_addresses, target, counts, lists, tokens),
            *(lows, low_rank.up_addresses if low_rank else None, rank),
            BY_TOKEN=source is x,
            GATED=gated,
            CLAMP=weights.clamp if gated else None,
            GELU=weights.gelu and gated,
            K=k,
            EXPERTS=local,
            PADDED_EXPERTS=power_of_two(local),
            INPUTS=source.shape[1],
            OUTPUTS=outputs,
            RANK=rank,
            ROWS=rows,
            COLUMNS=width,
            DEPTH=depth,
            num_warps=warps,
            num_stages=4,
            maxnreg=255,  # Left alone, the assembler spills to reach a round number of registers.
        )
        return target

    extras = weights.gate_up_bias_addresses, weights.gate_up_low_rank
    activations = multiply(x, weights.gate_up_addresses, ffn, *extras, gated=True)
    extras = weights.down_bias_addresses, weights.down_low_rank
    results = multiply(activations, weights.down_addresses, hidden, *extras)

    width = min(1024, power_of_two(hidden))
    launch(
        _add_choices,
        (ceil_div(tokens, 1024 // width), ceil_div(hidden, width)),
        *(results, experts, shares, out, tokens, first_expert),
        K=k,
        EXPERTS=local,
        HIDDEN=hidden,
        ROWS=1024 // width,
        COLUMNS=width,
    )
    return out


def _tile_shape(tokens_an_expert: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Returns a tile's rows and columns, the depth of a step, and the warps.

    So that a token's bits do not depend on the tile, all have one depth, and enough rows for a
    recent GPU to multiply them with the same instruction.
    """
    if dtype == torch.float32:
        return 32, 128, 16, 8
    if tokens_an_expert <= 8:
        return 64, 64, 64, 4
    return (64, 128, 64, 4) if tokens_an_expert <= 64 else (128, 128, 64, 8)


@triton.jit(do_not_specialize=["tokens", "first_expert"])
def _list_assignments(
    experts: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    first_expert: tl.tensor,
    K: tl.constexpr,
) -> None:
    """A program lists one expert's assignments, in order, in its row of `lists`."""
    expert = tl.program_id(0)
    own_list, count = lists + expert.to(tl.int64) * tokens, 0
    for first in range(0, tokens * K, _ASSIGNMENTS_A_STEP):
        numbers = first + tl.arange(0, _ASSIGNMENTS_A_STEP)
        chosen = tl.load(experts + numbers, numbers < tokens * K, other=-1) == first_expert + expert
        places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        # Only a token that names an expert twice could overrun the row.
        tl.store(own_list + places, numbers, chosen & (places < tokens))
        count += tl.sum(chosen.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, tokens))


@triton.jit(do_not_specialize=["tokens", "rank"])
def _multiply_tiles(
    source: tl.tensor,
    addresses: tl.tensor,
    bias_addresses: tl.tensor,
    target: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    lows: tl.tensor,
    up_addresses: tl.tensor,
    rank: tl.tensor,
    BY_TOKEN: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    GELU: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes a row of `target` for each assignment, which is activated if GATED.

    With a RANK, `lows` are the inputs times an adapter's first factor.
    """
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, numbers = tl.program_id(0) // ACROSS, tl.arange(0, PADDED_EXPERTS)
    tiles = (tl.load(counts + numbers, numbers < EXPERTS, other=0) + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    listed = places < tl.load(counts + expert)
    assignments = tl.load(lists + expert.to(tl.int64) * tokens + places, listed, other=0)
    rows = assignments // K if BY_TOKEN else assignments

    weight = tl.multiple_of(tl.load(addresses + expert).to(source.dtype), _ALIGNMENT)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)
    inputs = source + rows.to(tl.int64)[:, None] * INPUTS + depths[None, :]
    weights = weight + columns * INPUTS + depths[:, None]
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    up = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        input_mask, weight_mask = listed[:, None], columns < OUTPUTS
        if INPUTS % DEPTH != 0:
            input_mask &= (first + depths < INPUTS)[None, :]
            weight_mask &= (first + depths < INPUTS)[:, None]
        block = tl.load(inputs + first, input_mask, other=0.0)
        total = add_product(total, block, tl.load(weights + first, weight_mask, other=0.0))
        if GATED:
            up_weights = tl.load(weights + OUTPUTS * INPUTS + first, weight_mask, other=0.0)
            up = add_product(up, block, up_weights)
    if RANK:
        factor = tl.multiple_of(tl.load(up_addresses + expert).to(source.dtype), _ALIGNMENT)
        # With a constant bound, the compiler would unroll a long loop and run out of registers.
        end = rank if RANK > _RANKS_A_STEP else RANK
        for first in tl.range(0, end, _RANKS_A_STEP, num_stages=1):
            ranks = first + tl.arange(0, _RANKS_A_STEP)
            own = lows + assignments.to(tl.int64)[:, None] * RANK + ranks[None, :]
            low = tl.load(own, listed[:, None] & (ranks < RANK)[None, :], other=0.0)
            factors = factor + columns * RANK + ranks[:, None]
            exists = (columns < OUTPUTS) & (ranks < RANK)[:, None]
            total = add_product(total, low, tl.load(factors, exists, other=0.0))
            if GATED:
                up = add_product(up, low, tl.load(factors + OUTPUTS * RANK, exists, other=0.0))
    if bias_addresses is not None:
        biases = tl.load(bias_addresses + expert).to(source.dtype) + columns
        total += tl.load(biases, columns < OUTPUTS, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(biases + OUTPUTS, columns < OUTPUTS, other=0.0).to(tl.float32)
    if GATED:
        total = _activate(total, up, CLAMP, GELU)
    cells = target + assignments.to(tl.int64)[:, None] * OUTPUTS + columns
    tl.store(cells, total, listed[:, None] & (columns < OUTPUTS))


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, CLAMP: tl.constexpr, GELU: tl.constexpr) -> tl.tensor:
    if CLAMP is None:
        opening = sigmoid(bent(gate, 1, GELU))
    else:
        # A NaN must come through, as it does in the trainer.
        gate = tl.minimum(gate, CLAMP, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -CLAMP, CLAMP, propagate_nan=tl.PropagateNan.ALL) + 1
        opening = sigmoid(gate * _CLAMPED_GATE_SLOPE)
    return gate * opening * up


@triton.jit(do_not_specialize=["tokens", "first_expert"])
def _add_choices(
    results: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    first_expert: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each token's results by their shares. Those of other ranks were never written."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for choice in tl.static_range(K):
        assignments = rows * K + choice
        expert = tl.load(experts + assignments, rows < tokens, other=-1) - first_expert
        local = (expert >= 0) & (expert < EXPERTS)
        result = tl.load(results + assignments * HIDDEN + columns, local & (columns < HIDDEN), 0.0)
        total += tl.load(shares + assignments, local, other=0.0) * result.to(tl.float32)
    tl.store(out + rows * HIDDEN + columns, total, (rows < tokens) & (columns < HIDDEN))
