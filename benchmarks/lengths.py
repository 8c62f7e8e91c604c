"""Long-tailed lengths of responses, which depend on a sample's index alone."""

import math
import random
from dataclasses import dataclass
from typing import Any

SIGMA, CAP = 0.8, 4  # The cap is so many times the mean.
_MEDIAN = 0.7465  # Over the mean, which is of the lengths after the cap.


@dataclass(frozen=True)
class Lognormal:
    """A pool trains on whole groups, so it gains least where a group's lengths are independent."""

    mean: int
    correlation: float = 0  # Of the logarithms of two lengths in a group.
    group_size: int = 8

    @property
    def cap(self) -> int:
        return CAP * self.mean

    def of(self, index: int) -> int:
        normal = random.Random(index).normalvariate(0, math.sqrt(1 - self.correlation))
        if self.correlation:
            of_group = random.Random(f"group {index // self.group_size}")
            normal += of_group.normalvariate(0, math.sqrt(self.correlation))
        length = _MEDIAN * self.mean * math.exp(SIGMA * normal)
        return min(max(round(length), 1), self.cap)

    def impose(self, generator: Any) -> None:
        """Rewrites tokens as they come back from the model, so that the engine cannot foresee it.

        The one at a sample's length becomes an EOS, and no other is one.
        """
        run, ends, lengths = generator.runner.run, generator.info.codec.eos_ids, dict[int, int]()
        end, other = min(ends), max(ends) + 1

        def token_of(sequence: Any, drawn: int) -> int:
            if (index := sequence.sample_id) not in lengths:
                lengths[index] = self.of(index)
            if len(sequence.response) + 1 == lengths[index]:
                return end
            return other if drawn in ends else drawn

        def run_with_ends(prefill: Any, sequences: list[Any]) -> Any:
            pending = run(prefill, sequences)

            def collect() -> tuple[list[int], list[float], list[Any]]:
                tokens, log_probs, listed = pending()
                return list(map(token_of, sequences, tokens)), log_probs, listed

            return collect

        generator.runner.run = run_with_ends
