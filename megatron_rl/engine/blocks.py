"""Hands out the cache's pages."""

from megatron_rl.engine.sequences import Prefix, Sequence


def pages_for(page_size: int, *runs: int) -> int:
    """Returns the pages for these runs of tokens, each of which starts on a fresh page."""
    return sum(-(-tokens // page_size) for tokens in runs)


def headroom(running: int) -> int:
    """Returns the pages that a new sequence leaves free, or it would lose its own again at once."""
    return running // 2


def pages_to_run(
    page_size: int, prompts: list[tuple[int, ...]], response_tokens: int, max_running: int
) -> int:
    """Returns so many pages that no sequence ever waits for one."""
    running = min(len(prompts), max_running)
    prefixes = sorted((len(prompt) - 1 for prompt in set(prompts)), reverse=True)[:running]
    return pages_for(page_size, *prefixes, *[response_tokens] * running) + headroom(running)


class BlockManager:
    """A sequence with pages of its own also holds its prefix's.

    A prefix that none holds stays cached for the rest of its group, until its pages are needed.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.total = self.free = pages  # `free` counts the pages of idle prefixes too.
        self.page_size = page_size
        self._unused = list(range(pages, 0, -1))  # Page 0 is the spare one that padding writes to.
        self._idle: dict[Prefix, None] = {}  # The longest idle first.

    def missing(self, sequence: Sequence, own_tokens: int) -> int:
        """Returns the free pages that the sequence would take, with so many tokens of its own."""
        shared = 0 if sequence.prefix.holders else len(sequence.prefix.tokens)
        return pages_for(self.page_size, shared, own_tokens) - len(sequence.pages)

    def grow(self, sequence: Sequence, own_tokens: int) -> None:
        prefix = sequence.prefix
        self.free -= self.missing(sequence, own_tokens)
        self._idle.pop(prefix, None)
        prefix.holders += not sequence.pages
        for pages, tokens in ((prefix.pages, len(prefix.tokens)), (sequence.pages, own_tokens)):
            while len(pages) * self.page_size < tokens:
                pages.append(self._take())

    def add_page(self, sequence: Sequence) -> None:
        """For a sequence that already has pages."""
        self.free -= 1
        sequence.pages.append(self._take())

    def take_back(self, sequence: Sequence) -> None:
        if not sequence.pages:
            return
        self.free += len(sequence.pages)
        self._unused += sequence.pages
        sequence.pages, sequence.cached = [], 0
        sequence.prefix.holders -= 1
        if not sequence.prefix.holders:
            self.free += len(sequence.prefix.pages)
            self._idle[sequence.prefix] = None

    def forget_idle_prefixes(self) -> None:
        for prefix in list(self._idle):
            self._forget(prefix)

    def _take(self) -> int:
        while not self._unused:
            self._forget(next(iter(self._idle)))
        return self._unused.pop()

    def _forget(self, prefix: Prefix) -> None:
        del self._idle[prefix]
        self._unused += prefix.pages
        prefix.pages, prefix.cached = [], 0
