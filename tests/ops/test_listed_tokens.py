"""What the sampler lists, and what the trainer makes of that, against whole logits in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.ops import log_probs, sampling
from megatron_rl.ops.listed_tokens import ListedTokens
from megatron_rl.record import FAR
from tests.support.ops import DTYPES, check_with_gradients, randn

CAPS = st.sampled_from([None, 2.0])


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("op", [sampling.top_tokens, sampling.top_tokens_reference])
@given(DTYPES, st.sampled_from([1, 5, 61, 4100]), st.integers(1, 70), st.floats(0.3, 2))
def test_top_tokens(op, dtype, width, count, temperature):
    logits = randn(dtype, (4, width + 3))[0][:, :width]
    ranked = logits.double().sort(descending=True).values
    cutoffs = torch.stack([ranked[0, 0], ranked[1, width // 9], ranked[2, -1], ranked[3, 0] + 1])
    found = op(logits, cutoffs.float(), count, temperature)
    assert torch.equal(found[1:2], op(logits[1:2], cutoffs[1:2].float(), count, temperature))
    for row, own, cutoff in zip(found.double(), ranked, cutoffs, strict=True):
        kept, (columns, values) = own[own >= cutoff], row[2:].chunk(2)
        assert row[0].exp() == pytest.approx(float((kept / temperature).exp().sum()), rel=1e-4)
        assert row[1] == max(own[own < cutoff], default=-torch.inf)
        assert values.tolist() == [*kept.tolist(), *[-torch.inf] * count][:count]
        assert len(columns[: len(kept)].unique()) == min(len(kept), count)
    is_listed = found[:, 2 + count :] > -torch.inf
    at_columns = logits.gather(1, found[:, 2 : 2 + count].long()).float()
    assert torch.equal(at_columns[is_listed], found[:, 2 + count :][is_listed])


@given(DTYPES, st.integers(0, 40), st.sampled_from([61, 4100]), st.booleans(), CAPS)
def test_kept_and_listed_log_probs(dtype, rows, vocabulary, recomputes, cap):
    """Its logits are multiples of 1/4, so that no rounding takes one across a floor."""
    hidden, weight = (
        own.mul(2).round() / 2 for own in randn(dtype, (rows, 6), (vocabulary + 5, 6))
    )
    numbers, shard = torch.arange(rows), log_probs.VocabShard(0, vocabulary)
    targets = numbers * 977 % vocabulary
    ids = (targets[:, None] + 7 * (numbers[:, None] % 2 + torch.arange(5))) % vocabulary
    ids[::3, 3:] = -1
    floors = torch.tensor([FAR, 1.125, 99.0, -FAR]).repeat(10)[:rows]

    def ours(*tensors):
        listed = ListedTokens(targets, ids.int(), floors)
        given = *tensors, targets, shard, 1.7, None, None, listed
        whole, entropy, slots, rest = log_probs.log_probs_and_entropy(*given, cap=cap)
        kept = listed.kept_log_probs(slots, rest)
        return torch.column_stack([whole, entropy, kept, slots[:, 1:] * (ids >= 0)])

    def plain(hidden, weight):
        logits = hidden @ weight[:vocabulary].t()
        logits = cap * (logits / cap).tanh() if cap else logits
        whole, every = (logits / 1.7).log_softmax(dim=1), torch.arange(vocabulary)
        is_named = (torch.column_stack([targets, ids])[:, :, None] == every).any(dim=1)
        kept = whole.masked_fill(~is_named & (logits < floors[:, None]), -torch.inf).log_softmax(1)
        entropy, listed = -(whole.exp() * whole).sum(1), whole.gather(1, ids.clamp(min=0))
        parts = [whole[numbers, targets], entropy, kept[numbers, targets], listed * (ids >= 0)]
        return torch.column_stack(parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_probs, "KEPT_BYTES", 0 if recomputes else 2**28)
        check_with_gradients(ours, plain, [hidden, weight])
