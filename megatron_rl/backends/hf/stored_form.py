"""How the model's own folder stores it, so that an export is the same model with new weights."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from megatron_rl.backends.hf.model import lasting_tensors
from megatron_rl.backends.towers import with_tower_of
from megatron_rl.models.export import NamedTensors
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.precision import in_precision
from megatron_rl.models.stored.slices import open_slices
from megatron_rl.models.stored.untrained import Untrained

FILE = "untrained.safetensors"


@dataclass(frozen=True)
class HFStoredForm:
    """`untrained` are the folder's tensors that the causal LM lacks, such as a vision tower's."""

    names: list[str] = field(default_factory=list)  # Of all the folder's tensors.
    untrained: Untrained = field(default_factory=Untrained)

    @classmethod
    def of(cls, model: Any, source: ModelSource, checkpoint: Path | None) -> "HFStoredForm":
        own = cls._as_stored(model, source, checkpoint)
        return replace(own, untrained=with_tower_of(checkpoint, source, own.untrained))

    @classmethod
    def _as_stored(cls, model: Any, source: ModelSource, checkpoint: Path | None) -> "HFStoredForm":
        if checkpoint and (checkpoint / FILE).exists():
            untrained = Untrained(open_slices([checkpoint / FILE]))
            with safe_open(checkpoint / FILE, "pt") as file:
                return cls(json.loads(file.metadata()["names"]), untrained)
        if not source.has_weights:
            return cls()
        stored = source.stored_tensors()
        return cls(list(stored), Untrained({n: stored[n] for n in _untrained_names(model, stored)}))

    def save(self, checkpoint: Path, dtype: torch.dtype) -> None:
        """Stores the untrained tensors, so that an export needs nothing but the checkpoint."""

        def write() -> list[str]:
            tensors = dict(self.untrained.tensors(dtype))
            save_file(tensors, checkpoint / FILE, {"names": json.dumps(self.names)})
            return [FILE]

        self.untrained.save(checkpoint, write)

    def tensors(
        self, model: Any, trained: torch.dtype, dtype: torch.dtype, held: NamedTensors | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors to export. Those in the `trained` precision become `dtype`."""
        for name, tensor in self.trained_tensors(model, held):
            copy = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            yield name, in_precision(name, copy, dtype) if copy.dtype == trained else copy
        yield from self.untrained.tensors(dtype)

    def trained_tensors(
        self, model: Any, held: NamedTensors | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's tensors, or `held` in their place, under the folder's names."""
        stored, by_inner_name = set(self.names), {_inner(n, model): n for n in self.names}
        for name, tensor in _as_saved(model, self.names, held):
            yield name if name in stored else by_inner_name.get(_inner(name, model), name), tensor


def _as_saved(
    model: Any, stored: Collection[str], held: NamedTensors | None = None
) -> Iterator[tuple[str, Tensor]]:
    """transformers renames and fuses some models' tensors in memory, and so do some folders.

    Undoing that copies them, so it takes one layer at a time.
    """
    known = {_inner(name, model) for name in stored}
    known.add("lm_head.weight")  # A folder lacks a tied one, and an adapter may have untied it.
    held = held or lasting_tensors(model).items()
    for _, tensors in groupby(held, lambda pair: re.findall(r"\.\d+\.", pair[0])[:1]):
        layer = dict(tensors)
        original = revert_weight_conversion(model, dict(layer))
        fit = (form for form in (original, layer) if all(_inner(n, model) in known for n in form))
        yield from next(fit, original).items()


def _inner(name: str, model: Any) -> str:
    """Returns the name without the wrappers, in which a folder and a causal LM may differ."""
    return re.sub(rf"^((model|language_model|{re.escape(model.base_model_prefix)})\.)+", "", name)


def _untrained_names(model: Any, stored: Collection[str]) -> list[str]:
    saved = {_inner(name, model) for name, _ in _as_saved(model, stored)}
    own = saved | {_inner(name, model) for name in model.state_dict()}  # Tied copies are not new.
    others = [name for name in stored if _inner(name, model) not in own]
    if saved <= {_inner(name, model) for name in stored}:
        return others
    # Some of the others may then be trained tensors in another form.
    unused = model._keys_to_ignore_on_load_unexpected or ()
    return [name for name in others if any(re.search(pattern, name) for pattern in unused)]
