"""What a file in `families/` defines, and helpers for reading a Hugging Face config."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

from megatron_rl.models import families
from megatron_rl.models.layer_specs import Attention, Layer
from megatron_rl.models.vision.processor import Vision


class UnsupportedError(Exception):
    """The config asks for what we do not compute. The message follows the model's name."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """The functions take the config of the text model."""

    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    layer: Callable[[Any, int], Layer]  # Describes the layer of this number, from 0.
    zero_centred_norms: bool = False  # A norm multiplies by 1 + its weight.
    scales_embedding: bool = False  # By the root of the hidden size.
    # Returns the c of a model whose logits are c * tanh(x / c), or None.
    logit_cap: Callable[[Any], float | None] = lambda config: None
    # Returns how the names start of stored tensors that are exported, but never trained.
    untrained: Callable[[Any], tuple[str, ...]] = lambda config: ()
    vision: type[Vision] | None = None  # How it takes images, where its config has a tower.


@cache
def known_families() -> dict[str, Family]:
    """Returns the `FAMILY` of every file in `families/`, by model type."""
    names = (module.name for module in pkgutil.iter_modules(families.__path__))
    found = [import_module(f"{families.__name__}.{name}").FAMILY for name in names]
    return {model_type: family for family in found for model_type in family.model_types}


def attention(config: Any, *, rope_share: float = 1.0, **options: Any) -> Attention:
    """Returns attention with the config's heads. `options` are further fields of `Attention`."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise UnsupportedError("its num_key_value_heads does not divide its num_attention_heads")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    plain = Attention(heads=heads, kv_heads=kv_heads, head_dim=dim, rope_dim=int(dim * rope_share))
    spec = replace(plain, **options)
    if spec.window is not None and spec.window < 1:
        raise UnsupportedError(f"its sliding_window is {spec.window}, not 1 or more")
    # No sequence reaches the end of such a window.
    is_idle = spec.window and spec.window >= config.max_position_embeddings
    return replace(spec, window=None) if is_idle else spec


def layer_config(config: Any, layer: int | str) -> Any:
    """Returns the config as a layer sees it, given its number or its entry in `layer_types`."""
    return config.per_layer_config[layer] if config.is_heterogeneous else config


def layer_type(config: Any, number: int, *known: str) -> str:
    """Returns the layer's entry in `layer_types`, which is "full_attention" or one of `known`."""
    kind = config.layer_types[number]
    if kind not in ("full_attention", *known):
        raise UnsupportedError(f"its layer_types has {kind!r}")
    return kind


def window_of(config: Any, number: int) -> int | None:
    """Returns the layer's window, in a family whose `layer_types` say which layers slide."""
    if layer_type(config, number, "sliding_attention") == "full_attention":
        return None
    if config.sliding_window is None:
        raise UnsupportedError("its layer_types has 'sliding_attention', but it has no window")
    return config.sliding_window


def check_unread(config: Any, **usual: Any) -> None:
    """Refuses other values of keys that transformers ignores, but the model's own code obeys."""
    for key, expected in usual.items():
        if (value := getattr(config, key, expected)) != expected:
            raise UnsupportedError(f"its {key} is {value!r}, not {expected!r}")


def partial_rope(config: Any) -> float:
    return config.rope_parameters.get("partial_rotary_factor", 1.0)
