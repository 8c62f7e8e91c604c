"""What a checkpoint keeps of its model's folder, so that an export needs nothing else."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from megatron_rl.errors import InputError
from megatron_rl.models.export import in_shards
from megatron_rl.models.stored.layout import Layout
from megatron_rl.models.stored.slices import FLOAT_TYPES, open_slices
from megatron_rl.models.stored.untrained import Untrained

FILE = "stored_form.json"
FORMAT_VERSION = 1


def write_record(
    checkpoint: Path, layout: Layout, untrained: Untrained, dtype: torch.dtype
) -> None:
    """A model in the plain form needs none."""
    if layout == Layout() and not untrained:
        return

    def write_shards() -> list[str]:
        names: list[str] = []
        for shard in in_shards(untrained.tensors(dtype)):
            names.append(f"untrained_{len(names)}.safetensors")
            save_file(shard, checkpoint / names[-1])
        return names

    files = untrained.save(checkpoint, write_shards) if untrained else []
    record = {"format_version": FORMAT_VERSION, "layout": asdict(layout), "untrained": files}
    (checkpoint / FILE).write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


def read_record(checkpoint: Path) -> tuple[Layout, Untrained] | None:
    if not (path := checkpoint / FILE).exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        layout, files = Layout(**record["layout"]), record["untrained"]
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
