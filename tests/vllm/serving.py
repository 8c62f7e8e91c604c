"""`vllm serve` on loopback, and what a client asks of it."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.paths import ROOT
from tests.support.ranks import free_port
from tests.vllm.rig import OFFLINE

# These only make it start sooner, and take less of the machine.
SMALL = ["--enforce-eager", "--kv-cache-memory-bytes=64M", "--max-num-seqs=8"]
_ENVIRONMENT = OFFLINE | {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class Refused(Exception):
    pass


class Server:
    def __init__(self, port):
        self._url, self._opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))

    def ask(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=120) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise Refused(error.read().decode()) from None

    def is_up(self):
        with suppress(URLError, ConnectionError):
            return bool(self.ask("/v1/models"))
        return False


def manuals_flags(page):
    """Those that follow the model in the page's one `vllm serve`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (flags,) = re.findall(r"```text\nvllm serve \S+ (.*?)```", text, re.DOTALL)
    return shlex.split(flags.replace("\\\n", ""))


@contextmanager
def served(folder, *words):
    """Runs `vllm serve` with these words in the folder, and yields the server once it answers."""
    port, log = free_port(), folder / "vllm.log"
    command = [Path(sys.executable).with_name("vllm"), "serve", *words, *SMALL]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | _ENVIRONMENT,
            stdout=output,
            stderr=output,
            start_new_session=True,  # So that its engine ends with it.
        )
    try:
        server, deadline = Server(port), time.monotonic() + 400
        while not server.is_up():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
