"""Chooses a run's chat template and end tokens: the flag's, a warm-up's, or else the model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.manifest import MANIFEST, MODEL_FILES, Manifest
from megatron_rl.checkpoint.store import find_checkpoint
from megatron_rl.config import Config
from megatron_rl.data.text_files import TextFile
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.files import read_chat_format
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.util.text import excerpt


def plan_codec(config: Config, source: ModelSource, notes: list[str], **options: Any) -> Codec:
    template = _read_template(config.data.chat_template, config.data.data_encoding, notes)
    ends, eos_token = frozenset[int](), None
    formats = {path: read_chat_format(path, source) for path in _warm_ups(config)}
    for path, own in formats.items():
        if own.template and not template:
            notes.append(f"the chat template is the one that was saved with {path}")
        template, eos_token = template or own.template, eos_token or own.eos_token
        ends |= own.eos_ids
    codec = Codec(
        source,
        apply_chat_template=config.data.apply_chat_template,
        template_kwargs={**(config.data.apply_chat_template_kwargs or {}), **options} or None,
        chat_template=template,
        continues_final_message=config.data.continue_final_message,
        more_eos_ids=ends,
        eos_token=eos_token,
    )
    for path, own in formats.items():
        for text, _ in sorted(own.added_tokens.items() - codec.tokenizer.get_vocab().items()):
            raise InputError(
                f"the tokenizer in {path} has the token {excerpt(repr(text), 60)}, which "
                f"{source.name} lacks; give a base that has that tokenizer as --hf-checkpoint"
            )
    return codec


def starting_checkpoint(config: Config) -> Path | None:
    start = config.model.pretrained_checkpoint
    return find_checkpoint(Path(start)) if start and Path(start).is_dir() else None


def _warm_ups(config: Config) -> Iterator[Path]:
    """Yields the folders that say with which template and end tokens the weights were trained."""
    if adapter := config.adapter.lora_adapter_path:
        yield Path(adapter)
    folder = starting_checkpoint(config)
    if (
        folder
        and (folder / MANIFEST).exists()
        and Manifest.read(folder).settings.get("chat-template")
    ):
        yield folder / MODEL_FILES


def _read_template(path: str | None, encoding: str | None, notes: list[str]) -> str | None:
    if path is None:
        return None
    try:
        template = "".join(TextFile.of(Path(path), notes.append, encoding, is_data=False).lines())
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read --chat-template {path}: {excerpt(error)}") from None
    if "{{" not in template or path.endswith(".json"):
        raise InputError(f"--chat-template {path} must hold the text of a Jinja template")
    return template
