"""Images from tools, environments and agents, under a scripted model."""

from contextlib import closing
from importlib.util import find_spec

import pytest

from megatron_rl import Episodes
from megatron_rl.episodes.results import as_shown
from tests.fixtures import seeing
from tests.support import talkers, vision
from tests.support.scripts import Speaker, observations

SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def speaker(seer):
    return Speaker(seer("qwen3_vl", template=talkers.template_of("qwen3_vl")))


@pytest.fixture(scope="module")
def tools():
    with closing(Episodes(tools=[seeing.look, seeing.give])) as episodes:
        yield episodes


def giving(speaker, tools, form, **settings):
    call = talkers.hermes("give", "\n", form=form)
    return speaker.play(tools, [[call, "Done."]], **settings)[0]


def pixels(sample):
    return [image.pil().tobytes() for image in sample.images]


def test_a_screenshot_has_the_tokens_that_transformers_gives_it(speaker, tools):
    call, row = talkers.hermes("look", "\n", side=2), vision.rows()[4]
    (sample,) = speaker.play(tools, [[call, "Done."]], rows=[row])
    messages = [
        {"role": "user", "content": [SLOT, text(row["prompt"])]},
        {"role": "assistant", "content": call},
        {"role": "tool", "content": [text("here:"), SLOT]},
        {"role": "assistant", "content": "Done."},
    ]
    images = [row["image"], seeing.screenshot(2)]
    expected = vision.published(speaker.codec.source.folder).tokens(
        messages, images, tools=tools.runner._toolkit.schemas, add_generation_prompt=False
    )
    assert [*sample.prompt_tokens, *sample.response_tokens] == expected[:-1]
    assert pixels(sample) == [image.tobytes() for image in images]
    assert [len(request.images) for request in speaker.requests if request.turn] == [1, 1]


@pytest.mark.parametrize(
    "form", ["pil", "bytes", "url", "trl", "mcp", "array", "array part", "webp", "nested"]
)
def test_a_tool_may_return_an_image_in_any_form(speaker, tools, form):
    sample = giving(speaker, tools, form)
    assert pixels(sample) == [seeing.screenshot(2).tobytes()]
    assert observations(sample) == [sample.images[0].mark]


def test_an_image_within_an_object_is_shown_in_its_place(speaker, tools):
    sample = giving(speaker, tools, "object")
    assert pixels(sample) == [seeing.screenshot(2).tobytes()]
    words = ["status:", "ok", "page:", "shot:", sample.images[0].mark]
    assert observations(sample)[0].split() == words


def test_an_object_shows_the_parts_that_it_holds_and_not_those_that_it_links_to(speaker, tools):
    for form in ("content", "titled"):
        assert pixels(giving(speaker, tools, form)) == [seeing.screenshot(2).tobytes()]
    for form in ("links", "records", "files"):
        assert observations(giving(speaker, tools, form)) == [str(seeing.give(form))]


def test_a_result_of_mcps_sdk_shows_its_parts():
    types = pytest.importorskip("mcp.types")
    url = seeing.give("url")
    image = types.ImageContent(type="image", data=url.partition(",")[2], mimeType="image/png")
    result = types.CallToolResult(content=[types.TextContent(type="text", text="here"), image])
    assert as_shown(result, 100) == [text("here"), SLOT | {"image": url}]


def test_a_long_result_is_cut_around_its_image(speaker, tools):
    sample = giving(speaker, tools, "long", max_tool_response_len=40)
    (result,) = observations(sample)
    assert len(sample.images) == 1 and sample.images[0].mark in result and len(result) < 90


@pytest.mark.parametrize(
    "form, shown",
    [("path", "must come as a data: URL"), ("broken", "cannot decode"), ("forged", "<image: 000")],
)
def test_a_result_that_is_no_image_shows_none(speaker, tools, form, shown):
    sample = giving(speaker, tools, form)
    assert shown in observations(sample)[0] and not sample.images and not sample.failure
    assert speaker.codec.source.placeholders[0] not in sample.response_tokens


def test_a_model_that_takes_only_text_fails_the_episode_by_name(talker, tools):
    assert "takes only text" in giving(Speaker(talker("qwen2_5")), tools, "pil").failure


@pytest.mark.parametrize("environment", [seeing.Screen, seeing.Game])
def test_an_environment_gets_the_rows_images_and_may_open_with_its_own(speaker, environment):
    with closing(Episodes(environment=environment)) as episodes:
        (sample,) = speaker.play(episodes, [["Done."]], rows=vision.rows()[:1])
    assert sample.reward == 12 and pixels(sample)[1:] == [seeing.screenshot(3).tobytes()]


def test_an_agent_that_drops_old_screenshots_gets_a_segment_for_each(speaker):
    with closing(Episodes(agent=seeing.forgetful_agent)) as episodes:
        samples = speaker.play(episodes, [["a", "b"]], rows=vision.rows()[:1])
    own = vision.rows()[0]["images"][0].tobytes()
    expected = [[own, seeing.screenshot(side).tobytes()] for side in (2, 3)]
    assert list(map(pixels, samples)) == expected


@pytest.mark.skipif(not find_spec("anthropic"), reason="needs the SDKs")
def test_every_api_takes_an_image_and_none_fetches_or_opens_one(speaker):
    rows = [{"prompt": "x", "api": api} for api in ("chat", "responses", "anthropic")]
    rows += [
        {"prompt": "x", "api": "chat", "url": url} for url in ("http://127.0.0.1:9/a", __file__)
    ]
    with closing(Episodes(agent=seeing.sdk_agent)) as episodes:
        *good, fetched, opened = speaker.play(episodes, [["a"]] * 5, rows=rows)
    messages = [{"role": "user", "content": [text("see"), SLOT]}]
    expected = vision.published(speaker.codec.source.folder).tokens(
        messages, [seeing.screenshot(2)]
    )
    assert [list(sample.prompt_tokens) for sample in good] == [expected] * 3
    assert "must come as a data: URL" in fetched.failure and "data: URL" in opened.failure
