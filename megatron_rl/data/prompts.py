"""Loads a set of prompts, ready to sample from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_rl.config import ARITHMETIC, DataConfig
from megatron_rl.data import arithmetic
from megatron_rl.data.jsonl import read_jsonl
from megatron_rl.data.rows import find_keys
from megatron_rl.errors import InputError
from megatron_rl.hub.codec import Codec
from megatron_rl.samples import Sample, SampleMixin
from megatron_rl.text import counted


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Sample]
    description: str

    @property
    def longest(self) -> int:
        return max(len(prompt.prompt_tokens) for prompt in self.prompts)


def load_prompts(
    sources: Sequence[str],
    config: DataConfig,
    codec: Codec,
    check_label: Callable[[Any], object],
    *,
    held_out: bool = False,
) -> PromptSet:
    prompts: list[Sample] = []
    columns: dict[tuple[str, str | None], None] = {}
    for source in sources:
        before = len(prompts)
        for place, row in _read(source, held_out):
            try:
                keys = (None, None) if source == ARITHMETIC else config.keys
                columns[find_keys(row, *keys)] = None
                prompts.append(_to_prompt(row, keys, config, codec, check_label))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
        if len(prompts) == before:
            raise InputError(f"{source} has no rows")

    limit = config.rollout_max_prompt_len
    kept = [p for p in prompts if limit is None or len(p.prompt_tokens) <= limit]
    if not kept:
        shortest = min(len(prompt.prompt_tokens) for prompt in prompts)
        raise InputError(
            f"every prompt in {', '.join(sources)} is longer than --rollout-max-prompt-len "
            f"{limit}; the shortest has {shortest} tokens"
        )
    found = "; ".join(f"prompt {keys[0]!r}, label {keys[1]!r}" for keys in columns)
    description = f"{counted(len(kept), 'prompt')} from {', '.join(sources)} ({found})"
    if len(kept) < len(prompts):
        description += f"; left out {len(prompts) - len(kept):,} of over {limit} tokens"
    return PromptSet(kept, description)


def _read(source: str, held_out: bool) -> Iterator[tuple[str, Any]]:
    if source == ARITHMETIC:
        return ((source, row) for row in arithmetic.arithmetic_rows(held_out=held_out))
    if source.startswith("builtin:"):
        raise InputError(f"unknown data set {source}; the built-in one is {ARITHMETIC}")
    return read_jsonl(Path(source))


def _to_prompt(
    row: Any,
    keys: tuple[str | None, str | None],
    config: DataConfig,
    codec: Codec,
    check_label: Callable[[Any], object],
) -> Sample:
    samples = SampleMixin.to_samples([row], input_key=keys[0], label_key=keys[1])
    (sample,) = SampleMixin.with_system_prompt(samples, config.system_prompt)
    if sample.label is None:
        raise InputError("the reward needs a label, and this row has none; see --label-key")
    check_label(sample.label)
    return replace(sample, prompt_tokens=codec.encode(sample.prompt))
