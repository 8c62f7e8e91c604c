"""Keeps the libraries' warnings and progress bars out of the run's output, but not the user's."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARIES = (
    "apex",
    "datasets",
    "huggingface_hub",
    "megatron",
    "tensorboard",
    "torch",
    "transformer_engine",
    "transformers",
    "triton",
)


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """Like `silence_libraries`, but gives the caller's warnings and loggers back afterwards."""
    levels = {name: logging.getLogger(name).level for name in _LIBRARIES}
    try:
        with warnings.catch_warnings():
            silence_libraries()
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def silence_libraries() -> None:
    """Call it before importing them. MEGATRON_RL_VERBOSE=1 lets everything through."""
    # Forked workers would warn of it, and ranks already share out the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if os.environ.get("MEGATRON_RL_VERBOSE") == "1":
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Some of theirs are addressed to the caller, and so come from this package's modules.
    modules = "|".join([*_LIBRARIES, r"megatron_rl\.(backends|checkpoint|ops)"])
    warnings.filterwarnings("ignore", module=rf"({modules})(\.|$)")
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    # These set their own level on import.
    os.environ.setdefault("TORCH_LOGS", "-all")
    for name in ("DATASETS", "HF_HUB", "TRANSFORMERS"):
        os.environ.setdefault(f"{name}_VERBOSITY", "error")
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
