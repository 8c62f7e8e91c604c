"""RoPE's frequencies. Megatron's own scalings fix some parameters, so transformers' are used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.models.family import UnsupportedError

# The others change with a sequence's length, so a cached key would go out of date.
_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    parameters: Mapping[str, Any]  # As the config has them.
    frequencies: torch.Tensor = field(compare=False, repr=False)
    gain: float = 1.0  # YaRN multiplies the cosines and sines by this.

    @classmethod
    def of(cls, config: Any, width: int) -> "Rope":
        """`width` is how many dimensions of a head the model's layers turn."""
        parameters = dict(config.rope_parameters)
        if (kind := parameters["rope_type"]) not in _TYPES:
            raise UnsupportedError(f"its rope_type is {kind!r}, not one of {', '.join(_TYPES)}")
        head_dim = getattr(config, "head_dim", None)
        head_dim = head_dim or config.hidden_size // config.num_attention_heads
        share = parameters.get("partial_rotary_factor", 1)
        if width and (int(head_dim * share) != width or width % 2):
            raise UnsupportedError(f"its partial_rotary_factor of {share} does not fit its heads")
        if kind != "default":
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
            return cls(parameters, frequencies, float(gain))
        exponents = torch.arange(0, width, 2).float() / width
        return cls(parameters, 1.0 / parameters["rope_theta"] ** exponents)
