"""Images in rows: the forms that trainers store, and files as people have them."""

import base64
import io
import json
import os
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from datasets import Dataset, Features, Image, List, Value

from megatron_rl.config import DataConfig
from megatron_rl.data.demonstrations import Demonstrations
from megatron_rl.data.prompts import PromptSet
from megatron_rl.errors import InputError
from megatron_rl.planning.inputs import AnyRow
from megatron_rl.rows.images import ImagePaths, read_image
from tests.support import vision
from tests.support.rows import codec_for, write_rows
from tests.support.vision import as_bytes, picture

A, B = picture(12, 20), picture(24, 8)
TEXT, SLOT = {"type": "text", "text": "or"}, {"type": "image"}


def url(image):
    return f"data:image/png;base64,{base64.b64encode(as_bytes(image)).decode()}"


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "sub/b.png")
    return tmp_path


@pytest.fixture
def read(seer, folder):
    def run(rows, family="qwen3_vl", **settings):
        config = DataConfig(**settings)
        codec = codec_for(seer(family), config)
        path = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return PromptSet([str(path)], config, codec, AnyRow(), codec.source.length_limit, 8)

    return run


def assert_shows(sample, folder, parts, images):
    assert list(sample.prompt_tokens) == vision.published(folder).tokens(user(parts), images)
    assert [one.pil().tobytes() for one in sample.images] == [one.tobytes() for one in images]


