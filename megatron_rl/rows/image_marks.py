"""Puts images into messages, and takes them out again.

A message's content stays text, in which each image is a mark with its digest. So whatever compares,
logs or fingerprints messages tells images apart, and the images themselves travel beside them.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import read_nested
from megatron_rl.rows.images import Image, source_in
from megatron_rl.rows.messages import IMAGES, SLOT, Message
from megatron_rl.util.text import counted

MARK = re.compile(r"<image:([0-9a-f]{32})>")
_OPEN = object()  # A slot that a column is to fill.

Read = Callable[[Any], Image]


def is_one_image(cell: Any) -> bool:
    """A column may hold one image, a list, or in a table the list's text."""
    is_list = isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell)
    return not (is_list or isinstance(cell, list | tuple))


def images_of_cell(cell: Any, read: Read) -> list[Image]:
    sources = [cell] if is_one_image(cell) else read_nested(cell) if type(cell) is str else cell
    return [read(source) for source in sources if source_in(source) not in (None, "")]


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


def for_users(
    value: Any, images: Iterable[Image], *, as_urls: bool = False, as_text: bool = False
) -> Any:
    """Returns a prompt, a column or any nest of them with PIL images in place of marks.

    A message's content becomes TRL's parts, or with `as_urls` OpenAI's. With `as_text`, and in
    any other text, a mark becomes `<image>`.
    """
    known = {image.digest: image for image in images}
    decoded: dict[str, Any] = {}

    def pil(digest: str) -> Any:
        if digest not in decoded:
            decoded[digest] = known[digest].pil()
        return decoded[digest]

    def part(digest: str) -> dict[str, Any]:
        if as_urls:
            return {"type": "image_url", "image_url": {"url": known[digest].data_url()}}
        return {"type": "image", "image": pil(digest)}

    def shows(text: Any) -> bool:
        found = MARK.findall(text) if isinstance(text, str) else ()
        return bool(found) and known.keys() >= set(found)

    def changed(item: Any) -> Any:
        if isinstance(item, Mapping) and "role" in item and shows(item.get("content")):
            text = item["content"]
            return {**item, "content": MARK.sub(SLOT, text) if as_text else as_parts(text, part)}
        if type(item) is dict:
            return {key: changed(member) for key, member in item.items()}
        if type(item) is list:
            return list(map(changed, item))
        if shows(item):
            return pil(alone[1]) if (alone := MARK.fullmatch(item)) else MARK.sub(SLOT, item)
        return item

    return changed(value) if known else value
