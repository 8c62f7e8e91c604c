"""An image's tokens and positions, against transformers' processors and real templates."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import Sample, SampleMixin
from megatron_rl.errors import InputError
from megatron_rl.image_tokens import BatchImages, position_shifts, shift_after
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.rows.images import Image, ImageLayout, read_image
from tests.support import talkers, vision
from tests.support.vision import picture

SIDES = st.integers(1, 70)
GRIDS = st.lists(st.tuples(*[st.integers(1, 5)] * 3), max_size=4)  # Rows, columns, and text after.
SLOT = {"type": "image"}


@settings(max_examples=60)
@given(SIDES, SIDES, st.sampled_from([16, 32, 40, 48]), st.booleans(), st.booleans())
def test_smolvlms_tiles_are_its_processors(seer, width, height, longest, splits, resizes):
    changes = {
        "size": {"longest_edge": longest},
        "do_image_splitting": splits,
        "do_resize": resizes,
    }
    own = ModelSource(seer("smolvlm")).with_images(changes).vision
    seen = own.processor([picture(width, height)], return_row_col_info=True)
    rows, columns = seen["rows"], seen["cols"]
    assert own._tiles(width, height) == (rows[0][0], columns[0][0])


@settings(max_examples=40)
@given(SIDES, SIDES, st.sampled_from([{"max_pixels": 200}, {"min_pixels": 400}, {"resample": 2}]))
def test_qwens_grid_is_its_processors(seer, width, height, changes):
    own = ModelSource(seer("qwen3_vl")).with_images(changes).vision
    image = own.placed(read_image(picture(width, height)))
    _, rows, columns = own.pixels(image)["image_grid_thw"][0].tolist()
    assert image.layout[1:] == (rows * columns // 4, columns // 2)


def sequence_of(grids, placeholder):
    tokens, images = [7], []
    for number, (rows, columns, text) in enumerate(grids):
        tokens += [placeholder] * (rows * columns) + [7] * text
        images.append(Image(str(number), layout=ImageLayout(placeholder, rows * columns, columns)))
    return tokens, tuple(images)


@given(GRIDS)
def test_positions_are_those_of_transformers(seer, grids):
    model = vision.published(seer("qwen3_vl")).model
    tokens, images = sequence_of(grids, model.config.image_token_id)
    ids = torch.tensor([tokens])
    expected, after = model.model.get_rope_index(
        ids,
        mm_token_type_ids=(ids != 7).int(),
        image_grid_thw=torch.tensor([[1, 2 * rows, 2 * columns] for rows, columns, _ in grids]),
    )
    found = torch.arange(len(tokens))[:, None] + torch.from_numpy(position_shifts(tokens, images))
    assert torch.equal(found.T, expected[:, 0]) and shift_after(images) == int(after)


@given(GRIDS, st.data())
def test_any_cut_of_a_batch_keeps_each_tokens_feature_and_position(grids, data):
    def by_row(batch):
        features = {
            row: (image, first + n)
            for image, first, rows in batch.runs
            for n, row in enumerate(rows)
        }
        return [(features.get(row), *shift) for row, shift in enumerate(batch.shifts.tolist())]

    tokens, images = sequence_of(grids, 9)
    cut, size = data.draw(st.integers(0, len(tokens))), len(tokens)
    whole, chunked = BatchImages(size), BatchImages(size)
    whole.add(0, tokens, images, 0, size)
    chunked.add(0, tokens[:cut], images, 0, cut)
    chunked.add(cut, tokens, images, cut, size)
    expected = by_row(whole)
    assert by_row(chunked) == expected == by_row(whole.after(3))[3:]
    assert by_row(whole.within([range(cut, size), range(cut)])) == expected[cut:] + expected[:cut]


@pytest.mark.parametrize(
    "family, name",
    [("smolvlm", "smolvlm"), ("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_think")],
)
def test_a_published_template_writes_what_it_does_for_transformers(seer, family, name):
    folder, images = (
        seer(family, template=talkers.template_of(name)),
        [picture(30, 9), picture(8, 8)],
    )

    def text(words):
        return {"type": "text", "text": words}

    messages = [
        {"role": "system", "content": [text("Look.")]},
        {"role": "user", "content": [SLOT, text("\nWhat is it? ")]},
        {"role": "assistant", "content": [text("A cat.")]},
        {"role": "user", "content": [text("And "), SLOT]},
    ]
    codec = Codec(ModelSource(folder))
    for asked, shown in [(messages, images), ([{"role": "user", "content": [text("No.")]}], [])]:
        (sample,) = codec.tokenized(SampleMixin.to_samples([{"prompt": asked, "images": shown}]))
        assert list(sample.prompt_tokens) == vision.published(folder).tokens(asked, shown)


def test_a_users_sample_may_have_its_images_as_a_row_does(seer):
    codec, row = Codec(ModelSource(seer("qwen3_vl"))), vision.rows()[3]
    expected = codec.tokenized(SampleMixin.to_samples([row]))[0]
    (found,) = codec.tokenized([Sample(**row)])
    assert (found.prompt_tokens, found.images) == (expected.prompt_tokens, expected.images)
    with pytest.raises(InputError, match=r"placeholders such as .* for 1 image"):
        codec.tokenized([Sample(prompt_tokens=found.prompt_tokens, images=found.images[:1])])


def test_a_template_that_leaves_images_out_is_refused(seer):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}."
    codec = Codec(ModelSource(seer("qwen3_vl")), chat_template=template)
    with pytest.raises(InputError, match=r"1 image, and the chat template writes .* 0 times"):
        codec.tokenized(SampleMixin.to_samples(vision.rows()[:1]))


@pytest.mark.parametrize(
    "family, changes, cause",
    [
        ("qwen3_vl", {"max_pixel": 5}, "has 'max_pixel', and the processor .* takes .*max_pixels"),
        ("qwen3_vl", {"image_mean": "x"}, "--processor-kwargs cannot work"),
        ("smolvlm", {"max_image_size": {"longest_edge": 8}}, "image_seq_len is 4, .* gives 1"),
    ],
)
def test_a_processors_setting_that_cannot_work_is_refused(seer, family, changes, cause):
    with pytest.raises(InputError, match=cause):
        ModelSource(seer(family)).with_images(changes)