PATHS = ["a.png", "sub/b.png"]
FORMS = {
    "slime's": {"prompt": "<image>or<image>", "images": PATHS},
    "ms-swift's": {"messages": user("<image>or<image>"), "images": [url(A), url(B).split(",")[1]]},
    "verl's": {"prompt": user("<image>or<image>"), "images": [{"image": name} for name in PATHS]},
    "TRL's": {"prompt": user([SLOT, TEXT, SLOT]), "images": PATHS},
    "transformers'": {"prompt": user([SLOT | {"path": PATHS[0]}, TEXT, SLOT | {"url": url(B)}])},
    "OpenAI's": {
        "messages": user([{"type": "image_url", "image_url": {"url": url(A)}}, TEXT, SLOT]),
        "image": PATHS[1],
    },
    "a message's own": {"messages": user("<image>or<image>", images=PATHS)},
    "ShareGPT's": {
        "conversations": [{"from": "human", "value": "<image>or<image>"}],
        "image": PATHS,
    },
    "a table's cell": {"question": "<image>or<image>", "Images": str(PATHS)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_every_trainers_form_gives_the_processors_tokens(read, seer, family, form):
    sample = read([FORMS[form]], family)[0]
    assert_shows(sample, seer(family), [SLOT, TEXT, SLOT], [A, B])
    assert len(json.dumps(sample.metadata)) < 300  # It has marks, and no image's bytes.


def test_images_without_a_slot_lead_the_first_users_turn(read, seer):
    row = {"prompt": "or", "left": "a.png", "right": "sub/b.png", "image": "not this.png"}
    sample = read([row], multimodal_keys={"image": ["left", "right"]})[0]
    assert_shows(sample, seer("qwen3_vl"), [SLOT, SLOT, TEXT], [A, B])


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_the_images_of_datasets_are_read_beside_rows_without_any(read, seer, folder, save):
    rows = {"prompt": ["<image>or<image>", "or"], "images": [[A, B], []]}
    features = Features(prompt=Value("string"), images=List(Image()))
    getattr(Dataset.from_dict(rows, features), save)(folder / "saved")
    prompts = read(folder / "saved")
    assert_shows(prompts[0], seer("qwen3_vl"), [SLOT, TEXT, SLOT], [A, B])
    assert_shows(prompts[1], seer("qwen3_vl"), [TEXT], [])


def test_without_a_column_of_images_a_slot_is_text(read):
    assert read([{"prompt": "what is <image> in SVG?"}])[0].images == ()


@pytest.mark.parametrize(
    "cell", ["a.png", "my photos/a b.JPG", ["a.png"], "['a.png']", {"path": "a.png"}, url(A)]
)
def test_an_image_in_a_column_of_another_name_is_not_passed_over(read, cell):
    rows = [{"prompt": "or", "photo": cell}]
    with pytest.raises(InputError, match="would not see the image in 'photo'"):
        read(rows)
    assert read(rows, multimodal_keys={"image": []})[0].images == ()


def test_a_misspelled_key_does_not_fall_back_on_another_column(read):
    with pytest.raises(InputError, match="would not see the image in 'image'"):
        read([{"prompt": "or", "image": "a.png"}], multimodal_keys={"image": "foto"})


def test_text_about_a_file_is_no_image(read):
    row = {"prompt": "a.png", "label": "b.png", "hint": "save it as c.png", "image": "python:3.11"}
    assert read([row], multimodal_keys={"image": []})[0].images == ()
    del row["image"]
    assert read([row])[0].images == ()


def test_an_object_of_an_unknown_form_is_not_taken_for_no_image(read):
    with pytest.raises(InputError, match="needs bytes, a path or a url"):
        read([{"prompt": "or", "image": {"src": "a.png"}}])


def test_a_path_may_start_at_home_or_be_a_files_url(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    A.save(path := folder / "a b.png")
    for name in ("~/a b.png", path.as_uri()):
        assert read_image(name, ImagePaths()).data == path.read_bytes()


def turned(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return as_bytes(A.transpose(PIL.Image.ROTATE_90), kind, exif=exif, lossless=True)


def with_a_hole():
    """What lies under the transparency is black, and must not show."""
    pixels = np.array(A.convert("RGBA"))
    pixels[:5] = 0
    return PIL.Image.fromarray(pixels)


GREY = A.convert("L")
ON_WHITE = np.concatenate([np.full((5, 12, 3), 255), np.array(A)[5:]])
FILES = {
    **{f"turned {kind}": (turned(kind), A) for kind in ("PNG", "TIFF", "WEBP")},
    "transparent": (as_bytes(with_a_hole()), ON_WHITE),
    "grey": (as_bytes(GREY), GREY.convert("RGB")),
    "16 bits": (
        as_bytes(PIL.Image.fromarray(np.array(GREY, np.uint16) * 257)),
        GREY.convert("RGB"),
    ),
    "32 bits": (as_bytes(GREY.convert("I"), "TIFF"), GREY.convert("RGB")),
    "CMYK": (as_bytes(A.convert("CMYK"), "TIFF"), A),
    "animated": (as_bytes(A, save_all=True, append_images=[picture(12, 20, 1)]), A),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_seen_as_a_viewer_shows_it(kind):
    data, expected = FILES[kind]
    for source in (data, PIL.Image.open(io.BytesIO(data))):
        image = read_image(source).measured()
        assert image.size == (12, 20) and np.array_equal(image.pil(), expected)


def test_a_photo_is_turned_before_its_tokens_are_counted(read, folder):
    (folder / "photo.jpg").write_bytes(turned("JPEG"))
    prompts = read([{"prompt": "x", "image": name} for name in ("a.png", "photo.jpg")])
    upright, photo = prompts[0], prompts[1]
    assert photo.images[0].layout == upright.images[0].layout


def claiming(side):
    """A PNG whose header alone is large."""
    data = bytearray(as_bytes(A))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


BAD = {
    "cannot read the image .*absent.png": {"image": "absent.png"},
    "cannot decode the image .*cut.jpg": {"image": "cut.jpg"},
    "is damaged, or is none of PNG": {"image": "program.eps"},
    "large.png has over 67,108,864 pixels": {"image": "large.png"},
    "huge.png has over": {"image": "huge.png"},
    "must be a file": {"image": "pipe"},
    "is a URL, and none is fetched": {"image": "https://example.com/a.png"},
    "cannot take an image of 900 x 2": {"image": "thin.png"},
    "2 places for an image, and the row has 1 image": {
        "prompt": "<image><image>",
        "image": "a.png",
    },
    "1 place for an image, and the row has 0": {"prompt": "<image>", "images": []},
    "has 1 place for an image": {"prompt": user([SLOT, TEXT])},
    "both 'images' and 'image'": {"images": PATHS, "image": "a.png"},
    "own 'max_pixels' is not applied": {"images": [{"image": "a.png", "max_pixels": 99}]},
    "no video or audio": {"videos": ["a.mp4"]},
    "must be text or images": {"prompt": user([{"type": "audio", "audio": "a.wav"}])},
    "1 placeholder such as": {"prompt": "a <|image_pad|>"},
    "chat template writes .* 2 times": {"prompt": "a <|image_pad|>", "image": "a.png"},
    "assistant's turn cannot have": {
        "prompt": [*user("x"), {"role": "assistant", "content": [SLOT]}, *user("x")]
    },
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_names_its_row_at_start_up(read, folder, cause):
    (folder / "cut.jpg").write_bytes(as_bytes(picture(64, 64), "JPEG")[:-200])
    (folder / "program.eps").write_bytes(as_bytes(A, "EPS"))
    (folder / "large.png").write_bytes(claiming(8200))
    (folder / "huge.png").write_bytes(claiming(100_000))
    picture(900, 2).save(folder / "thin.png")
    os.mkfifo(folder / "pipe")
    good = {"prompt": "x", "image": "a.png"}
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        read([good, {"prompt": "x"} | BAD[cause], good])


def test_a_model_that_takes_only_text_says_so(load):
    with pytest.raises(InputError, match=r"line 1: there is an image, and .* takes only text"):
        load(json.dumps({"prompt": "x", "label": "1", "image": url(A)}))


def test_a_hubs_rows_cannot_name_this_machines_files(folder):
    paths = ImagePaths(folder / "sub", only_within=(folder / "sub",))
    assert read_image("b.png", paths).pil().size == B.size
    for name in ("../a.png", str(folder / "a.png")):
        with pytest.raises(InputError, match="not among the data set's own files"):
            read_image(name, paths)


def test_a_file_is_read_when_it_is_drawn_and_must_not_have_changed(read, seer, folder):
    rows = [{"prompt": "x", "response": "y", "image": "a.png"}]
    prompts, codec = read(rows), codec_for(seer("qwen3_vl"), DataConfig())
    given = str(folder / "rows.jsonl"), DataConfig(), codec, codec.source.length_limit
    shown = Demonstrations(*given)
    assert shown[0].images[0].data == prompts[0].images[0].data == (folder / "a.png").read_bytes()
    picture(12, 20, seed=1).save(folder / "a.png")
    for rows_of_a_run in (prompts, shown):
        with pytest.raises(InputError, match=r"a\.png has changed since the run started"):
            rows_of_a_run[0]
    assert read(rows).summary.fingerprint != prompts.summary.fingerprint
    assert Demonstrations(*given).fingerprint != shown.fingerprint


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_demonstration_trains_on_its_answers_and_not_on_its_images(seer, folder, family):
    answer = {"role": "assistant", "content": "yes"}
    row = {"messages": [*user("<image>or"), answer, *user("or<image>"), answer], "images": PATHS}
    codec, path = codec_for(seer(family), DataConfig()), write_rows(folder / "rows.jsonl", [row])
    record = Demonstrations(str(path), DataConfig(), codec, codec.source.length_limit)[0]
    messages = [*user([SLOT, TEXT]), answer, *user([TEXT, SLOT]), answer]
    whole = vision.published(seer(family)).tokens(messages, [A, B], add_generation_prompt=False)
    assert record.tokens.tolist() == whole[:-1]  # Without the line's end after the last turn.
    trained = record.response[record.trained_mask()]
    assert codec.decode(trained, special_tokens=True) == "yes<|im_end|>" * 2
