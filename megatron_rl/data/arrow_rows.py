"""Reads Parquet files and hub data sets. Every value keeps the type that it was stored with."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

HUB_PREFIX = "hf:"
_BATCH_ROWS = 1024
_SCHEMA_KEYS = ("tools", "tool_calls")


def read_parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with pq.ParquetFile(path) as file:
        yield from _numbered(file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False))


def read_hub_rows(source: str) -> Iterator[tuple[int, Any]]:
    """`source` is `hf:NAME[:CONFIG][@SPLIT]`."""
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(f"{source} needs the datasets library; pip install datasets") from None
    address, _, split = source.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = address.partition(":")
    try:
        dataset = load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"cannot load {source}: {excerpt(error, 300)}") from None
    yield from dataset_rows(dataset)


def dataset_rows(dataset: Any) -> Iterator[tuple[int, Any]]:
    if dataset.format["type"] == "custom":  # Another format would leave its transform out.
        return enumerate(dataset, 1)
    return _numbered(dataset.with_format("arrow").iter(_BATCH_ROWS))


def _numbered(batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    return enumerate((row for batch in batches for row in _rows(batch)), 1)


def _rows(batch: Any) -> list[Any]:
    names = f"{batch.schema.names}{batch.schema.types}"
    rows = batch.to_pylist()
    return _without_padding(rows) if any(key in names for key in _SCHEMA_KEYS) else rows


def _without_padding(value: Any, in_tools: bool = False) -> Any:
    """Arrow gives each tool call all the others' arguments as nulls, which a template prints."""
    if isinstance(value, list):
        return [_without_padding(item, in_tools) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_padding(item, in_tools or key in _SCHEMA_KEYS)
        for key, item in value.items()
        if item is not None or not in_tools
    }
