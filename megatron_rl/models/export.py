"""Writes a folder that transformers loads.

The files other than the weights are copied, with edits only for what training changed. transformers
would save them in its own release's form, which older releases and other servers misread.
"""

import filecmp
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import GenerationConfig

from megatron_rl.errors import InputError, RunError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import WEIGHTS_FILE, WEIGHTS_INDEX, ModelSource, with_rotary_share
from megatron_rl.models.stored.slices import without_quantization
from megatron_rl.util.files import check_writable, superseded_path
from megatron_rl.util.text import excerpt

MANIFEST = "megatron_rl_export.json"
FORMAT_VERSION = 1
SHARD_BYTES = 4 * 2**30
_STAGING = ".megatron_rl_staging"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def check_export_folder(folder: Path, flag: str) -> None:
    """Refuses a folder that holds anything, unless it holds an export of ours."""
    check_writable(folder, flag)
    if (folder / MANIFEST).exists():
        _exported_files(folder)
    elif folder.exists() and any(path.name != _STAGING for path in folder.iterdir()):
        raise InputError(
            f"{flag} {folder} is not empty and is not an earlier export; choose a new folder"
        )


def write_export(
    folder: Path, tensors: NamedTensors, codec: Codec, adapter: Adapter | None = None
) -> Path | None:
    """`adapter` is the one that the tensors have merged into them."""

    def fill(staging: Path) -> None:
        dtype = _write_weights(staging, tensors)
        write_model_files(staging, codec, dtype, is_untied=bool(adapter and adapter.unties))

    return write_folder(folder, fill)


def write_adapter(
    folder: Path, adapter: Adapter, tensors: Mapping[str, torch.Tensor], codec: Codec
) -> None:
    """The base's template, tokenizer or processor would give other tokens than it learned."""
    adapter.write(folder, tensors)
    changes = (codec.own_chat_template, codec.own_eos_token, codec.more_eos_ids)
    if any(changes) or codec.mended_tokenizer_config or codec.source.has_own_processor:
        _write(folder, _tokenizer_files(codec))


def is_fp32_export(source: ModelSource) -> bool:
    return (source.folder / MANIFEST).exists() and source.config.dtype == torch.float32


def write_folder(folder: Path, fill: Callable[[Path], None]) -> Path | None:
    """Returns where it has moved an earlier export that differs. Other files are left alone."""
    staging = folder / _STAGING
    remove_unfinished_export(folder)
    try:
        staging.mkdir(parents=True)
        fill(staging)
        return _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or excerpt(error, 200)
        raise RunError(f"cannot write the export {folder}: {cause}") from None
    finally:
        remove_unfinished_export(folder)


def remove_unfinished_export(folder: Path) -> None:
    shutil.rmtree(folder / _STAGING, ignore_errors=True)


def _write_weights(staging: Path, tensors: NamedTensors) -> torch.dtype:
    """Returns the first tensor's type, since the trained ones come first."""
    shards, dtypes, total_bytes = [], [], 0
    for number, shard in enumerate(in_shards(tensors)):
        save_file(shard, staging / str(number), metadata={"format": "pt"})
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        dtypes.append(next(iter(shard.values())).dtype)

    weight_map = {}
    for number, names in enumerate(shards):
        numbered = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        file = numbered if len(shards) > 1 else WEIGHTS_FILE
        (staging / str(number)).rename(staging / file)
        weight_map.update(dict.fromkeys(names, file))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (staging / WEIGHTS_INDEX).write_bytes(_as_json(index))
    return dtypes[0]


def in_shards(tensors: NamedTensors) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _publish(staging: Path, folder: Path) -> Path | None:
    new = sorted(str(p.relative_to(staging)) for p in staging.rglob("*") if p.is_file())
    old = _exported_files(folder)
    for name in new:
        if name not in old and (folder / name).exists():
            raise InputError(f"the export would replace {folder / name}, which it did not write")
    if old == new and filecmp.cmpfiles(staging, folder, new, shallow=False)[0] == new:
        return None
    # Old files go first, so that a kill here leaves files missing, never two models mixed.
    moved = _set_aside(folder, [name for name in old if (folder / name).exists()])
    (staging / MANIFEST).write_bytes(_as_json({"format_version": FORMAT_VERSION, "files": new}))
    for name in [MANIFEST, *new]:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    return moved


