from dataclasses import FrozenInstanceError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import Completion, InputError, Sample, SampleMixin, SamplingParams

DONE = Completion(
    text="4", tokens=(7, 1), log_probs=(-1.0, -2.0), finish_reason="stop", policy_version=3
)
USER = {"role": "user", "content": "2+2"}


def test_samples_pass_through_and_rows_keep_their_other_columns():
    ready = Sample(prompt="ready", index=9)
    first, second = SampleMixin.to_samples([ready, {"question": "2+2", "answer": "4", "level": 1}])
    assert first is ready
    assert second == Sample(prompt="2+2", label="4", metadata={"level": 1}, index=1, group_index=1)


@given(st.lists(st.integers(), max_size=40), st.integers(1, 12))
def test_the_split_is_contiguous_and_balanced_with_the_remainder_first(items, count):
    parts = SampleMixin.split_evenly(items, count)
    sizes = [len(part) for part in parts]
    assert [item for part in parts for item in part] == items
    assert len(parts) == count
    assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1


def test_the_system_message_goes_only_where_there_is_none():
    own, default = ({"role": "system", "content": text} for text in ("own", "default"))
    samples = [Sample(prompt="2+2"), Sample(prompt=[USER]), Sample(prompt=[own, USER])]
    amended = SampleMixin.with_system_prompt(samples, "default")
    assert [sample.prompt for sample in amended] == [[default, USER], [default, USER], [own, USER]]
    assert samples[1].prompt == [USER]
    assert SampleMixin.with_system_prompt(samples, None) == samples


def test_outputs_are_merged_into_copies():
    sample = Sample(prompt=[dict(USER)], metadata={"tags": []}, reward=1.0)
    (merged,) = SampleMixin.merge_outputs([sample], [DONE])
    assert (merged.response, merged.response_tokens, merged.reward) == ("4", (7, 1), None)
    merged.metadata["tags"].append("seen")
    merged.prompt[0]["content"] = "changed"
    assert sample == Sample(prompt=[USER], metadata={"tags": []}, reward=1.0)
    with pytest.raises(FrozenInstanceError):
        merged.reward = 0.0


def test_differing_counts_are_named():
    with pytest.raises(InputError, match="1 outputs for 2 samples"):
        SampleMixin.merge_outputs([Sample(), Sample()], [DONE])
    with pytest.raises(InputError, match="loss_mask has 1 entries, but the response has 2"):
        Sample(response_tokens=(1, 2), loss_mask=(1,))


@pytest.mark.parametrize(
    "bad", [{"max_new_tokens": 0}, {"temperature": -1}, {"top_p": 2}, {"top_k": -2}, {"stop": "x"}]
)
def test_impossible_sampling_settings_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        SamplingParams(**{"max_new_tokens": 1, **bad})
