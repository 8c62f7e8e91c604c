"""Puts images into messages, and takes them out again.

A message's content stays text, in which each image is a mark with its digest. So whatever compares,
logs or fingerprints messages tells images apart, and the images themselves travel beside them.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import read_nested
from megatron_rl.rows.images import SOURCE_KEYS, Image, is_image, source_in
from megatron_rl.rows.messages import IMAGES, SLOT, Message
from megatron_rl.util.text import counted, excerpt

MARK = re.compile(r"<image:([0-9a-f]{32})>")
_ENDING = re.compile(r"""(?i)\.(?:png|jpe?g|webp|gif|bmp|tiff?|ppm|avif)['"\]]*$""")
_OPEN = object()  # A slot that a column is to fill.

Read = Callable[[Any], Image]


def is_one_image(cell: Any) -> bool:
    """A column may hold one image, a list, or in a table the list's text."""
    is_list = isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell)
    return not (is_list or isinstance(cell, list | tuple))


def images_of_cell(cell: Any, read: Read) -> list[Image]:
    sources = [cell] if is_one_image(cell) else read_nested(cell) if type(cell) is str else cell
    for source in sources:
        if isinstance(source, Mapping) and source_in(source) is None and any(source.values()):
            raise InputError(f"an image needs bytes, a path or a url: {excerpt(repr(source), 80)}")
    return [read(source) for source in sources if source_in(source) not in (None, "")]


def holds_image(cell: Any) -> bool:
    """Whether a cell of any column is an image, a file's name for one, or a list of those."""
    if isinstance(cell, list | tuple):
        return any(map(holds_image, cell))
    if isinstance(cell, Mapping):
        return any(holds_image(cell.get(key)) for key in SOURCE_KEYS)
    if isinstance(cell, str) and "\n" not in cell and _ENDING.search(cell[-10:]):
        # A sentence may end in a file's name too.
        return " " not in cell or "/" in cell or not is_one_image(cell)
    return is_image(cell)


def with_marks(
    messages: Sequence[Message], read: Read, given: Sequence[Image] | None = None
) -> tuple[list[Message], list[Image]]:
    """Returns the messages with a mark for each of their images, and those in order.

    `given` are a column's. They fill the `<image>`s and the parts that have no image of their own,
    or else lead the first user's turn. Without a column, an `<image>` is text.
    """
    slots = [_slots(message, has_column=given is not None) for message in messages]
    open_slots = sum(source is _OPEN for own in slots for source in own)
    if given and not any(slots):
        first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise InputError("the row has images, but no user's turn and no <image> for them")
        led = messages[first] | {"content": SLOT * len(given) + messages[first]["content"]}
        return with_marks([*messages[:first], led, *messages[first + 1 :]], read, given)
    if open_slots != len(given or ()):
        raise InputError(
            f"the prompt has {counted(open_slots, 'place')} for an image, and the row has "
            f"{counted(len(given or ()), 'image')}; see --multimodal-keys"
        )
    marked, images, left = [], [], iter(given or ())
    for message, own in zip(messages, slots, strict=True):
        text, *rest = message["content"].split(SLOT) if own else [message["content"]]
        for source, following in zip(own, rest, strict=True):
            if source is not None:
                images.append(next(left) if source is _OPEN else read(source))
            text += (SLOT if source is None else images[-1].mark) + following
        marked.append({k: v for k, v in message.items() if k != IMAGES} | {"content": text})
    return marked, images


def _slots(message: Message, *, has_column: bool) -> list[Any]:
    """Returns for each `<image>` its source, `_OPEN`, or None where it is only text."""
    if message["role"] == "assistant":
        if IMAGES in message:
            raise InputError("an assistant's turn cannot have an image, as the model writes text")
        return []
    sources = message.get(IMAGES) or [None] * message["content"].count(SLOT)
    as_text = _OPEN if has_column else None
    return [as_text if one is None else _OPEN if source_in(one) is None else one for one in sources]


def marked_in(messages: Iterable[Message]) -> Iterator[str]:
    """Yields the digest of each image that the messages show."""
    for message in messages:
        if message["role"] != "assistant" and isinstance(content := message.get("content"), str):
            yield from MARK.findall(content)


def with_only(known: Container[str], message: Message) -> Message:
    """Text from outside may look like the mark of another image, and then gets a space in it."""
    if "<image:" not in message["content"]:
        return message
    may_show = known if message["role"] != "assistant" else ()
    text = MARK.sub(lambda m: m[0] if m[1] in may_show else f"<image: {m[1]}>", message["content"])
    return message | {"content": text}


def as_parts(content: str, part: Callable[[str], Any]) -> list[Any]:
    """`part` makes an image's part from its digest."""
    return [
        part(piece) if place % 2 else {"type": "text", "text": piece}
        for place, piece in enumerate(MARK.split(content))
        if piece
    ]


class ImagesForUsers:
    """Gives users' code PIL images in place of marks. Each is decoded once."""

    def __init__(self, images: Iterable[Image]) -> None:
        self._known = {image.digest: image for image in images}
        self._pil = cache(lambda digest: self._known[digest].pil())

    def of(self, images: Iterable[Image]) -> list[Any]:
        return [self._pil(image.digest) for image in images]

    def in_columns(self, value: Any) -> Any:
        """Takes a row, or any value in one."""
        if isinstance(value, Mapping):
            return {key: self.in_columns(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self.in_columns, value))
        mark = MARK.fullmatch(value) if isinstance(value, str) else None
        return self._pil(mark[1]) if mark and mark[1] in self._known else value

    def in_prompt(self, prompt: Any, form: Literal["slots", "trl", "openai"]) -> Any:
        """Messages get the parts of that form, or `<image>`. Plain text always gets that."""
        if not isinstance(prompt, list):
            return prompt and MARK.sub(SLOT, prompt)
        return [self._in_message(one, form) if any(marked_in([one])) else one for one in prompt]

    def _in_message(self, message: Message, form: str) -> Message:
        def part(digest: str) -> dict[str, Any]:
            if form == "openai":
                return {"type": "image_url", "image_url": {"url": self._known[digest].data_url()}}
            return {"type": "image", "image": self._pil(digest)}

        text = message["content"]
        return message | {
            "content": MARK.sub(SLOT, text) if form == "slots" else as_parts(text, part)
        }