def _set_aside(folder: Path, names: list[str]) -> Path | None:
    if not names:
        return None
    folder = folder.resolve()
    aside = superseded_path(folder / "export")
    with suppress(InputError):  # It stays inside where it could not be renamed to the outside.
        check_writable(folder.parent, "")
        aside = aside if folder.is_mount() else superseded_path(folder)
    aside.mkdir()
    shutil.copy(folder / MANIFEST, aside)
    for name in names:
        (aside / name).parent.mkdir(exist_ok=True)
        (folder / name).rename(aside / name)
    return aside


def _exported_files(folder: Path) -> list[str]:
    path = folder / MANIFEST
    if not path.exists():
        return []
    try:
        manifest = json.loads(path.read_bytes())
        version, files = manifest["format_version"], manifest["files"]
        inside = all(
            not Path(name).is_absolute() and ".." not in Path(name).parts for name in files
        )
    except (ValueError, KeyError, TypeError):
        version, inside = None, False
    if version != FORMAT_VERSION or not inside:
        raise InputError(f"{path} is damaged or from a newer release; choose a new folder")
    return files


def write_model_files(
    folder: Path, codec: Codec, dtype: torch.dtype, *, is_untied: bool = False
) -> None:
    files = _tokenizer_files(codec)
    original = json.loads(stored := codec.source.small_files["config.json"])
    config = _with_dtype(with_rotary_share(without_quantization(original)), dtype)
    config = _untied(config) if is_untied else config
    _write(folder, files | {"config.json": stored if config == original else _as_json(config)})


def _tokenizer_files(codec: Codec) -> dict[str, bytes]:
    """Returns all but the config, with which transformers would take an adapter for a model."""
    source, files = codec.source, dict(codec.source.small_files)

    def edit(name: str, edited: dict[str, Any]) -> None:
        if name not in files or edited != json.loads(files[name]):
            files[name] = _as_json(edited)

    del files["config.json"]
    generation = source.generation_config
    generation = generation or GenerationConfig.from_model_config(source.config).to_diff_dict()
    edit("generation_config.json", _with_eos_ids(generation, codec.eos_ids))
    if codec.mended_tokenizer_config:
        edit("tokenizer_config.json", codec.mended_tokenizer_config)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if codec.own_eos_token and name in files:
            edit(name, json.loads(files[name]) | {"eos_token": codec.own_eos_token})
    if template := codec.own_chat_template:
        files = {name: data for name, data in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = template.encode()
        for name in ("tokenizer_config.json", "processor_config.json"):
            if "chat_template" in (settings := json.loads(files.get(name, "{}"))):
                edit(name, settings | {"chat_template": template})
    return files


def _as_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The key was renamed in transformers 4.56, and the config keeps the one that it has."""

    def changed(part: dict[str, Any], otherwise: list[str]) -> dict[str, Any]:
        keys = [key for key in ("torch_dtype", "dtype") if key in part] or otherwise
        return part | dict.fromkeys(keys, str(dtype).removeprefix("torch."))

    config = changed(config, ["torch_dtype"])
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = changed(config["text_config"], [])
    return config


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    nested = {"text_config": _untied(text)} if isinstance(text, dict) else {}
    return config | {"tie_word_embeddings": False} | nested


def _with_eos_ids(generation: dict[str, Any], ids: frozenset[int]) -> dict[str, Any]:
    """`generate` must stop wherever a response stopped in training."""
    listed = generation.get("eos_token_id")
    listed = [listed] if isinstance(listed, int) else list(listed or [])
    missing = sorted(ids - set(listed))
    return generation | {"eos_token_id": listed + missing} if missing else generation
