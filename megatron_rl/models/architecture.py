"""A model as its family describes it. What Megatron would compute wrongly is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_rl.errors import InputError
from megatron_rl.models.family import Family, UnsupportedError, known_families, layer_config
from megatron_rl.models.layer_specs import MLP, Attention, Experts, GatedDelta, Layer
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.models.vision.processor import Vision
from megatron_rl.models.vision.tower import tower_shapes
from megatron_rl.samples import Sample

# The others change with a sequence's length, so a cached key would go out of date.
_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_MAY_VARY = {"head_dim", "num_key_value_heads"}  # In a config's `per_layer_config`.

T = TypeVar("T")


@dataclass(frozen=True)
class Rope:
    """RoPE's frequencies, from transformers, since Megatron's own scalings fix some parameters."""

    parameters: Mapping[str, Any]  # As the config has them.
    frequencies: torch.Tensor = field(compare=False, repr=False)
    gain: float = 1.0  # YaRN multiplies the cosines and sines by this.

    @classmethod
    def of(cls, config: Any, width: int, layer_type: str = "full_attention") -> "Rope":
        """`width` is how many dimensions of a head the model's layers turn."""
        config = layer_config(config, layer_type)
        is_by_type = layer_type in config.rope_parameters
        parameters = dict(config.rope_parameters.get(layer_type, config.rope_parameters))
        if (kind := parameters["rope_type"]) not in _TYPES:
            raise UnsupportedError(f"its rope_type is {kind!r}, not one of {', '.join(_TYPES)}")
        head_dim = getattr(config, "head_dim", None)
        head_dim = head_dim or config.hidden_size // config.num_attention_heads
        share = parameters.get("partial_rotary_factor", 1)
        # The proportional kind spans a whole head, and has frequencies of 0 beyond its share.
        spanned = head_dim if kind == "proportional" else int(head_dim * share)
        if width and (spanned != width or width % 2):
            raise UnsupportedError(f"its partial_rotary_factor of {share} does not fit its heads")
        if kind != "default":
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](
                config, layer_type=layer_type if is_by_type else None
            )
            return cls(parameters, frequencies, float(gain))
        exponents = torch.arange(0, width, 2).float() / width
        return cls(parameters, 1.0 / parameters["rope_theta"] ** exponents)


