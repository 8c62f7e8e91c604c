"""The cache's three kinds of block, and how many of each a run of tokens takes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import le
from typing import NamedTuple

from megatron_rl.engine.shapes import KeysAndValues, LayerShape
from megatron_rl.ops.delta_states import DeltaShape

PREFILL_TOKENS = 4096
KINDS = PAGES, WINDOW_PAGES, STATES = range(3)
_UNLIMITED = 2**40


class Blocks(NamedTuple):
    """A number for each kind of block. One block serves all the layers of its kind."""

    pages: int = 0  # For layers that see the whole past.
    window_pages: int = 0
    states: int = 0

    def fit_in(self, room: Iterable[int]) -> bool:
        return all(map(le, self, room))


def kind_of(shape: LayerShape) -> int:
    if isinstance(shape, DeltaShape):
        return STATES
    return WINDOW_PAGES if isinstance(shape, KeysAndValues) and shape.window else PAGES


def pages_for(page_size: int, *runs: int) -> int:
    """Returns the pages for these runs of tokens, each of which starts on a fresh page."""
    return sum(-(-tokens // page_size) for tokens in runs)


@dataclass(frozen=True)
class Footprint:
    """A run of tokens takes one block of each kind for each of its pages, up to `limits`."""

    page_size: int
    limits: Blocks

    @classmethod
    def of(cls, shapes: Collection[LayerShape], page_size: int) -> "Footprint":
        """Takes the whole model's layers, so that every stage of a pipeline counts alike."""
        kinds = set(map(kind_of, shapes))
        windows = {s.window for s in shapes if isinstance(s, KeysAndValues) and s.window}
        if len(windows) > 1:
            raise ValueError(f"the cache serves one size of window, and not {sorted(windows)}")
        # A page is written while those before it hold the rest of its first token's window.
        window_pages = 1 + pages_for(page_size, windows.pop() - 1) if windows else 0
        limits = Blocks(_UNLIMITED if PAGES in kinds else 0, window_pages, int(STATES in kinds))
        return cls(page_size, limits)

    def blocks_for(self, *runs: int) -> Blocks:
        pages = [pages_for(self.page_size, tokens) for tokens in runs]
        return Blocks(*(sum(min(count, limit) for count in pages) for limit in self.limits))

    def headroom(self, running: int) -> Blocks:
        """Returns what a new sequence leaves free, or it would lose its own again at once."""
        return Blocks(*(running // 2 if limit > 1 else 0 for limit in self.limits))

    def blocks_to_run(
        self, prompts: list[tuple[int, ...]], response_tokens: int, max_running: int
    ) -> Blocks:
        """Returns so many blocks that no sequence ever waits for one."""
        running = min(len(prompts), max_running)
        prefixes = sorted((len(prompt) - 1 for prompt in set(prompts)), reverse=True)[:running]
        return self.without_waiting(prefixes, [response_tokens] * running)

    def most_blocks(self, max_running: int) -> Blocks:
        """Returns `blocks_to_run` for prompts and responses of any length."""
        return self.without_waiting([_UNLIMITED] * max_running, [_UNLIMITED] * max_running)

    def without_waiting(self, prefixes: list[int], responses: list[int]) -> Blocks:
        """Returns the blocks with which responses of these lengths all run behind such prefixes."""
        held = self.blocks_for(*prefixes, *responses)
        # While its chunk is computed, a prefix borrows the pages that it has beyond a window's.
        beyond = pages_for(self.page_size, *prefixes) - self.blocks_for(*prefixes).window_pages
        borrowed = min(beyond, pages_for(self.page_size, PREFILL_TOKENS))
        spare = Blocks(window_pages=borrowed if self.limits.window_pages else 0)
        return Blocks(*map(sum, zip(held, self.headroom(len(responses)), spare, strict=True)))
