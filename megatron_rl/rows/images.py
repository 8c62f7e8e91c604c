"""An image as its file has it, read from any of the forms that data sets and tools give."""

import base64
import binascii
import hashlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

if TYPE_CHECKING:  # --help and the workers of a run on text would pay for Pillow.
    import PIL.Image

MAX_PIXELS = 2**26
MAX_BYTES = 2**28
# Pillow knows more, and hands some of those to other programs, such as EPS to Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # PNG, JPEG, GIF and WebP.
_SIGNATURES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "source", "base64", "path")
_OWN_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and the values that swap the sides.


class ImageLayout(NamedTuple):
    """The tokens that stand for an image in one model."""

    placeholder: int
    tokens: int
    columns: int = 0  # Of their grid under M-RoPE. With 0, they have positions as text does.


@dataclass(frozen=True)
class Image:
    """Only `data`, `mark` and `pil()` are public. The codec adds the size and the layout."""

    digest: str
    data: bytes = field(default=b"", repr=False, compare=False)
    path: str | None = field(default=None, compare=False)
    size: tuple[int, int] | None = field(default=None, compare=False)  # Upright: width, height.
    layout: ImageLayout | None = None

    @classmethod
    def of(cls, data: bytes, path: str | None = None) -> "Image":
        return cls(hashlib.sha256(data).hexdigest()[:32], data, path)

    @property
    def mark(self) -> str:
        """What stands for it in the text of a message."""
        return f"<image:{self.digest}>"

    def pil(self) -> "PIL.Image.Image":
        """Returns what the model sees: the first frame, upright, in RGB, on white."""
        with self._opened() as opened:
            return _as_rgb(opened)

    def measured(self) -> "Image":
        if self.size:
            return self
        with self._opened() as opened:
            # Pillow's size of a TIFF is upright already.
            is_turned = opened.format != "TIFF" and opened.getexif().get(_ORIENTATION) in _TURNED
            return replace(self, size=opened.size[::-1] if is_turned else opened.size)

    def data_url(self) -> str:
        with self._opened() as opened:
            kind = "image/jpeg" if opened.format == "MPO" else opened.get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.data).decode()}"

    def without_data(self) -> "Image":
        return replace(self, data=b"")

    def with_data(self) -> "Image":
        """Reads its file again, if it has been kept without."""
        if self.data or not self.path:
            return self
        if (fresh := _read_file(Path(self.path))).digest != self.digest:
            raise InputError(f"the image {self.path} has changed since the run started")
        return replace(self, data=fresh.data)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import PIL.Image

        name = f"the image {self.path}" if self.path else "an image"
        too_large = InputError(f"{name} has over {MAX_PIXELS:,} pixels; scale it down")
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            yield opened
        except InputError:
            raise
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except PIL.UnidentifiedImageError:
            raise InputError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}") from None
        except Exception as error:  # Each decoder has errors of its own.
            raise InputError(f"cannot decode {name}: {excerpt(error, 200)}") from None


@dataclass(frozen=True)
class ImagePaths:
    """Where a row's paths start. With `only_within`, they may lead nowhere else."""

    folder: Path = Path()
    only_within: tuple[Path, ...] = ()

    def find(self, name: str) -> Path:
        path = Path(os.path.normpath((self.folder / name).absolute()))
        if self.only_within and not any(map(path.is_relative_to, self.only_within)):
            raise InputError(
                f"the image {excerpt(name)} is not among the data set's own files; download the "
                "data set, and name its file"
            )
        return self.folder / name if not self.only_within else path


HERE = ImagePaths()


def read_image(source: Any, paths: ImagePaths | None = None) -> Image:
    """Decodes nothing but a PIL image. Without `paths`, it opens no file. It never fetches."""
    source = source_in(source)
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes | bytearray):
        return Image.of(bytes(source))
    if is_pil(source):
        return _of_pil(source)
    if _is_pixels(source):
        import PIL.Image

        return _of_pil(PIL.Image.fromarray(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"an image must be a path, bytes or a PIL image, not {excerpt(repr(source), 60)}"
        )
    text = os.fspath(source)
    if text.startswith(("data:", *_BASE64_STARTS)):
        return _of_base64(text.partition(",")[2] if text.startswith("data:") else text)
    if paths is None:
        raise InputError(f"an image must come as a data: URL, and not as {excerpt(text, 60)}")
    if "://" in (name := text.removeprefix("file://")):
        raise InputError(f"the image {excerpt(text, 80)} is a URL, and none is fetched; save it")
    name = name if name == text else unquote(name)
    return _read_file(paths.find(str(Path.home() / name[2:]) if name.startswith("~/") else name))


def source_in(value: Any) -> Any:
    """Unwraps `datasets`' images and the parts of messages. A part may be only a place for one."""
    while isinstance(value, Mapping):
        for key in filter(value.get, _OWN_SIZES):
            raise InputError(f"an image's own {key!r} is not applied; see --processor-kwargs")
        if isinstance(data := value.get("data"), str):  # Anthropic's and MCP's.
            return f"data:,{data}"
        value = next((own for own in map(value.get, SOURCE_KEYS) if _is_pixels(own) or own), None)
    return value


def is_image(value: Any) -> bool:
    """Whether it is the image itself, in a form that nothing else has."""
    if isinstance(value, bytes | bytearray):
        return _SIGNATURES.match(value) is not None
    if isinstance(value, str):
        return value.startswith("data:image/") or (
            value.startswith(_BASE64_STARTS) and len(value) > 64 and " " not in value
        )
    return is_pil(value) or _is_pixels(value)


def _is_pixels(value: Any) -> bool:
    """As Gymnasium renders a frame."""
    is_array = type(value).__name__ == "ndarray" and value.dtype == "uint8"
    return is_array and value.ndim == 3 and value.shape[2] in (3, 4)


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _read_file(path: Path) -> Image:
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise InputError(f"the image {path} must be a file of at most {MAX_BYTES >> 20} MB")
        return Image.of(path.read_bytes(), str(path.absolute()))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or excerpt(error)
        raise InputError(f"cannot read the image {excerpt(path, 200)}: {cause}") from None


def _of_base64(text: str) -> Image:
    try:
        return Image.of(base64.b64decode(text))
    except (binascii.Error, ValueError):
        raise InputError(f"an image is not valid base64: {excerpt(text, 40)}") from None


def _of_pil(image: Any) -> Image:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"an image has over {MAX_PIXELS:,} pixels; scale it down")
    file = io.BytesIO()
    try:
        _as_rgb(image).save(file, "PNG", compress_level=1)
    except (OSError, ValueError, SystemError) as error:
        raise InputError(f"cannot decode an image: {excerpt(error, 200)}") from None
    return Image.of(file.getvalue())


def _as_rgb(image: Any) -> "PIL.Image.Image":
    """Pillow's own conversion clips 16 bits to white, and shows what lies under transparency."""
    import numpy as np
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its numbers have no known range; save it with 8 or 16 bits")
        # Pillow makes mode I of an array of plain integers, which may well be of 8 bits.
        shift = 0 if image.mode == "I" and values.max() < 2**8 else 8
        image = PIL.Image.fromarray((values >> shift).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image
