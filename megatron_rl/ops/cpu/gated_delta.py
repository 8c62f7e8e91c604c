"""A gated delta layer token by token, in a single call that updates the states in place."""

from torch import Tensor

from megatron_rl.ops.delta_states import DeltaInputs, LayerStates
from megatron_rl.ops.native import launch


def advance(
    inputs: DeltaInputs, states: LayerStates, sources: Tensor, targets: Tensor, bounds: Tensor
) -> Tensor:
    mixed, decay, strength, taps, shape = inputs
    out = mixed.new_empty((len(mixed), shape.value_heads, shape.value_dim))
    tensors = (mixed, decay, strength, taps, out, states.addresses, sources, targets, bounds)
    heads = (shape.key_heads, shape.value_heads // shape.key_heads)
    widths = (shape.key_dim, shape.value_dim, shape.conv_width)
    launch("gated_delta", *tensors, len(sources), *heads, *widths)
    return out
