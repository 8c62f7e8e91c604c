"""Runs audits, and corrupts checkpoints so well that their checksums still hold."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import torch
import torch.distributed.checkpoint as dcp

from megatron_rl.checkpoint.manifest import MANIFEST, _checksum, describe_file
from megatron_rl.cli import main
from tests.support.checkpoints import manifest


def call(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return main(["audit", *map(str, words)]), out.getvalue(), err.getvalue()


def audit(*words):
    status, out, err = call(*words, "--json")
    assert status in (0, 1) and not err, err
    assert call(*words)[0] == status
    return status, json.loads(out)


def refused(*words):
    status, out, err = call(*words, "--json")
    assert (status, out) == (2, ""), err
    return err


def forge(folder, change=lambda content: None):
    content = manifest(folder)
    change(content)
    content["files"] = {name: describe_file(folder / name) for name in content["files"]}
    del content["checksum"]
    (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _checksum(content)}))


def set_element(folder, key, value):
    """In one chunk of the tensor. `value` may be a function of the old one."""
    stored = dcp.FileSystemReader(folder).read_metadata().storage_data
    place = next(place for index, place in stored.items() if index.fqn == key)
    with (folder / place.relative_path).open("r+b") as file:
        file.seek(place.offset)
        chunk, saved = torch.load(io.BytesIO(file.read(place.length))), io.BytesIO()
        flat = chunk.view(-1)
        flat[5] = value(flat[5]) if callable(value) else value
        torch.save(chunk, saved)
        assert saved.tell() == place.length
        file.seek(place.offset)
        file.write(saved.getvalue())
    if (folder / MANIFEST).exists():
        forge(folder)
