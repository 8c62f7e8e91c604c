"""The two file formats. Each maps to and from a dict of the header's keys and `samples`."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from megatron_rl.errors import InputError
from megatron_rl.replay.rows import ROUTES
from megatron_rl.samples import Routes

_FOOTER_KEY = b"megatron_rl"
_JSON_COLUMNS = ("prompt", "label", "metadata")  # Their shape differs from row to row.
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
        # Little-endian int16. Nested lists would take minutes to convert.
        ROUTES: pa.struct({"shape": pa.list_(pa.int64()), "data": pa.large_binary()}),
    }
)


@dataclass(frozen=True)
class Format:
    """`read` hands the header to its second argument before it interprets any row."""

    write: Callable[[dict[str, Any], BinaryIO], None]
    read: Callable[[BinaryIO, Callable[[Any], None]], Any]


def _write_parquet(content: dict[str, Any], file: BinaryIO) -> None:
    header = {key: value for key, value in content.items() if key != "samples"}
    rows = [
        row | {key: json.dumps(row[key]) for key in _JSON_COLUMNS} for row in content["samples"]
    ]
    for row in rows:
        if row[ROUTES] is not None:
            row[ROUTES] = vars(Routes.of(row[ROUTES].numpy()))
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({_FOOTER_KEY: json.dumps(header)}))
    pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def _read_parquet(file: BinaryIO, check_header: Callable[[Any], None]) -> Any:
    parquet = pq.ParquetFile(file, page_checksum_verification=True)
    footer = parquet.metadata.metadata or {}
    if _FOOTER_KEY not in footer:
        raise InputError("it is a Parquet file, but not a recording")
    header = json.loads(footer[_FOOTER_KEY])
    check_header(header)
    rows = parquet.read(use_threads=False).to_pylist()
    decoded = [row | {key: json.loads(row[key]) for key in _JSON_COLUMNS} for row in rows]
    for row in decoded:
        if row.get(ROUTES):
            row[ROUTES] = Routes(**row[ROUTES]).array()
    return {**header, "samples": decoded}


def _write_pt(content: dict[str, Any], file: BinaryIO) -> None:
    """Through memory, since torch reports a failed write without its cause."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    file.write(buffer.getbuffer())


def _read_pt(file: BinaryIO, check_header: Callable[[Any], None]) -> Any:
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
    check_header(content)
    return content


FORMATS = {".parquet": Format(_write_parquet, _read_parquet), ".pt": Format(_write_pt, _read_pt)}
