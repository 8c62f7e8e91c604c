"""The kinds of row in the table of peers' flags, and the functions that read their values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.config.learning import BatchConfig

Target = Literal["transformer", "optimizer", "ddp"]
Parse = Callable[[str], Any] | None  # None: a switch.
Given = Mapping[str, Any]

GENERATOR_TP = "rl_inference_tensor_model_parallel_size"
GENERATOR_PP = "rl_inference_pipeline_model_parallel_size"


@dataclass(frozen=True)
class PassThrough:
    """Sets `field` of megatron-core's configs to the flag's value, or for a switch to `sets`."""

    targets: tuple[Target, ...]
    field: str
    parse: Parse = None
    sets: Any = True
    needs: Literal["transformer_engine"] | None = None


@dataclass(frozen=True)
class ArchitectureFlag:
    """Is pasted from a model's script, and checked against the model's own config."""

    parse: Parse = None


@dataclass(frozen=True)
class IgnoredFlag:
    """Changes nothing here, and start-up prints why. `only` limits its values."""

    why: str
    parse: Parse = None
    only: tuple[Any, ...] = ()
    many: bool = False


@dataclass(frozen=True)
class CompanionFlag:
    """A switch that a peer needs beside the setting `target`. Here that setting is enough."""

    target: str
    parse: None = None


@dataclass(frozen=True)
class MappedFlag:
    """Stands for the setting `target`. `convert` raises ValueError for a value it cannot map."""

    target: str
    parse: Parse
    convert: Callable[[Any, Given], Given] | None = None

    def settings(self, value: Any, given: Given) -> Given:
        return self.convert(value, given) if self.convert else {self.target: value}


PeerFlag = PassThrough | ArchitectureFlag | IgnoredFlag | CompanionFlag | MappedFlag


def converted(target: str, parse: Parse, convert: Callable[[Any, Given], Any]) -> MappedFlag:
    return MappedFlag(target, parse, lambda value, given: {target: convert(value, given)})


def in_steps(samples: int, given: Given) -> int:
    """Megatron-LM counts a sample again in each pass over a step's rollouts."""
    batch = BatchConfig.of(given)
    return -(-samples // (batch.samples_per_step * batch.grpo_iterations))


def update_size(updates: int, given: Given) -> int:
    return -(-BatchConfig.of(given).samples_per_step // updates)


def engine_layout(ranks: int, given: Given) -> Given:
    """An engine of slime's has one stage, whatever the trainer has, unless it is told more."""
    depth = given.get(GENERATOR_PP, 1)
    if ranks % depth:
        raise ValueError(f"is not a multiple of the generator's {depth} pipeline stages")
    return {GENERATOR_TP: ranks // depth, GENERATOR_PP: depth}


def router_dtype(word: str) -> str:
    if word not in ("fp32", "fp64"):
        raise ValueError("fp32 or fp64")
    return word


_RUN_OF_LAYERS = re.compile(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?")


def layers_with_experts(pattern: str, layers: int) -> list[int]:
    """Reads --moe-layer-freq: a period, or a 0 or 1 for each layer, as in `[0]*3+[1]*58`."""
    if re.fullmatch(r"[1-9]\d{0,3}", pattern):
        return [int(layer % int(pattern) == 0) for layer in range(layers)]
    marks: list[int] = []
    for run in re.sub(r"^\((.*)\)$", r"\1", pattern.replace(" ", "")).split("+"):
        if not (found := _RUN_OF_LAYERS.fullmatch(run)):
            raise ValueError("a period, or a 0 or 1 for each layer, as in [0]*3+[1]*58")
        marks += list(map(int, found[1].split(","))) * int(found[2] or 1)
    return marks


def layer_pattern(word: str) -> str:
    layers_with_experts(word, 0)
    return word