@dataclass(frozen=True)
class Architecture:
    """Parts of one kind are alike, as Megatron has only one config. See `_check_alike`."""

    layer_specs: tuple[Layer, ...]
    hidden_size: int
    ffn_size: int  # The config's width of an MLP, even where every layer has experts.
    vocab_size: int
    padding_id: int | None  # transformers gives this token's embedding no gradient as an input.
    max_positions: int
    norm_epsilon: float
    zero_centred_norms: bool
    tied: bool
    rope: Rope
    local_rope: Rope | None  # For the layers that ask for it.
    embedding_scale: float
    logit_cap: float | None
    untrained: tuple[str, ...]  # How the names start of stored tensors that are only passed on.
    has_value_head: bool = False  # In place of the output layer.
    vision: Vision | None = field(default=None, compare=False)

    @classmethod
    def of(cls, source: ModelSource, *, as_critic: bool = False) -> "Architecture":
        source = source.with_frozen_tower if as_critic else source
        try:
            own = cls._read(_family_of(source.config, any_head=as_critic), source)
            return replace(own, tied=False, has_value_head=True) if as_critic else own
        except UnsupportedError as problem:
            raise InputError(
                f"{source.name} cannot be trained on Megatron: {problem}. Try --train-backend hf"
            ) from None

    @classmethod
    def _read(cls, family: Family, source: ModelSource) -> "Architecture":
        config = source.config.get_text_config()
        if varying := sorted(set(config.per_layer_attributes or ()) - _MAY_VARY):
            raise UnsupportedError(f"its per_layer_config has {varying[0]}")
        if dropout := config.attention_dropout:
            raise UnsupportedError(
                f"its attention_dropout is {dropout}; set it to 0 in config.json"
            )
        layers = tuple(family.layer(config, n) for n in range(config.num_hidden_layers))
        _check_activation(config, layers[0].mlp)
        _check_alike(layers)
        for experts in {layer.mlp for layer in layers if isinstance(layer.mlp, Experts)}:
            _check_experts(experts)
        if (cap := family.logit_cap(config)) is not None and not cap > 0:
            raise UnsupportedError(f"its final_logit_softcapping is {cap}, and not above 0")
        width, local_width = (max(_turned(layers, local=own), default=0) for own in (False, True))
        padding_id = config.pad_token_id
        return cls(
            layer_specs=layers,
            hidden_size=config.hidden_size,
            ffn_size=getattr(config, "intermediate_size", None) or layers[0].mlp.ffn_size,
            vocab_size=config.vocab_size,
            padding_id=None if padding_id is None else padding_id % config.vocab_size,
            max_positions=config.max_position_embeddings,
            norm_epsilon=config.rms_norm_eps,
            zero_centred_norms=family.zero_centred_norms,
            tied=source.is_tied,
            rope=Rope.of(config, width),
            local_rope=Rope.of(config, local_width, "sliding_attention") if local_width else None,
            embedding_scale=config.hidden_size**0.5 if family.scales_embedding else 1.0,
            logit_cap=cap,
            untrained=_untrained(family.untrained(config), source.vision),
            vision=source.vision,
        )

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @cached_property
    def trained_tower(self) -> dict[str, tuple[int, ...]]:
        """The stored names and shapes of the tower's tensors, if they are among the parameters."""
        return tower_shapes(self.vision) if self.vision and self.vision.is_trained else {}

    def part(self, kind: type[T]) -> T | None:
        """Returns the first mixer or MLP of this kind, if any layer has one."""
        parts = (part for layer in self.layer_specs for part in (layer.mixer, layer.mlp))
        return next((part for part in parts if isinstance(part, kind)), None)

    @property
    def attentions(self) -> list[Attention]:
        """Each that differs from the earlier ones."""
        mixers = dict.fromkeys(layer.mixer for layer in self.layer_specs)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @property
    def widest_head(self) -> int:
        return max((own.head_dim for own in self.attentions), default=0)

    @property
    def experts(self) -> Experts | None:
        return self.part(Experts)

    @property
    def expert_layers(self) -> list[int]:
        return [n for n, layer in enumerate(self.layer_specs) if isinstance(layer.mlp, Experts)]

    @property
    def mlp_bias(self) -> bool:
        return any(part and part.bias for part in (self.part(MLP), self.experts))

    @property
    def has_gelu(self) -> bool:
        return any(layer.mlp.gelu for layer in self.layer_specs)

    @property
    def windows(self) -> list[int | None]:
        mixers = (layer.mixer for layer in self.layer_specs)
        return [mixer.window if isinstance(mixer, Attention) else None for mixer in mixers]

    @property
    def has_alike_layers(self) -> bool:
        """Whether every layer has tensors of the same names and shapes."""
        kinds = {(type(layer.mixer), type(layer.mlp)) for layer in self.layer_specs}
        heads = {(own.kv_heads, own.head_dim, own.values_from_keys) for own in self.attentions}
        return len(kinds) == 1 and len(heads) <= 1

    @property
    def length_limit(self) -> LengthLimit:
        return LengthLimit("max_position_embeddings", self.max_positions)

    def padded_vocab_size(self, multiple: int) -> int:
        return -(-self.vocab_size // multiple) * multiple

    def check_routes(self, sample: Sample) -> None:
        """What a recording has for a layer without experts is never used."""
        assert self.experts
        if sample.routes is None:
            raise InputError("it has no rollout_routed_experts, which routing replay needs")
        routes = sample.routes.array()
        if routes.shape[1:] == (self.layers, self.experts.top_k):
            ranked = np.sort(routes[:, self.expert_layers])
            if ((ranked >= 0) & (ranked < self.experts.count)).all() and np.diff(ranked).all():
                return
        raise InputError("its rollout_routed_experts are not this model's")


def _untrained(starts: tuple[str, ...], vision: Vision | None) -> tuple[str, ...]:
    tower = [f"{part}." for part in vision.parts] if vision else []
    others = tuple(start for start in starts if start not in tower)
    return others if vision and vision.is_trained else (*others, *tower)


def _family_of(config: Any, *, any_head: bool) -> Family:
    known = known_families()
    if (family := known.get(config.model_type)) is None:
        raise UnsupportedError(
            f"its model_type is {config.model_type!r}, not one of {', '.join(known)}"
        )
    is_other = config.architectures and not set(config.architectures) & set(family.architectures)
    if is_other and not any_head:
        raise UnsupportedError(
            f"its architectures are {config.architectures}, not {' or '.join(family.architectures)}"
        )
    return family


def _check_activation(config: Any, mlp: MLP | Experts) -> None:
    key, names = "hidden_act", ["silu", "swish"]
    if mlp.gelu:
        key, names = "hidden_activation", ["gelu_pytorch_tanh"]
    if (name := getattr(config, key)) not in names:
        raise UnsupportedError(f"its {key} is {name!r}, not {names[0]!r}")


def _turned(layers: tuple[Layer, ...], *, local: bool) -> set[int]:
    """Returns the widths that one of the two RoPEs is asked to turn."""
    mixers = (layer.mixer for layer in layers if getattr(layer.mixer, "local_rope", False) == local)
    return {mixer.rope_dim for mixer in mixers if not isinstance(mixer, GatedDelta)} - {0}


def _check_alike(layers: tuple[Layer, ...]) -> None:
    """Only attention may vary: in having the window, in its RoPE, and in its keys and values."""
    parts = {part for layer in layers for part in (layer.mixer, layer.mlp)}
    attentions = [part for part in parts if isinstance(part, Attention)]
    kinds = parts.difference(attentions)
    sizes = {(part.local_rope, part.kv_heads, part.head_dim) for part in attentions}
    varying = ["window", "rope_dim", "local_rope", "kv_heads", "head_dim", "values_from_keys"]
    same: dict[str, Any] = dict.fromkeys(varying)
    kinds |= {replace(part, **same) for part in attentions}
    windows = {part.window for part in attentions if part.window}
    # Each of the two RoPEs serves one size of head.
    is_mixed = len(sizes) > len({local for local, *_ in sizes})
    is_mixed |= any(len(_turned(layers, local=own)) > 1 for own in (False, True))
    if len(kinds) > len(set(map(type, kinds))) or len(windows) > 1 or is_mixed:
        raise UnsupportedError("its layers of one kind differ in their sizes or settings")
    mlps = {layer.mlp for layer in layers}
    shared = {MLP(ffn_size=0, gelu=m.gelu) for m in mlps if isinstance(m, Experts) and m.shared}
    forms = {(m.bias, getattr(m, "clamp", None), m.gelu) for m in mlps | shared}
    if len(forms) > 1:
        raise UnsupportedError("its MLPs and experts differ in their biases or their activation")


def _check_experts(experts: Experts) -> None:
    if experts.top_k == 1 and experts.normalises:
        raise UnsupportedError("its num_experts_per_tok is 1, which leaves its router no gradient")
    groups, used = experts.groups or (1, 1)
    size = experts.count // max(groups, 1)
    if size * groups != experts.count or used > groups or size < 2 or used * size < experts.top_k:
        raise UnsupportedError(
            f"a token cannot choose {experts.top_k} of its {experts.count} experts "
            f"from {used} of {groups} equal groups"
        )
