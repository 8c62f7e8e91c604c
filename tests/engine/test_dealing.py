"""Replicas that finish early take further groups, and no token depends on which one did."""

import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import Sample, SamplingParams
from megatron_rl.backends.protocols import Requests
from megatron_rl.engine.dealer import Dealer
from megatron_rl.samples import make_groups
from tests.support.backend import LAYOUTS, open_backend
from tests.support.ranks import on_ranks

GROUPS, LONG = 12, 90


@given(st.lists(st.integers(1, 9), max_size=30), st.integers(2, 5), st.integers(1, 20))
def test_a_first_deal_is_even_and_gives_no_group_twice(sizes, replicas, room):
    dealers = [Dealer(sizes, SimpleNamespace(rank=n, size=replicas)) for n in range(replicas)]
    hands = [dealer.deal_first(room) for dealer in dealers]
    dealt = sorted(number for hand in hands for number in hand)
    assert dealt == list(range(len(dealt)))
    loads = [sum(sizes[number] for number in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes, default=0) and max(loads) < room + 9
    assert dealers[0].has_groups == (len(dealt) < len(sizes))
    assert not dealers[0].has_groups or min(loads) >= room


def generate_unevenly(folder, flags, jitters):
    """The first group alone has long responses. Returns each rollout's groups, by replica."""
    flags = [*flags, "--inference-dynamic-batching-max-requests=2"]
    with open_backend(folder, *flags) as (backend, _):
        decoder, rollouts = backend.generator.decoder, []
        decoder.codec.eos_ids, submit = frozenset(), decoder.engine.submit
        rng = random.Random(decoder.ranks.rank)

        def submit_with_length(prompt, turn, sample_id, seed):
            time.sleep(jitter * rng.random())
            turn = replace(turn, max_new_tokens=LONG if sample_id < 2 else 3)
            return submit(prompt, turn, sample_id=sample_id, seed=seed)

        def draw(number):
            return make_groups([Sample(prompt_tokens=(5 + number, 7, 9))], 2, number)

        decoder.engine.submit = submit_with_length
        backend.sync_weights(0)
        for jitter in jitters:  # noqa: B007 - the function above reads it
            own = decoder.generate(
                Requests([2] * GROUPS, draw), SamplingParams(max_new_tokens=LONG)
            )
            rollouts.append(decoder.ranks.gather((decoder.replicas.rank, own)))
        return rollouts


@pytest.mark.megatron
@pytest.mark.parametrize(
    "layout",
    ["dp2", "ep2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("tp2_dp2", "pp2_ep2"))],
)
def test_the_free_replica_takes_the_groups_whatever_the_timing(tiny, layout, device):
    folder, (ranks, flags) = tiny("mixtral" if "ep" in layout else "llama"), LAYOUTS[layout]
    plain, delayed = on_ranks(ranks, generate_unevenly, folder, flags, (0, 0.05), device=device)
    assert plain == delayed  # The owners, the tokens and every bit of the log-probs.

    owners = [(number, replica) for replica, own in plain for number in own]
    assert sorted(number for number, _ in owners) == list(range(GROUPS))
    busy = dict(owners)[0]
    assert sum(replica == busy for _, replica in owners) <= 3
    (((_, alone),),) = on_ranks(1, generate_unevenly, folder, [], (0,), device=device)
    for number, group in (item for _, own in plain for item in own.items()):
        assert [s.response_tokens for s in group] == [s.response_tokens for s in alone[number]]
