"""What one rank keeps of the past, for each kind of layer."""

from dataclasses import dataclass

from megatron_rl.ops.delta_states import DeltaShape


@dataclass(frozen=True)
class KeysAndValues:
    """With a `window`, a token sees that many tokens, its own included."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class Latents:
    """One key of `rank + rope_dim` numbers for all the heads. Its first `rank` are the value."""

    rank: int
    rope_dim: int


LayerShape = KeysAndValues | Latents | DeltaShape
