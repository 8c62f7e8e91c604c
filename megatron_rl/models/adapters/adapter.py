"""What an adapter consists of, under names that no backend or layout changes."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

from megatron_rl.errors import InputError
from megatron_rl.models.source import ModelSource
from megatron_rl.util.keys import derive_seed
from megatron_rl.util.text import excerpt

PEFT_PREFIX = "base_model.model."
_NAME_LISTS = ("target_modules", "target_parameters", "exclude_modules")
_PATTERNS = ("rank_pattern", "alpha_pattern")

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class PublishedClass:
    """The class that is served, where that holds a vision tower too.

    The text model trains as a causal LM. PEFT skips a tensor whose name the model lacks, so
    an adapter with that LM's names would do nothing on this class.
    """

    name: str
    library: str
    modules: Mapping[str, str]  # The published name of each module of the causal LM.

    @classmethod
    def of(cls, source: ModelSource, causal: Any) -> "PublishedClass | None":
        """Returns None where the causal LM is the published class."""
        config, own_class, tower = (
            source.config,
            type(causal),
            source.vision and source.vision.parts,
        )
        is_published = (
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), own_class) is own_class
        )
        if is_published and not tower:
            return None
        with torch.device("meta"):
            whole = AutoModelForImageTextToText.from_config(deepcopy(config))
        theirs = {module: name for name, module in whole.named_modules()}
        ours = {module: name for name, module in causal.named_modules()}
        # The text model is what holds the embedding.
        inner, outer = (
            names[model.get_input_embeddings()].rpartition(".")[0]
            for names, model in ((ours, causal), (theirs, whole))
        )
        modules = {
            name: outer + name.removeprefix(inner)
            for name in ours.values()
            if name.startswith(f"{inner}.")
        }
        modules |= {name: name for name in ours.values() if name.startswith(tower or ())}
        modules[ours[causal.get_output_embeddings()]] = theirs[whole.get_output_embeddings()]
        return cls(type(whole).__name__, type(whole).__module__, modules)

    def settings(self, causal: Mapping[str, Any], targets: Iterable[str]) -> dict[str, Any]:
        """Lists the targets by their full names, which neither the tower nor the causal LM has."""
        return _renamed_settings(causal, self.modules) | {
            "target_modules": sorted(self.modules[name] for name in targets),
            "exclude_modules": None,
            "layers_to_transform": None,
            "layers_pattern": None,
            # Without a task, AutoPeftModel takes this class.
            "task_type": None,
            "auto_mapping": {"base_model_class": self.name, "parent_library": self.library},
        }

    def as_causal(
        self, settings: Mapping[str, Any], tensors: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Renames to the causal LM's names, and keeps those that already are."""
        back = {theirs: ours for ours, theirs in self.modules.items()}
        back |= {f"language_model.{ours}": ours for ours in self.modules}  # Gemma's older names.
        own, targets = _renamed_settings(settings, back), settings.get("target_modules")
        if isinstance(targets, str):
            matches = {back[name] for name in back if re.fullmatch(targets, name)}
            own["target_modules"] = sorted(matches) or targets
        elif isinstance(targets, list):
            # PEFT shortens each name to an ending that tells it from the tower's.
            endings = tuple(f".{target}" for target in targets if "language_model" in str(target))
            own["target_modules"] += [back[name] for name in back if name.endswith(endings)]
        return own, self._of_the_text_model(_renamed_tensors(tensors, back))

    def _of_the_text_model(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Short names match the tower too, whose pairs change nothing after training on text."""
        starts = tuple(f"{PEFT_PREFIX}{module}." for module in self.modules)
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(starts)}
        for name in sorted(tensors.keys() - own.keys()):
            up = tensors.get(name.replace(".lora_A.", ".lora_B."))
            if ".lora_" not in name or up is None or up.any():
                raise InputError(
                    f"its {excerpt(name)} changes a part beside the text model; see "
                    "--train-vision-tower, or merge the adapter with PEFT and pass the result as "
                    "--hf-checkpoint"
                )
        return own


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    owner = name
    while owner and owner not in modules:
        owner = owner.rpartition(".")[0]
    return modules.get(owner, "") + name.removeprefix(owner)


def _renamed_tensors(tensors: Mapping[str, Any], modules: Mapping[str, str]) -> dict[str, Any]:
    return {
        PEFT_PREFIX + _renamed(name.removeprefix(PEFT_PREFIX), modules): tensor
        for name, tensor in tensors.items()
    }


def _renamed_settings(settings: Mapping[str, Any], modules: Mapping[str, str]) -> dict[str, Any]:
    renamed = dict(settings)
    for key, value in settings.items():
        if key in _NAME_LISTS and isinstance(value, list):
            renamed[key] = [_renamed(name, modules) for name in value]
        elif key in _PATTERNS and isinstance(value, dict):
            renamed[key] = {_renamed(name, modules): own for name, own in value.items()}
    return renamed


class Vocabulary(NamedTuple):
    """The names of the two weights that have a row for each token."""

    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"
    is_tied: bool = False


@dataclass(frozen=True)
class Projection:
    """One adapted weight of the transformers model. Stacked experts have a pair each."""

    weight: str  # Its name there.
    key: str  # How the names of its two tensors start in PEFT's file.
    inputs: int
    outputs: int
    rank: int
    scale: float
    experts: int = 0
    is_parameter: bool = False  # It is one of `target_parameters`, and no module.
    is_embedding: bool = False  # Its inputs are the tokens, so its weight gains the transpose.

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of A and B in PEFT's file."""
        form = "{}.lora_embedding_{}" if self.is_embedding else "{}.lora_{}.weight"
        return tuple(form.format(self.key, side) for side in "AB")

    @property
    def pairs(self) -> list["Pair"]:
        return [Pair(self, expert) for expert in range(self.experts)] or [Pair(self, None)]


@dataclass(frozen=True)
class Pair:
    """Adds `scale` x B A to a matrix. A is [rank, inputs], and B is [outputs, rank]."""

    projection: Projection
    expert: int | None

    @property
    def names(self) -> tuple[str, str]:
        stem = self.projection.weight.removesuffix(".weight")
        stem += "" if self.expert is None else f".{self.expert}"
        return f"{stem}.lora_A", f"{stem}.lora_B"


@dataclass(frozen=True)
class Adapter:
    """`settings` are PEFT's. Without `stored`, which is in PEFT's form, the adapter is new."""

    settings: Mapping[str, Any]
    projections: Mapping[str, Projection]  # By the name of the weight.
    seed: int
    stored: Mapping[str, Tensor] | None = None
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    published: PublishedClass | None = None
    base_copies: Mapping[str, Tensor] = field(default_factory=dict)  # Saved with it, by weight.
    stored_mlp: str = "mlp"  # What the published files, and so vLLM, call a layer's `mlp`.

    @property
    def unties(self) -> bool:
        """As in PEFT, a pair on a tied weight acts in one place, so the merged model has two."""
        embedding, head, is_tied = self.vocabulary
        return is_tied and not self.projections.keys().isdisjoint((embedding, head))

    @property
    def fingerprint(self) -> str:
        """A digest of its initial values. New adapters are alike, as they change nothing yet."""
        if self.stored is None:
            return "a new adapter"
        digest = xxhash.xxh3_64()
        for name in sorted(self.stored):
            digest.update(self.stored[name].float().numpy().tobytes())
        return digest.hexdigest()

    @property
    def pairs(self) -> Iterator[Pair]:
        return (pair for projection in self.projections.values() for pair in projection.pairs)

    @property
    def description(self) -> str:
        """Equal for adapters that differ only in their values."""
        shapes = sorted((p.weight, p.rank, p.scale) for p in self.projections.values())
        return (
            f"rank {self.settings['r']}, alpha {self.settings['lora_alpha']:g}, on "
            f"{len(shapes)} weights ({xxhash.xxh3_64_hexdigest(repr(shapes).encode())[:8]})"
        )

    def count_parameters(self) -> int:
        projections = self.projections.values()
        return sum(p.rank * (p.inputs + p.outputs) * (p.experts or 1) for p in projections)

    def initial(self, pair: Pair) -> tuple[Tensor, Tensor]:
        """A new pair is drawn as PEFT draws it, but from the seed and its name alone."""
        own = pair.projection
        if self.stored is None:
            rng = torch.Generator().manual_seed(derive_seed(self.seed, pair.names[0]) % 2**63)
            if own.is_embedding:
                b = torch.randn(own.outputs, own.rank, generator=rng)
                return torch.zeros(own.rank, own.inputs), b
            bound = own.inputs**-0.5
            a = torch.empty(own.rank, own.inputs).uniform_(-bound, bound, generator=rng)
            return a, torch.zeros(own.outputs, own.rank)
        a, b = (self.stored[key] for key in own.keys)
        place, count = pair.expert or 0, own.experts or 1
        return a.chunk(count)[place], b[:, place::count]

    def initial_tensors(self) -> dict[str, Tensor]:
        named = (zip(pair.names, self.initial(pair), strict=True) for pair in self.pairs)
        return {name: tensor for both in named for name, tensor in both}

    def in_peft_form(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """PEFT stacks the experts' A by rows, and interleaves the columns of their B."""
        joined = {}
        for own in self.projections.values():
            a, b = zip(*([tensors[name] for name in pair.names] for pair in own.pairs), strict=True)
            joined[own.keys[0]] = torch.cat(a)
            joined[own.keys[1]] = torch.stack(b, dim=2).flatten(1)
        return joined

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are in PEFT's form."""
        folder.mkdir(exist_ok=True)
        settings = self.settings
        if self.published:
            own = self.projections.values()
            modules = [p.weight.removesuffix(".weight") for p in own if not p.is_parameter]
            settings = self.published.settings(settings, modules)
            tensors = _renamed_tensors(tensors, self.published.modules)
        # PEFT reads either name, but vLLM skips transformers' own without a word.
        tensors = {k.replace(".mlp.", f".{self.stored_mlp}."): v for k, v in tensors.items()}
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        text = json.dumps(settings, indent=2, sort_keys=True) + "\n"
        (folder / CONFIG_FILE).write_text(text, encoding="utf-8")
