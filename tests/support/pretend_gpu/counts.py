"""Counts what costs time on a real GPU."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

_OPEN = []


@dataclass(eq=False)
class Counts:
    # The host's waits for the card, by line, such as "megatron_rl/engine/engine.py:87".
    syncs: Counter = field(default_factory=Counter)
    # Work queued on the card: "aten.mm", "triton.NAME", "nccl.allreduce_" or "graph.replay".
    launches: Counter = field(default_factory=Counter)
    # Calls that torch.compile would compile, by the function's qualified name.
    compiled: Counter = field(default_factory=Counter)


@contextmanager
def counting():
    """Yields the counts of all this process's threads. Blocks may be nested."""
    counts = Counts()
    _OPEN.append(counts)
    try:
        yield counts
    finally:
        _OPEN.remove(counts)


def count_launch(name):
    for counts in _OPEN:
        counts.launches[name] += 1


def count_compiled(name):
    for counts in _OPEN:
        counts.compiled[name] += 1


def count_sync():
    for counts in _OPEN:
        counts.syncs[_calling_line()] += 1


def _calling_line():
    """The innermost line that is neither torch's nor the pretend GPU's."""
    frame, skipped = sys._getframe(), ("torch.", "contextlib.", f"{__package__}.")
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(skipped):
        frame = frame.f_back
    depth = frame.f_globals.get("__name__", "").count(".") + 1
    parts = frame.f_code.co_filename.split("/")
    depth += parts[-1] == "__init__.py"
    return f"{'/'.join(parts[-depth:])}:{frame.f_lineno}"
