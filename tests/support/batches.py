"""Fixed samples for the parity tests."""

import random

from megatron_rl import Sample
from tests.support.steps import Experience


def _tokens(rng, count):
    return tuple(rng.randrange(3, 64) for _ in range(count))


def experiences():
    """Responses of 1, 2, 7 and 13 tokens, one fully masked and one in part, on shared prompts."""
    rng = random.Random(0)
    short, long, single = _tokens(rng, 5), _tokens(rng, 21), _tokens(rng, 1)
    rows = [
        (short, 1, None, 1.3),
        (short, 2, None, -0.7),
        (short, 7, None, 0.4),
        (long, 13, None, -1.1),
        (long, 4, (0, 0, 0, 0), 5.0),
        (long, 5, (1, 0, 0, 1, 0), 0.9),
        (single, 3, None, 0.0),
    ]
    made = []
    for prompt, length, mask, advantage in rows:
        # A log-ratio of 200 at every masked place, which must change nothing.
        behaviour = [-rng.uniform(3, 5) if not mask or mask[i] else -200.0 for i in range(length)]
        sample = Sample(
            prompt_tokens=prompt,
            response_tokens=_tokens(rng, length),
            loss_mask=mask,
            rollout_log_probs=tuple(behaviour),
        )
        made.append(Experience(sample, advantage))
    return made


def prompts():
    """Lengths on both sides of a page's boundary."""
    rng = random.Random(1)
    return [Sample(prompt_tokens=_tokens(rng, length)) for length in (1, 2, 16, 17, 18, 35)]
