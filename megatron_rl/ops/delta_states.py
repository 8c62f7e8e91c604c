"""What a gated delta layer gives to every implementation of its recurrence.

Each channel of `mixed` goes through a causal convolution and SiLU. Queries and keys are then
scaled to unit length, and queries also by 1 / sqrt(key_dim). For each token, a value head's matrix
S [key_dim, value_dim] becomes

    S = exp(decay) S
    S = S + strength key (value - key S)    (an outer product)

and the token's result is query S. All results are [tokens, value heads, value_dim].
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

NO_STATE = -1  # As a source, it stands for the zeros before a sequence's first token.


@dataclass(frozen=True)
class DeltaShape:
    """This rank's heads. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def head_channels(self) -> int:
        """A key head's channels are its query, its key, and then its value heads' values."""
        return 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim

    @property
    def channels(self) -> int:
        return self.key_heads * self.head_channels


class DeltaInputs(NamedTuple):
    """All are contiguous."""

    mixed: Tensor  # [tokens, channels], in the model's dtype.
    decay: Tensor  # fp32 [tokens, value heads]: a logarithm, at most 0.
    strength: Tensor  # fp32 [tokens, value heads], from 0 to 1.
    taps: Tensor  # [channels, conv_width], in the model's dtype. The last is for the newest token.
    shape: DeltaShape

    def of_tokens(self, tokens: slice) -> "DeltaInputs":
        mixed, decay, strength, taps, shape = self
        return DeltaInputs(mixed[tokens], decay[tokens], strength[tokens], taps, shape)


@dataclass
class LayerStates:
    """One layer's recurrent states. Kernels find them through `addresses`, as they find pages."""

    matrices: Tensor  # Contiguous fp32 [states, value heads, key_dim, value_dim].
    tails: Tensor  # Contiguous [states, conv_width - 1, channels]: the latest rows of `mixed`.
    addresses: Tensor


class StateRun(NamedTuple):
    """A run of `tokens` in a prefill, which starts from the state `source` and ends in `target`."""

    tokens: int
    source: int
    target: int
