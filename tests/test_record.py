"""A column stays with its tokens, however a record is joined or cut."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Record

TOKENS = st.lists(st.integers(1, 999), max_size=5)
TURNS = st.lists(st.tuples(TOKENS, TOKENS.filter(len)), min_size=1, max_size=4)


@given(TURNS.filter(lambda turns: turns[0][0]), st.data())
def test_columns_follow_their_tokens_through_turns_and_a_cut(turns, data):
    records = []
    for asked, sampled in turns:
        turn = Record.of_turn(asked, sampled, [-token for token in sampled])
        inputs = turn.tokens[0 if records else 1 :]  # Nothing predicts the very first token.
        records.append(replace(turn, columns={**turn.columns, "step": 2 * inputs}))
    whole = reduce(Record.followed_by, records)
    signed = [t for asked, sampled in turns for t in (*[0] * len(asked), *(-s for s in sampled))]
    length = data.draw(st.integers(whole.prompt_length, len(whole.tokens)))
    for record in (whole, whole.cut_to(length)):
        assert record.prompt.tolist() == turns[0][0]
        assert record.columns["step"].tolist() == (2 * record.tokens[1:]).tolist()
        assert record.response_column("step").tolist() == (2 * record.response).tolist()
        expected = signed[record.prompt_length : len(record.tokens)]
        assert record.columns["rollout_log_probs"].tolist() == expected


def test_a_number_reaches_every_segment_and_an_array_must_fit():
    record = Record.of_segments([Record.of_turn([1], [2] * n, [0] * n) for n in (2, 3)])
    found = [one.columns["value"].tolist() for one in record.with_columns(value=0.5).segments()]
    assert found == [[0.5] * 2, [0.5] * 3]
    with pytest.raises(InputError, match="'value' has 3 entries"):
        record.with_columns(value=np.zeros(3))
