"""How token losses add up to an update's loss.

Each mode is a weight for every token, fixed before the update is split, so neither the number
of ranks nor the micro-batches can change the gradient.
"""

from collections.abc import Sequence


def token_weights(mode: str, token_counts: Sequence[int], max_response_len: int) -> list[float]:
    """Returns the weight of one trained token of each sample, given how many each has."""
    tokens = sum(token_counts)
    sequences = sum(count > 0 for count in token_counts)
    match mode:
        case "token-mean":
            divisors = [tokens] * len(token_counts)
        case "seq-mean-token-mean":
            divisors = [sequences * count for count in token_counts]
        case "seq-mean-token-sum-norm":
            divisors = [sequences * max_response_len] * len(token_counts)
        case _:
            raise ValueError(f"unknown loss aggregation {mode!r}")
    return [1 / divisor if divisor else 0.0 for divisor in divisors]
