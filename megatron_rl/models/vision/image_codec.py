"""Turns the marks of images in a rendered text into placeholders, and checks those in tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images, layout_of
from megatron_rl.models.source import ModelSource
from megatron_rl.rows.image_marks import MARK, marked_in, with_marks
from megatron_rl.rows.images import HERE, Image, read_image
from megatron_rl.rows.messages import read_messages
from megatron_rl.samples import Sample, as_messages
from megatron_rl.util.text import counted


class ImageCodec:
    """Every model has one. That of a model which takes only text refuses each image."""

    def __init__(self, source: ModelSource, tokenizer: Any) -> None:
        self._vision, self._tokenizer = source.vision, tokenizer
        self.placeholder: str | None = None
        self.refusal: str | None = None  # Why there can be no images, if there cannot.
        if self._vision:
            self.placeholder = tokenizer.convert_ids_to_tokens(self._vision.placeholders[0])
        if not self.placeholder:
            self.refusal = (
                f"{source.name} takes only text here; images work with SmolVLM, Qwen3-VL and "
                "Qwen3.5, as they are published"
            )

    def placed(self, images: Iterable[Image]) -> Images:
        """Returns them with their layouts."""
        if not (images := tuple(images)):
            return ()
        if self.refusal or not self._vision:
            raise InputError(f"there is an image, and {self.refusal}")
        return tuple(map(self._vision.placed, images))

    def are_in(self, text: str) -> bool:
        return bool(self.placeholder and MARK.search(text))

    def has_placeholder(self, text: bytes) -> bool:
        return self.placeholder is not None and self.placeholder.encode() in text

    def shortened(self, tokens: Sequence[int]) -> list[int]:
        """For people to read: a run of placeholders becomes one."""
        ids = self._vision.placeholders if self._vision else ()
        return [t for n, t in enumerate(tokens) if not (n and t in ids and tokens[n - 1] == t)]

    def expanded(self, text: str, images: Images) -> tuple[str, Images]:
        """Also returns the images that the text shows, which must be among these placed ones."""
        if not (self._vision and self.placeholder):
            return text, ()
        known, pieces = {image.digest: image for image in images}, MARK.split(text)
        shown = []
        for place in range(1, len(pieces), 2):
            if image := known.get(pieces[place]):
                shown.append(image)
            # Any other only looks like a mark.
            own = image and self._vision.text(image, self.placeholder)
            pieces[place] = own or Image(pieces[place]).mark
        return "".join(pieces), tuple(shown)

    def check(self, tokens: Sequence[int], images: Images) -> None:
        """The tokens must have these images' placeholders, and no others."""
        if not self._vision:
            self.placed(images)
            return
        if self.placed(images) != tuple(images):
            raise InputError("its images have the tokens of another model or --processor-kwargs")
        are_placeholders = np.isin(np.asarray(tokens), self._vision.placeholders)
        if are_placeholders.sum() != sum(layout_of(image).tokens for image in images):
            raise InputError(
                f"it has {counted(int(are_placeholders.sum()), 'placeholder')} such as "
                f"{self.placeholder} for {counted(len(images), 'image')}; give each its image, or "
                "take it out of the text"
            )
        if are_placeholders[-1:].any():
            raise InputError("it ends in an image, and must end in text")

    def of_sample(self, sample: Sample) -> Sample:
        """A user's sample may have its images as a row has them."""
        if not sample.images:
            return sample
        read = partial(read_image, paths=HERE)
        prompt, images = sample.prompt, list(map(read, sample.images))
        if not (sample.prompt_tokens or any(marked_in(as_messages(prompt)))):
            messages, images = with_marks(read_messages(as_messages(prompt)), read, images)
            prompt = messages[0]["content"] if isinstance(prompt, str) else messages
        elif not sample.prompt_tokens:
            known = {image.digest: image for image in images}
            images = [known[one] for one in marked_in(as_messages(prompt)) if one in known]
        return replace(sample, prompt=prompt, images=self.placed(images))


def processors_template(source: ModelSource) -> str | None:
    """A server takes the processor's, and the tokenizer's own may have no place for images."""
    if not source.vision or "chat_template.jinja" in source.small_files:
        return None
    return source.vision.settings("chat_template.json").get("chat_template")
