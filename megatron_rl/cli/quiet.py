"""Keeps the libraries' warnings and progress bars out of the run's output."""

import logging
import os
import sys
import warnings


def silence_libraries() -> None:
    """Call before importing them. MEGATRON_RL_VERBOSE=1 lets everything through."""
    # Forked workers would warn of it, and ranks already share out the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if os.environ.get("MEGATRON_RL_VERBOSE") == "1":
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
