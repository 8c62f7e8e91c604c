"""Images as a file stores them: the bytes of each once, and with each sample only its layout."""

from collections.abc import Callable, Iterable
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images, layout_of
from megatron_rl.rows.images import Image, ImageLayout

KEY = "images"


def entries(images: Iterable[Image]) -> list[dict[str, Any]]:
    return [{"digest": image.digest, **layout_of(image)._asdict()} for image in images]


def images_of(listed: Any, data_of: Callable[[str], Any]) -> Images:
    """`data_of` returns an image's bytes by its digest, or None."""
    if not (isinstance(listed, list) and all(map(_is_entry, listed))):
        raise InputError(f"{KEY!r} must list each image's digest and layout")
    images = []
    for entry in listed:
        data = data_of(digest := entry["digest"])
        if not (isinstance(data, bytes) and Image.of(data).digest == digest):
            raise InputError(f"the bytes of its image {digest[:32]} are missing or damaged")
        layout = ImageLayout(*(entry[name] for name in ImageLayout._fields))
        images.append(Image(digest, data, layout=layout))
    return tuple(images)


def _is_entry(entry: Any) -> bool:
    if not (isinstance(entry, dict) and isinstance(entry.get("digest"), str)):
        return False
    return all(type(n := entry.get(name)) is int and n >= 0 for name in ImageLayout._fields)
