"""The tool of the episodes' benchmark. It is async, since TRL runs plain tools one by one."""

import asyncio
import os
import random

KEYS = range(100, 164)
LONGEST_WAIT = "BENCHMARK_LONGEST_WAIT"


def share_of_longest_wait(key: int) -> float:
    """The keys' waits are spread evenly on a log scale, over a factor of a hundred."""
    return 100 ** (KEYS.index(key) / (len(KEYS) - 1) - 1)


async def lookup(key: int) -> str:
    """Looks a key up in the archive.

    Args:
        key: The number of the entry.
    """
    await asyncio.sleep(float(os.environ[LONGEST_WAIT]) * share_of_longest_wait(key))
    words = ["red", "green", "north", "south", "river", "stone", "old", "new", "house", "road"]
    return " ".join(random.Random(key).choices(words, k=24))
