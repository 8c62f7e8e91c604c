"""What goes into vLLM, and what comes out of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron_rl.config.spec import TopTokens
from megatron_rl.samples import SamplingParams


@dataclass(eq=False)
class ListedRows:
    """Takes what the sampler lists past vLLM, which would return only a token's log-probability.

    A place may be drawn several times, in a prompt or after a wrong guess. The last one counts.
    """

    top: TopTokens
    # By place in the response: the call that waits for a pass's draws, and the row in those.
    pending: dict[int, tuple[Callable[[], list[Tensor]], int]] = field(default_factory=dict)
    rows: list[np.ndarray] = field(default_factory=list)

    def accept(self, places: range) -> None:
        for place in places:
            wait, row = self.pending[place]
            self.rows.append(wait()[0][row, 2:].numpy().copy())
        self.pending = {place: own for place, own in self.pending.items() if place >= places.stop}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ListedRows":
        """vLLM may copy a request's settings, and both ends must have the same object."""
        return self


class Draw(NamedTuple):
    """How a request's tokens are chosen. All that run together have the same `sampling`."""

    sampling: SamplingParams
    noise_stream: int
    prompt_length: int  # A token's place in the response counts from here, whatever its turn.
    given: Sequence[int] = ()  # A response that is to be scored, and not sampled.
    listed: ListedRows | None = None
    banned: tuple[int, ...] = ()  # The placeholders of a model that could take images.


@dataclass(eq=False)
class Completion:
    """One request to vLLM, with what has come back so far."""

    tokens: list[int]  # The whole sequence before it.
    draw: Draw
    max_new_tokens: int
    end_ids: Collection[int] = ()
    first_route: int = 0  # The first input whose experts are wanted.

    sampled: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # Of [inputs, layers, top k].
    cached_tokens: int = 0  # Those that the prefix cache had.
    is_finished: bool = False
