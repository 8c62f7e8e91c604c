"""`megatron-rl export`."""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config import AdapterConfig, ModelConfig, ModelSettings
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import whole_number
from megatron_rl.config.storage import EXPORT_DTYPE_HELP, EXPORT_DTYPES
from megatron_rl.errors import InputError
from megatron_rl.util.text import printable


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="megatron-rl export",
        description="Write a checkpoint of any layout as a Hugging Face folder, on the CPU.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="iter_N, or --save")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--ckpt-step", type=explained(whole_number), help="default: the latest")
    parser.add_argument(
        "--hf-checkpoint",
        help="the model of a Megatron-LM checkpoint, or an adapter's base if that has moved",
    )
    parser.add_argument("--dtype", choices=EXPORT_DTYPES, help=EXPORT_DTYPE_HELP)
    args = parser.parse_args(argv)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("export runs in one process; start it without torchrun")
    silence_libraries()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # One GPU may not hold what many trained.
    folder = _export(args.checkpoint, args.ckpt_step, args.hf_checkpoint, args.out, args.dtype)
    print(printable(f"exported {folder} to {args.out}"))
    return 0


def _export(
    path: Path, step: int | None, hf_checkpoint: str | None, out: Path, dtype: str | None
) -> Path:
    import torch

    from megatron_rl.checkpoint.dcp_io import read_metadata
    from megatron_rl.checkpoint.manifest import ADAPTER_FILES, MANIFEST, MODEL_FILES, Manifest
    from megatron_rl.checkpoint.resume import weights_folder
    from megatron_rl.checkpoint.store import find_checkpoint
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.export import check_export_folder, write_export
    from megatron_rl.models.source import ModelSource
    from megatron_rl.models.stored.precision import Precision
    from megatron_rl.run.assembly import backend_module
    from megatron_rl.runtime.job import joined
    from megatron_rl.runtime.ranks import Ranks

    check_export_folder(out, "OUT")
    _check_apart(hf_checkpoint, out)
    found = find_checkpoint(path, step)
    if found and (found / ADAPTER_FILES).is_dir():
        _export_merged(found, hf_checkpoint, out, dtype)
        return found
    folder = weights_folder(path, step, Ranks())
    if hf_checkpoint is None and not (folder / MODEL_FILES).is_dir():
        raise InputError(f"{folder} has no model config; name the model with --hf-checkpoint")
    source = ModelSource(hf_checkpoint or folder / MODEL_FILES)
    if source.vision:
        source = source.with_images(source.vision.changes_in(folder / MODEL_FILES))
    codec = Codec(source)
    stored = read_metadata(folder).state_dict_metadata.items()
    dtypes = {e.properties.dtype for k, e in stored if hasattr(e, "properties") and "embed" in k}
    backend, bf16 = "megatron", torch.bfloat16 in dtypes
    if (folder / MANIFEST).exists():
        manifest = Manifest.read(folder)
        backend, bf16 = manifest.backend, manifest.settings["bf16"]
    settings = ModelSettings(ModelConfig(bf16=bf16))
    with joined(torch.device("cpu"), timedelta(minutes=10)):
        tensors = backend_module(backend).read_hf_tensors(
            folder, settings, codec.source, Precision(dtype)
        )
        _note_move(out, write_export(out, tensors, codec))
    return folder


def _export_merged(folder: Path, hf_checkpoint: str | None, out: Path, dtype: str | None) -> None:
    import torch

    from megatron_rl.backends.frozen import ModelOrigin
    from megatron_rl.checkpoint.manifest import MODEL_FILES, AdapterBase
    from megatron_rl.checkpoint.resume import Checkpoint, weights_folder
    from megatron_rl.models.adapters.resolve import resolve_adapter
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.export import write_export
    from megatron_rl.models.source import ModelSource
    from megatron_rl.models.stored.precision import Precision
    from megatron_rl.run.assembly import backend_module
    from megatron_rl.runtime.job import joined
    from megatron_rl.runtime.ranks import Ranks

    manifest = Checkpoint.open(folder, Ranks()).manifest
    base = AdapterBase.of(folder, manifest)
    _check_apart(hf_checkpoint or base.hf_checkpoint, out)
    source, weights = ModelSource(hf_checkpoint or base.hf_checkpoint), None
    start = base.pretrained_checkpoint
    if start and (Path(start).exists() or not hf_checkpoint):  # Or else that may be its export.
        weights = weights_folder(Path(start), None, Ranks())
    source = source.with_images(trains_tower=bool(manifest.settings.get("train-vision-tower")))
    stored = AdapterConfig(lora_adapter_path=str(base.adapter))
    trained = source.on_backend(manifest.backend)
    adapter = resolve_adapter(stored, trained, 0, lambda _: None)  # The fingerprint tells the base.
    module, settings = backend_module(manifest.backend), ModelSettings(ModelConfig(bf16=base.bf16))
    with joined(torch.device("cpu"), timedelta(minutes=10)):
        tensors = module.read_merged_tensors(
            ModelOrigin(source, weights), adapter, settings, base.check, Precision(dtype, print)
        )
        _note_move(
            out, write_export(out, tensors, Codec(ModelSource(folder / MODEL_FILES)), adapter)
        )


def _check_apart(model: str | None, out: Path) -> None:
    if model and Path(model).resolve() == out.resolve():
        raise InputError(f"OUT {out} is the model that the export reads; choose a new folder")


def _note_move(out: Path, moved: Path | None) -> None:
    if moved:
        print(printable(f"the export that was in {out} is now in {moved}"))
