"""The package as it was released, for a benchmark that has that as its peer."""

import io
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

COMMIT = "7a8eb08"
ROOT = Path(__file__).parents[1]


@contextmanager
def released_source() -> Iterator[str]:
    """Yields a folder for PYTHONPATH. It has no compiled kernels."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "megatron_rl"], cwd=ROOT)
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(archive)) as files,
    ):
        files.extractall(folder, filter="data")
        yield folder
