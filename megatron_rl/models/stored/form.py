"""Turns a folder's tensors into plain ones, and plain ones back into the folder's."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.export import in_shards
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.layout import (
    FROZEN_BIAS,
    HEAD,
    FusedPart,
    Fusion,
    Shapes,
    StoredLayout,
    layer_fusions,
)
from megatron_rl.models.stored.precision import in_precision
from megatron_rl.models.stored.slices import FLOAT_TYPES, Slice, open_slices
from megatron_rl.models.stored.untrained import Untrained

FILE = "stored_form.json"
FORMAT_VERSION = 1


class StoredForm:
    """`plain` are the names and shapes of the model's plain tensors."""

    def __init__(
        self,
        architecture: Architecture,
        plain: Shapes,
        layout: StoredLayout,
        untrained: Untrained | None = None,
    ) -> None:
        self.layout, self.untrained = layout, untrained or Untrained()
        self._architecture, self._plain = architecture, plain
        self._fusions: dict[str, Fusion] = {}
        for number, layer in enumerate(architecture.layer_specs):
            own = layer_fusions(layer, f"model.layers.{number}.", plain, fused=layout.fused_experts)
            self._fusions |= {self._renamed(name): fusion for name, fusion in own.items()}
        self._places = {
            part: (name, block, place)
            for name, fusion in self._fusions.items()
            for part, block, place in fusion.parts()
        }

    @classmethod
    def of(
        cls,
        source: ModelSource,
        architecture: Architecture,
        plain: Shapes,
        checkpoint: Path | None = None,
    ) -> "StoredForm":
        """With the weights in `checkpoint`, its record counts first, and nothing is downloaded."""
        if checkpoint and (record := read_record(checkpoint)):
            return cls(architecture, plain, *record)
        if checkpoint and not source.has_weights_here:
            return cls(architecture, plain, StoredLayout())
        stored = source.stored_tensors()
        untrained = {n: own for n, own in stored.items() if n.startswith(architecture.untrained)}
        return cls(architecture, plain, StoredLayout.of(stored, architecture), Untrained(untrained))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the stored names and shapes of the plain tensors."""
        alone = {self._renamed(n): s for n, s in self._plain.items() if n not in self._places}
        alone |= self._architecture.trained_tower
        return alone | {name: fusion.shape for name, fusion in self._fusions.items()}

    def place_of(self, part: str) -> tuple[str, int, Tensor]:
        """Returns the stored tensor that has a plain one, its block, and its rows in that."""
        if part not in self._places:
            return self._renamed(part), 0, torch.arange(self._plain[part][0])
        name, block, place = self._places[part]
        return name, block, self._fusions[name].rows(place)

    def unpack(self, stored: Mapping[str, Slice], model: str) -> dict[str, Any]:
        """Returns the plain tensors, which read when indexed, and any copy of a tied head."""
        self._check(stored, model)
        head = self._renamed(HEAD)
        plain: dict[str, Any] = {HEAD: stored[head]} if head in stored else {}
        plain |= {n: stored[self._renamed(n)] for n in self._plain if n not in self._places}
        for part, (name, block, place) in self._places.items():
            plain[part] = FusedPart(self._fusions[name], stored[name], block, place)
        return plain

    def pack(self, plain: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields each stored tensor as soon as its last part has come. Gradients will do too."""
        begun: dict[str, tuple[Tensor, set[str]]] = {}
        for part, tensor in plain:
            if part not in self._places:  # The tower's kernels are plain as matrices.
                shape = self._architecture.trained_tower.get(part)
                yield self._renamed(part), tensor.view(shape) if shape else tensor
                continue
            name, block, place = self._places[part]
            fusion = self._fusions[name]
            if name not in begun:
                begun[name] = tensor.new_empty(fusion.shape), {n for n, _, _ in fusion.parts()}
            whole, missing = begun[name]
            fusion.write(whole, block, place, tensor)
            missing.remove(part)
            if not missing:
                del begun[name]
                yield name, whole
        for name, (_, missing) in begun.items():
            raise RuntimeError(f"{name} lacks its part {min(missing)}")

    def export(
        self, plain: Iterable[tuple[str, Tensor]], dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields all that the folder had. `dtype` is the export's precision."""
        for name, tensor in self.pack((n, in_precision(n, t, dtype)) for n, t in plain):
            stored_type = FLOAT_TYPES.get(self.layout.narrow_types.get(name, ""))
            # What has trained is never rounded to less than that.
            is_rounded = stored_type == dtype or (stored_type and name.endswith(FROZEN_BIAS))
            yield name, tensor.to(stored_type) if is_rounded else tensor
        yield from self.untrained.tensors(dtype)

    def save(self, checkpoint: Path, dtype: torch.dtype) -> None:
        """Records the folder's form in a checkpoint, for exports. The plain form needs none."""
        if self.layout == StoredLayout() and not self.untrained:
            return

        def write_shards() -> list[str]:
            names: list[str] = []
            for shard in in_shards(self.untrained.tensors(dtype)):
                names.append(f"untrained_{len(names)}.safetensors")
                save_file(shard, checkpoint / names[-1])
            return names

        files = self.untrained.save(checkpoint, write_shards) if self.untrained else []
        layout = asdict(self.layout)
        record = {"format_version": FORMAT_VERSION, "layout": layout, "untrained": files}
        (checkpoint / FILE).write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")

    def _renamed(self, name: str) -> str:
        return self.layout.stored_name(name, self._architecture)

    def _check(self, stored: Mapping[str, Slice], model: str) -> None:
        """Reads only the files' headers, so that every rank refuses alike."""
        expected = self.shapes()
        for name, shape in expected.items():
            if name not in stored:
                raise InputError(f"{model} lacks the tensor {name}")
            found, dtype = tuple(stored[name].get_shape()), stored[name].get_dtype()
            if found != shape:
                raise InputError(
                    f"{model}: {name} has the shape {found}, but config.json gives {shape}"
                )
            if dtype not in FLOAT_TYPES:
                raise InputError(f"{model}: {name} is stored as {dtype}; use unquantized weights")
        for name in sorted(stored.keys() - expected.keys() - {self._renamed(HEAD)}):
            is_derived = name.endswith("rotary_emb.inv_freq")
            if not (is_derived or name.startswith(self._architecture.untrained)):
                raise InputError(
                    f"{model} has the tensor {name}, for which config.json has no place"
                )


def read_record(checkpoint: Path) -> tuple[StoredLayout, Untrained] | None:
    if not (path := checkpoint / FILE).exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        layout, files = StoredLayout(**record["layout"]), record["untrained"]
        is_sound = (
            record["format_version"] == FORMAT_VERSION
            and isinstance(layout.text_model, str)
            and all(dtype in FLOAT_TYPES for dtype in layout.narrow_types.values())
            and all(Path(name).name == name for name in files)
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise InputError(f"{path} is damaged or from a newer release")
    return layout, Untrained(open_slices(checkpoint / name for name in files))
