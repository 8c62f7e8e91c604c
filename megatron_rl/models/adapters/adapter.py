"""What an adapter consists of, under names that no backend or layout changes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.util.keys import derive_seed

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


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

    def count_parameters(self, *, of_experts: bool) -> int:
        chosen = (p for p in self.projections.values() if bool(p.experts) == of_experts)
        return sum(p.rank * (p.inputs + p.outputs) * (p.experts or 1) for p in chosen)

    def initial(self, pair: Pair) -> tuple[Tensor, Tensor]:
        """A new A is drawn as PEFT draws it, but from the seed and its name alone. B is 0."""
        own = pair.projection
        if self.stored is None:
            rng = torch.Generator().manual_seed(derive_seed(self.seed, pair.names[0]) % 2**63)
            bound = own.inputs**-0.5
            a = torch.empty(own.rank, own.inputs).uniform_(-bound, bound, generator=rng)
            return a, torch.zeros(own.outputs, own.rank)
        a, b = (self.stored[f"{own.key}.lora_{side}.weight"] for side in "AB")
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
            joined[f"{own.key}.lora_A.weight"] = torch.cat(a)
            joined[f"{own.key}.lora_B.weight"] = torch.stack(b, dim=2).flatten(1)
        return joined

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are in PEFT's form."""
        folder.mkdir(exist_ok=True)
        save_file(dict(tensors), folder / WEIGHTS_FILE, metadata={"format": "pt"})
        text = json.dumps(self.settings, indent=2, sort_keys=True) + "\n"
        (folder / CONFIG_FILE).write_text(text, encoding="utf-8")
