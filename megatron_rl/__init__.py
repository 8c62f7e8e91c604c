"""Reinforcement learning for language models on Megatron-Core.

The names in `__all__` and the command line are the public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from megatron_rl.errors import InputError, Unscorable
from megatron_rl.samples import Completion, Sample, SampleMixin, SamplingParams

if TYPE_CHECKING:
    from megatron_rl.api import train
    from megatron_rl.backends.hf.backend import HFRolloutMixin
    from megatron_rl.backends.hf.generator import HFGenerator
    from megatron_rl.backends.megatron.backend import MegatronRolloutMixin
    from megatron_rl.backends.megatron.generate.generator import MegatronGenerator
    from megatron_rl.backends.megatron.model.stock_model import load_hf_weights
    from megatron_rl.backends.megatron.own_model import (
        forward_backward,
        load_hf_model,
        save_hf_model,
    )
    from megatron_rl.episodes.public import Episodes
    from megatron_rl.ops.token_match import token_match
    from megatron_rl.record import Record
    from megatron_rl.replay.recording import load_rollouts, save_rollouts
    from megatron_rl.run.result import TrainResult

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Episodes",
    "HFGenerator",
    "HFRolloutMixin",
    "InputError",
    "MegatronGenerator",
    "MegatronRolloutMixin",
    "Record",
    "Sample",
    "SampleMixin",
    "SamplingParams",
    "TrainResult",
    "Unscorable",
    "forward_backward",
    "load_hf_model",
    "load_hf_weights",
    "load_rollouts",
    "save_hf_model",
    "save_rollouts",
    "token_match",
    "train",
]

# Loaded on first use: torch and Megatron take seconds to import.
_LAZY = {
    "Episodes": "megatron_rl.episodes.public",
    "HFGenerator": "megatron_rl.backends.hf.generator",
    "HFRolloutMixin": "megatron_rl.backends.hf.backend",
    "MegatronGenerator": "megatron_rl.backends.megatron.generate.generator",
    "MegatronRolloutMixin": "megatron_rl.backends.megatron.backend",
    "Record": "megatron_rl.record",
    "TrainResult": "megatron_rl.run.result",
    "forward_backward": "megatron_rl.backends.megatron.own_model",
    "load_hf_model": "megatron_rl.backends.megatron.own_model",
    "load_hf_weights": "megatron_rl.backends.megatron.model.stock_model",
    "load_rollouts": "megatron_rl.replay.recording",
    "save_hf_model": "megatron_rl.backends.megatron.own_model",
    "save_rollouts": "megatron_rl.replay.recording",
    "token_match": "megatron_rl.ops.token_match",
    "train": "megatron_rl.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
