"""Decodes a data set's images at start-up, on other threads than the one that reads its rows."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from megatron_rl.data.sources import RowSource
from megatron_rl.errors import InputError
from megatron_rl.image_tokens import layout_of
from megatron_rl.rows.images import Image
from megatron_rl.util.text import counted

_THREADS = 8


class ImageChecks:
    """Only decoding finds a file that was cut short. Each image is decoded once."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._pending: deque[tuple[RowSource, int, Future[None]]] = deque()
        self._tokens: dict[str, int] = {}

    def add(self, images: Iterable[Image], source: RowSource, number: int) -> None:
        for image in images:
            if image.digest not in self._tokens:
                self._tokens[image.digest] = layout_of(image).tokens
                self._pending.append((source, number, self._threads.submit(_decode, image)))
        self.wait(leaving=2 * _THREADS)

    def wait(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            source, number, decoded = self._pending.popleft()
            try:
                decoded.result()
            except InputError as error:
                raise source.refusal(number, error) from None

    @property
    def most_tokens(self) -> int:
        return max(self._tokens.values(), default=0)

    def __str__(self) -> str:
        return f"{counted(len(self._tokens), 'image')} of up to {self.most_tokens:,} tokens"


def _decode(image: Image) -> None:
    image.pil()
