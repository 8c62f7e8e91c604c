"""Finds a run's adapter, and refuses one that does not fit its base model."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata

from megatron_rl.backends.frozen import ModelOrigin
from megatron_rl.backends.megatron.adapter_places import check_adapter
from megatron_rl.backends.megatron.parameters import EMBEDDING, OUTPUT
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.checkpoint.dcp_io import read_metadata, read_tensors
from megatron_rl.config import AdapterConfig, Config
from megatron_rl.data.demonstrations import Demonstrations
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter, Vocabulary
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.util.text import counted

# Of a typical row's norm. SmolLM2-135M's untrained <|im_end|> is 0.015 from its like, and 0.14 in
# the instruct model. Ordinary tokens are 0.8 apart.
_SAME_ROW = 0.05
_ROWS_READ = 1000  # Of the demonstrations, which all end their turns in the same few ways.


def plan_adapter(config: Config, source: ModelSource, notes: list[str]) -> Adapter | None:
    if not config.adapter.is_on:
        return None
    from megatron_rl.models.adapters.resolve import resolve_adapter  # PEFT is slow to import.

    checkpoint = config.model.pretrained_checkpoint
    source = source.on_backend(config.model.train_backend)
    adapter = resolve_adapter(config.adapter, source, config.model.seed, notes.append, checkpoint)
    if checkpoint and config.saving.save_lora:
        notes.append(
            f"the adapter belongs on the weights in {checkpoint}; to use it in PEFT, write those "
            "as a model with `megatron-rl export`"
        )
    if config.model.train_backend == "megatron":
        check_adapter(adapter, Architecture.of(source), config.layout)
    return adapter


def check_base_copies(adapter: Adapter, base: ModelOrigin) -> None:
    """PEFT saves an adapted embedding or output layer whole, and loads it over the base's."""
    for name, copy in adapter.base_copies.items():
        own = _read(name, adapter.vocabulary, base)
        if own is None or not torch.equal(own.bfloat16(), copy.bfloat16()):
            raise InputError(
                f"--lora-adapter-path has its own {name}, which is not that of {base.source.name}; "
                "merge the adapter with PEFT, and pass the result as --hf-checkpoint"
            )


def check_end_tokens(
    adapter: Adapter,
    config: AdapterConfig,
    base: ModelOrigin,
    codec: Codec,
    demonstrations: Demonstrations | None,
    note: Callable[[str], None],
) -> None:
    """No hidden state can give a token a higher logit than another that has the same row."""
    head = adapter.vocabulary.head
    if head in adapter.projections:
        return
    if (rows := _read(head, adapter.vocabulary, base)) is None:
        return
    # A response may end with any end token, but a demonstration says with which. That may be one
    # that only the template knows, as <|im_end|> is for a base model.
    needed = _trained_tokens(demonstrations) & {*codec.eos_ids, *codec.added_tokens}
    ends = {token for token in codec.eos_ids if token < len(rows)}
    twins = {token: n for token in sorted(ends | needed) if (n := _count_twins(rows, token))}
    for token, count in twins.items():
        problem = (
            f"{codec.decode([token], special_tokens=True)!r} has the same output row as "
            f"{counted(count, 'other token')} of {base.source.name}, so an adapter that leaves the "
            "output layer alone cannot learn to write it, or to stop with it as an end token"
        )
        if token in needed or (token in ends and ends <= twins.keys()):
            start = "start a new adapter with" if adapter.stored else "use"
            targets = " ".join(config.target_modules) or "all-linear"
            raise InputError(
                f"{problem}; {start} --target-modules {targets} {head.removesuffix('.weight')}"
            )
        note(problem)


def _count_twins(rows: Tensor, token: int) -> int:
    blocks = rows.split(4096)  # The whole table in fp32 would take gigabytes.
    typical = torch.cat([block.float().norm(dim=1) for block in blocks]).median()
    distances = torch.cat([(block.float() - rows[token]).norm(dim=1) for block in blocks])
    return int((distances <= _SAME_ROW * typical).sum()) - 1


def _trained_tokens(rows: Demonstrations | None) -> set[int]:
    if not rows:
        return set()
    places = range(0, len(rows), len(rows) // _ROWS_READ + 1)
    segments = [segment for place in places for segment in rows[place].bare_segments()]
    return set(TokenBatch(segments).trained_ids().tolist())


def _read(name: str, vocabulary: Vocabulary, base: ModelOrigin) -> Tensor | None:
    """Returns the embedding or the output layer, unless it is stored under a name of its own."""
    is_head = name == vocabulary.head and not vocabulary.is_tied
    name = vocabulary.head if is_head else vocabulary.embedding
    if base.checkpoint is None:
        ending, stored = ".".join(name.split(".")[-2:]), base.source.stored_tensors()
        found = (stored[key] for key in sorted(stored, key=len) if key.endswith(ending))
        return next(
            (own[...] for own in found if own.get_shape()[0] >= base.source.vocab_size), None
        )
    entries = read_metadata(base.checkpoint).state_dict_metadata
    key = name if name in entries else OUTPUT if is_head else EMBEDDING
    if not isinstance(entry := entries.get(key), TensorStorageMetadata):
        return None
    table = torch.empty(entry.size, dtype=entry.properties.dtype)
    read_tensors({key: table}, base.checkpoint)
    return table[: base.source.vocab_size]
