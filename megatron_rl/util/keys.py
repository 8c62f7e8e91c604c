"""Counter-based randomness: the same keys give the same bits on any machine and version."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray


def derive_seed(*parts: int | str) -> int:
    """Returns a 64-bit seed for one purpose, independent of every other purpose's."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def mix(key: ArrayLike, counters: ArrayLike) -> NDArray[np.uint64]:
    """Returns SplitMix64's output at each counter, from the state `key`."""
    steps = np.asarray(counters).astype(np.uint64) + np.uint64(1)
    z = np.asarray(key, dtype=np.uint64) + steps * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def permutation(count: int, seed: int) -> NDArray[np.intp]:
    return np.argsort(mix(seed, np.arange(count)), kind="stable")
