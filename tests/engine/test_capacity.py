"""What a budget buys of each kind of block, and what it refuses."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import (
    KINDS,
    Blocks,
    Budget,
    KeysAndValues,
    Latents,
    LongestRequests,
    RankMemory,
)
from megatron_rl.errors import InputError, RunError
from megatron_rl.ops.delta_states import DeltaShape
from tests.engine.hashing_model import FULL, RECURRENT, open_cache, windowed

DELTA = DeltaShape(2, 4, 8, 12, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shapes",
    [
        [KeysAndValues(2, 16), KeysAndValues(2, 16, 9), DELTA, DELTA],
        [KeysAndValues(1, 24), KeysAndValues(2, 16, 9), DELTA],
        [Latents(32, 16)],
    ],
)
def test_the_bytes_that_are_counted_are_those_that_are_allocated(shapes, dtype):
    def allocated(blocks):
        cache.allocate(blocks)
        tensors = [t for layer in cache.layers for t in list(vars(layer).values())[:2]]
        return sum({(s := t.untyped_storage()).data_ptr(): s.nbytes() for t in tensors}.values())

    cache = KVCache(shapes, dtype, 1, torch.device("cpu"))
    memory, blocks = RankMemory(0, cache.block_bytes), Blocks(5, 3, 2)
    assert allocated(blocks) == memory.bytes_of(blocks) + cache.page_bytes  # The spare pages.


def test_a_cache_that_the_gpu_has_no_room_for_names_its_size_and_the_flag():
    cache = open_cache([FULL])
    cache.attention = Mock(allocate=Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(RunError, match=r"KV cache of 2 GB; give --inference-.*-size-gb less"):
        cache.allocate(Blocks(pages=2**31 // cache.page_bytes))


def test_every_stage_counts_as_the_whole_model_does():
    shapes = [RECURRENT, windowed(20), FULL]
    stages = [open_cache(shapes, stage=slice(layer, layer + 1)) for layer in range(3)]
    assert {cache.footprint.blocks_for(100, 17) for cache in stages} == {Blocks(9, 5, 2)}
    assert [cache.block_bytes for cache in stages] == [(0, 0, 28), (0, 256, 0), (256, 0, 0)]


def test_layers_that_cannot_share_a_table_are_refused():
    with pytest.raises(ValueError, match="one size of"):
        open_cache([windowed(4), windowed(5)])


def counts(largest):
    return st.builds(Blocks, *[st.integers(0, largest)] * 3)


RANKS = st.lists(st.builds(RankMemory, st.integers(50, 5000), counts(50)), min_size=1, max_size=3)


@given(RANKS, counts(20), counts(300))
def test_a_division_fits_every_rank_and_keeps_to_its_bounds(ranks, least, most):
    budget, most = Budget(ranks), Blocks(*map(max, least, most))
    blocks = budget.divide(least, most)
    assert budget.holds(blocks) and blocks.fit_in(most)
    assert least.fit_in(blocks) == budget.holds(least)
    one_more = Blocks(*(min(blocks[kind] + 1, most[kind]) for kind in KINDS))
    assert blocks == most or not budget.holds(one_more)


def test_kinds_get_equal_bytes_and_leave_what_they_cannot_use():
    budget = Budget([RankMemory(10_100, Blocks(10, 0, 100))])
    assert budget.divide(Blocks(), Blocks(10**6, 0, 512)) == (500, 0, 50)
    assert budget.divide(Blocks(), Blocks(10**6, 0, 8)) == (920, 0, 8)
    assert budget.divide(Blocks(900, 0, 2), Blocks(10**6, 0, 512)) == (900, 0, 10)


@pytest.mark.parametrize(
    ("shapes", "needed"),
    [
        ([FULL], 107 * 256),
        ([windowed(20)], 6 * 256),
        ([FULL, windowed(20)], 113 * 256),
        ([FULL, RECURRENT], 107 * 256 + 3 * 28),
    ],
)
def test_a_request_is_refused_only_if_no_division_could_hold_it(shapes, needed):
    cache = open_cache(shapes)
    longest, roomy = LongestRequests(cache.footprint), RankMemory(10**9, cache.block_bytes)
    with pytest.raises(InputError, match="GB of KV cache"):
        longest.check(100, 1600, Budget([roomy, RankMemory(needed - 1, cache.block_bytes)]))
    longest.check(100, 1600, budget := Budget([roomy, RankMemory(needed, cache.block_bytes)]))
    longest.check(2, 2, budget)
    divided = budget.divide(longest.blocks, cache.footprint.most_blocks(256))
    assert divided == cache.footprint.blocks_for(99, 1600)
