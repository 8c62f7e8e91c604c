"""What the model is shown of a tool's result: its text, and any images in it."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_rl.rows.images import SOURCE_KEYS, is_image, read_image, source_in
from megatron_rl.rows.messages import IMAGE_PARTS
from megatron_rl.util.text import ends_of

Shown = str | list[dict[str, Any]]  # A message's content, in JSON's types.
_PART_KEYS = {"type", "detail", *SOURCE_KEYS}


def as_shown(result: Any, max_characters: float) -> Shown:
    """A result may be an image, or have images among its texts, in lists and objects."""
    if not has_image(result):
        return ends_of(str(result), max_characters)
    parts = []
    for item in _pieces(result):
        if _is_image(item):
            (image := read_image(item)).pil()  # A broken one is the tool's own error.
            parts.append({"type": "image", "image": image.data_url()})
        else:
            is_part = isinstance(item, Mapping) and item.get("type") == "text"
            text = str(item.get("text") if is_part else item)
            parts.append({"type": "text", "text": ends_of(text, max_characters)})
    return parts


def _pieces(value: Any) -> Iterator[Any]:
    """Takes apart whatever has an image in it, which would otherwise be shown as its repr."""
    if _is_image(value := _unwrapped(value)) or not has_image(value):
        yield value
    elif isinstance(value, Mapping):
        for place, (key, member) in enumerate(value.items()):
            yield "\n" * bool(place) + f"{key}: "
            yield from _pieces(member)
    else:
        for member in value:
            yield from _pieces(member)


def has_image(value: Any) -> bool:
    if _is_image(value := _unwrapped(value)):
        return True
    if isinstance(value, Mapping):
        return any(map(_embeds_image, value.values()))
    return isinstance(value, list | tuple) and any(map(has_image, value))


def _embeds_image(value: Any) -> bool:
    """An object that only links to images, as a search's result may, stays text."""
    if isinstance(value := _unwrapped(value), Mapping):
        is_encoded = _is_image(value) and _is_embedded(source_in(value))
        return is_encoded or any(map(_embeds_image, value.values()))
    return any(map(_embeds_image, value)) if isinstance(value, list | tuple) else is_image(value)


def _is_image(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return is_image(value)
    if value.get("type") not in tuple(IMAGE_PARTS) or (source := source_in(value)) is None:
        return False
    # A link beside other fields, such as a title, is a record about an image.
    return value.keys() <= _PART_KEYS or _is_embedded(source)


def _is_embedded(source: Any) -> bool:
    return is_image(source) or (isinstance(source, str) and source.startswith("data:"))


def _unwrapped(item: Any) -> Any:
    """MCP's SDK has a class for each kind of part, and one for a result with its parts."""
    if not hasattr(item, "model_dump"):
        return item
    if isinstance(parts := getattr(item, "content", None), list):
        return parts
    return item.model_dump() if getattr(item, "type", None) in ("text", "image") else item
