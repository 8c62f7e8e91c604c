"""Sequences under generation.

A prompt's last token starts the sequence's own pages, and the rest is a prefix that its group
shares. So prefill samples nothing, and no page is ever both shared and written.
"""

from dataclasses import dataclass, field

from megatron_rl.engine.cache import pages_for
from megatron_rl.samples import FinishReason


@dataclass(frozen=True)
class Request:
    """`sample_id` keys the noise."""

    sample_id: int
    prompt: tuple[int, ...]
    max_new_tokens: int

    @property
    def prefix_pages(self) -> int:
        return pages_for(len(self.prompt) - 1)

    @property
    def own_pages(self) -> int:
        return pages_for(self.max_new_tokens)


@dataclass(eq=False)
class Prefix:
    tokens: tuple[int, ...]
    unfinished: int = 0
    pages: list[int] | None = None


@dataclass(eq=False)
class Rollout:
    request: Request
    prefix: Prefix
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def next_input(self) -> int:
        return self.tokens[-1] if self.tokens else self.request.prompt[-1]
