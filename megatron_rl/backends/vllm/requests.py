"""What goes into vLLM, and what comes out of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megatron_rl.samples import SamplingParams


class Draw(NamedTuple):
    """How a request's tokens are chosen. All that run together have the same `sampling`."""

    sampling: SamplingParams
    noise_stream: int
    prompt_length: int  # A token's place in the response counts from here, whatever its turn.
    given: Sequence[int] = ()  # A response that is to be scored, and not sampled.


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
