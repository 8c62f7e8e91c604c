"""What each of a model's layers keeps in the engine's cache."""

from megatron_rl.engine.capacity import KeysAndValues, Latents, LayerShape
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention, GatedDelta, Mixer
from megatron_rl.ops.delta_states import DeltaShape


def cache_shapes(model: Architecture, tp_size: int) -> list[LayerShape]:
    """Returns one TP rank's part of every layer, whichever stage has that layer."""
    return [_cache_shape(layer.mixer, tp_size) for layer in model.layer_specs]


def delta_shape(spec: GatedDelta, tp_size: int) -> DeltaShape:
    heads = spec.key_heads // tp_size, spec.value_heads // tp_size
    return DeltaShape(*heads, spec.key_dim, spec.value_dim, spec.conv_width)


def _cache_shape(mixer: Mixer, tp_size: int) -> LayerShape:
    if isinstance(mixer, Attention):
        return KeysAndValues(max(mixer.kv_heads // tp_size, 1), mixer.head_dim, mixer.window)
    if isinstance(mixer, GatedDelta):
        return delta_shape(mixer, tp_size)
    return Latents(mixer.latent_rank, mixer.rope_dim)
