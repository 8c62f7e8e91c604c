"""The two file formats. Parquet is written and read in pieces, and `.pt` is one pickle."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from megatron_rl.errors import InputError, refuse_newer
from megatron_rl.replay import images
from megatron_rl.replay.rows import COLUMNS, EXPERTS, IMAGE_DATA, with_lists
from megatron_rl.rows.images import ImageLayout
from megatron_rl.util.text import excerpt

# 2 added the keys `messages` and `segment`, and 3 `outcome`, `failure`, `weight_versions`,
# `task`, `reward_terms`, `columns` and `images`.
FORMAT_VERSION = 3
_FOOTER_KEY = b"megatron_rl"
_JSON_COLUMNS = ("prompt", "label", "metadata", "messages")  # Their shape differs by row.
_GROUP_TOKENS = 2**18  # In a row group, which is the least that a reader has to decode.
_READ_TOKENS = 2**14  # So many are Python's numbers at a time.
# An array as its bytes, since nested lists would take minutes to convert.
_ARRAY = {"shape": pa.list_(pa.int64()), "data": pa.large_binary()}
_LAYOUT = dict.fromkeys(ImageLayout._fields, pa.int64())
_SCHEMA = pa.schema(
    {
        "index": pa.int64(),
        "group_index": pa.int64(),
        "prompt": pa.large_string(),
        "label": pa.large_string(),
        "response": pa.large_string(),
        "tokens": pa.large_list(pa.int32()),
        "response_length": pa.int64(),
        "reward": pa.float64(),
        "loss_mask": pa.large_list(pa.int8()),
        "rollout_log_probs": pa.large_list(pa.float64()),
        "status": pa.string(),
        "metadata": pa.large_string(),
        "policy_version": pa.int64(),
        "weight_versions": pa.large_list(pa.int32()),
        EXPERTS: pa.struct(_ARRAY),  # Little-endian int16.
        "messages": pa.large_string(),
        "segment": pa.int64(),
        "outcome": pa.string(),
        "failure": pa.large_string(),
        "task": pa.string(),
        "reward_terms": pa.list_(pa.list_(pa.float64())),
        COLUMNS: pa.list_(pa.struct({"name": pa.string(), "dtype": pa.string(), **_ARRAY})),
        images.KEY: pa.list_(pa.struct({"digest": pa.string(), **_LAYOUT})),
        IMAGE_DATA: pa.map_(pa.string(), pa.large_binary()),  # In the first row that shows each.
    }
)


RecordedRow = dict[str, Any]


@dataclass(frozen=True)
class Contents:
    header: dict[str, Any]
    segments: list[Any]  # Each row's number in its episode. 0 or None starts a sample.
    rows: Callable[[range], Iterable[Any]]  # Returns the rows at those places.
    # Returns the oldest version that sampled a token, if any is known. It interprets no row.
    oldest_version: Callable[[], int | None]


@dataclass(frozen=True)
class Format:
    """`read` checks the header before it interprets any row."""

    write: Callable[[dict[str, Any], Iterable[RecordedRow], BinaryIO], None]
    read: Callable[[BinaryIO], Contents]


def _check_header(header: Any) -> None:
    if not isinstance(header, dict) or not isinstance(header.get("metadata") or {}, dict):
        raise InputError("it is not a recording: a dict of 'samples' and 'metadata'")
    version = header.get("format_version", 1)  # slime and miles write none.
    if not isinstance(version, int) or version < 1:
        raise InputError(f"its format version is {excerpt(version, 20)}, which no release wrote")
    refuse_newer("it", version, FORMAT_VERSION)


def _write_parquet(header: dict[str, Any], rows: Iterable[RecordedRow], file: BinaryIO) -> None:
    schema = _SCHEMA.with_metadata({_FOOTER_KEY: json.dumps(header)})
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for group in _row_groups(map(_for_parquet, _with_each_image_once(rows))):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _with_each_image_once(rows: Iterable[RecordedRow]) -> Iterator[RecordedRow]:
    written: set[str] = set()
    for row in rows:
        yield row | {
            IMAGE_DATA: [item for item in row[IMAGE_DATA].items() if item[0] not in written]
        }
        written.update(row[IMAGE_DATA])


def _for_parquet(row: RecordedRow) -> RecordedRow:
    arrays = {
        EXPERTS: None if row[EXPERTS] is None else _packed(row[EXPERTS].astype("<i2", copy=False)),
        COLUMNS: [{"name": n, "dtype": v.dtype.str, **_packed(v)} for n, v in row[COLUMNS].items()],
    }
    return row | {key: json.dumps(row[key]) for key in _JSON_COLUMNS} | arrays


def _packed(array: np.ndarray) -> dict[str, Any]:
    return {"shape": array.shape, "data": array.tobytes()}


def _unpacked(packed: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(packed["data"], packed.get("dtype", "<i2")).reshape(packed["shape"])


def _row_groups(rows: Iterable[RecordedRow]) -> Iterator[list[RecordedRow]]:
    group, tokens = [], 0
    for row in rows:
        group.append(row)
        if (tokens := tokens + len(row["tokens"])) >= _GROUP_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _read_parquet(file: BinaryIO) -> Contents:
    parquet = pq.ParquetFile(
        file, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False
    )
    footer = parquet.metadata.metadata or {}
    if _FOOTER_KEY not in footer:
        raise InputError("it is a Parquet file, but not a recording")
    header = json.loads(footer[_FOOTER_KEY])
    _check_header(header)
    segments = [0] * parquet.metadata.num_rows
    if "segment" in parquet.schema_arrow.names:  # Format 1 has no episodes.
        segments = parquet.read(["segment"], use_threads=False)["segment"].to_pylist()

    def rows(run: range) -> Iterator[RecordedRow]:
        data = _image_data(parquet, run)
        return (row | {IMAGE_DATA: data} for row in _parquet_rows(parquet, run))

    return Contents(header, segments, rows, lambda: _oldest_in(parquet))


def _image_data(parquet: Any, places: range) -> dict[str, bytes]:
    """Returns the bytes of the images that these rows show, whichever rows have them."""
    if images.KEY not in parquet.schema_arrow.names:
        return {}
    listed = parquet.read([images.KEY], use_threads=False)[0][places.start : places.stop]
    wanted = {entry["digest"] for row in listed.to_pylist() for entry in row}
    batches = parquet.iter_batches(16, columns=[IMAGE_DATA], use_threads=False) if wanted else ()
    held = (item for batch in batches for row in batch[0].to_pylist() for item in row)
    return {digest: data for digest, data in held if digest in wanted}


def _oldest_in(parquet: Any) -> int | None:
    found = []
    if "weight_versions" in parquet.schema_arrow.names:
        for batch in parquet.iter_batches(256, columns=["weight_versions"], use_threads=False):
            versions = batch[0].flatten().to_numpy()
            found += np.unique(versions[versions >= 0])[:1].tolist()
    if found:
        return min(found)
    table = parquet.read(["policy_version", "rollout_log_probs"], use_threads=False)
    return pc.min(table["policy_version"].filter(table["rollout_log_probs"].is_valid())).as_py()


def _parquet_rows(parquet: Any, places: range) -> Iterator[RecordedRow]:
    groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
    starts = [0, *accumulate(group.num_rows for group in groups)]
    for number, group in enumerate(groups):
        place = starts[number]
        if max(place, places.start) >= min(starts[number + 1], places.stop):
            continue
        values = max(group.column(n).num_values for n in range(group.num_columns))
        size = max(1, _READ_TOKENS * group.num_rows // values)
        for batch in parquet.iter_batches(size, [number], use_threads=False):
            wanted = batch[max(places.start - place, 0) : places.stop - place]
            yield from map(_from_parquet, wanted.to_pylist())
            if (place := place + len(batch)) >= places.stop:
                break
        pa.default_memory_pool().release_unused()  # Nothing else in a step would use it.


def _from_parquet(row: RecordedRow) -> RecordedRow:
    arrays = {
        EXPERTS: row.get(EXPERTS) and _unpacked(row[EXPERTS]),
        COLUMNS: {column["name"]: _unpacked(column) for column in row.get(COLUMNS) or ()},
    }
    row = {"messages": "null"} | row
    return row | {key: json.loads(row[key]) for key in _JSON_COLUMNS} | arrays


def _write_pt(header: dict[str, Any], rows: Iterable[RecordedRow], file: BinaryIO) -> None:
    """Writes through memory, since torch reports a failed write without its cause."""
    buffer = io.BytesIO()
    samples, data = [], dict[str, bytes]()
    for row in rows:
        samples.append(with_lists(row))
        data |= row[IMAGE_DATA]
    # As tensors, since a pickle of this protocol would spell bytes as text.
    tensors = {
        name: torch.frombuffer(bytearray(own), dtype=torch.uint8) for name, own in data.items()
    }
    torch.save({**header, "samples": samples, **({IMAGE_DATA: tensors} if data else {})}, buffer)
    file.write(buffer.getbuffer())


def _read_pt(file: BinaryIO) -> Contents:
    # torch does not look at the archive's checksums, and would read a flipped token as sound.
    if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
        raise ValueError("a checksum is wrong")
    file.seek(0)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        if name is None:
            raise ValueError("not a file of plain data from torch.save") from None
        raise InputError(
            f"loading it would run code ({name[1]}); a recording may hold only plain data"
        ) from None
    _check_header(content)
    if not isinstance(rows := content.get("samples"), list):
        raise InputError("it has no list of 'samples'")
    if content.get("format_version", 1) < 3:
        # In slime and miles, this key has an entry for each call of the generator.
        rows = [row | {"weight_versions": None} if isinstance(row, dict) else row for row in rows]
    stored = content.get(IMAGE_DATA)
    data = {digest: tensor.numpy().tobytes() for digest, tensor in (stored or {}).items()}
    rows = [row | {IMAGE_DATA: data} if isinstance(row, dict) else row for row in rows]
    segments = [row.get("segment") if isinstance(row, dict) else 0 for row in rows]
    return Contents(
        content, segments, lambda run: rows[run.start : run.stop], lambda: _oldest_among(rows)
    )


def _oldest_among(rows: Iterable[RecordedRow]) -> int | None:
    versions: set[int | None] = set()
    for row in rows:
        if row.get("weight_versions") is not None:
            versions.update(np.unique(row["weight_versions"]).tolist())
        elif row.get("rollout_log_probs") is not None:
            versions.add(row.get("policy_version"))
    return min((one for one in versions if one is not None and one >= 0), default=None)


FORMATS = {".parquet": Format(_write_parquet, _read_parquet), ".pt": Format(_write_pt, _read_pt)}
