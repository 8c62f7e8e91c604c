"""Follows a page of the manual as a user would, one block after another.

A real bash runs each shell block. Its `megatron-rl`, `torchrun` and `python` hand their words to
this process, which starts them from the fork server. A page's Python blocks share one process.
"""

import ast
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, chdir
from pathlib import Path
from types import ModuleType

from megatron_rl import cli
from megatron_rl.config.flags import parse_flags
from tests.support.processes import ON_CPU
from tests.support.ranks import launch, started
from tests.support.stand_ins import furnish, scale_down

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_RANK_VARIABLES += ("MASTER_ADDR", "MASTER_PORT")
_SHIM = """#!/usr/bin/env bash
printf '%s\\0' "${0##*/}" "$@" > "$READER/words"
env -0 > "$READER/environment"
echo >&"$REQUESTS"
read -r status <&"$REPLIES"
cat "$READER/output"
exit "$status"
"""


class Reader(ExitStack):
    def __init__(self, folder, blocks):
        super().__init__()
        self.folder = folder
        self._own = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._python = None
        self._unused = {}  # What the page defined, by the file that marks it as used.
        furnish(folder, blocks)
        for name in ("megatron-rl", "torchrun", "python"):
            (self._own / name).write_text(_SHIM)
            (self._own / name).chmod(0o755)

    def follow(self, block):
        where = f"the block at line {block.line}"
        for mark, name in self._unused.items():
            if mark.suffix == ".file" and name in block.code:
                mark.touch()
        code = self._watched(block.code) if block.language == "python" else block.code
        if block.file:
            (self.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / block.file).write_text(code)
            if block.language != "python":
                self._mark(block.file, ".file")
        elif block.language == "yaml":
            (self._own / "settings.yaml").write_text(code)
            with chdir(self.folder):
                parse_flags([f"--config={self._own}/settings.yaml"])
        elif block.language == "python":
            self.python(code, where)
        else:
            self.shell(code, where)

    @property
    def unused(self):
        """The page's functions that were never called, and its files that were never named."""
        return [name for mark, name in self._unused.items() if not mark.exists()]

    def shell(self, code, where="the shell"):
        (requests, to_requests), (from_replies, replies) = os.pipe(), os.pipe()
        environment = ON_CPU | {"PATH": f"{self._own}{os.pathsep}{os.environ['PATH']}"}
        environment |= {"REQUESTS": to_requests, "REPLIES": from_replies, "READER": self._own}
        environment["SCRATCH"] = self.folder
        with (self._own / "log").open("w") as log:
            bash = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", code],
                cwd=self.folder,
                env={name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(to_requests, from_replies),
            )
        os.close(to_requests)
        os.close(from_replies)
        with bash, os.fdopen(requests) as asked, os.fdopen(replies, "w") as answers:
            for _ in asked:
                print(self._serve(), file=answers, flush=True)
        output = (self._own / "log").read_text()
        assert bash.returncode == 0, f"{where} failed:\n{code}\n{output}"
        print(output)

    def python(self, code, where="Python"):
        if not self._python:
            self._python, theirs = multiprocessing.Pipe()
            _, wait = self.enter_context(started(1, _interpret, theirs, self.folder))
            theirs.close()
            self.callback(lambda: print(wait(30).output))
            self.callback(self._python.close)
        self._python.send(code)
        assert self._python.poll(240), f"{where} did not end:\n{code}"
        error = self._python.recv()
        assert not error, f"{where} failed:\n{code}\n{error}"

    def _serve(self):
        program, *words = (self._own / "words").read_text().split("\0")[:-1]
        entries = (self._own / "environment").read_text().split("\0")[:-1]
        environment = dict(entry.split("=", 1) for entry in entries)
        environment["PATH"] = os.environ["PATH"]
        ranks = 1
        if program == "torchrun":
            from torch.distributed.run import get_args_parser

            given = get_args_parser().parse_args(words)
            assert given.nnodes in ("1", "1:1"), "exempt a block that needs several nodes"
            ranks = int(given.nproc_per_node)
            words = ["-m"] * given.module + [given.training_script, *given.training_script_args]
        elif program == "megatron-rl":
            words = ["-m", "megatron_rl", *words]
        is_alone = program != "torchrun"
        outcome = launch(ranks, _run, words, environment["PWD"], is_alone, env=environment)
        (self._own / "output").write_text(outcome.output)
        return int(outcome.statuses != [0] * ranks)

    def _watched(self, code):
        """Returns the code with a first statement in each function, which marks it as called."""
        tree = ast.parse(code)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                touch = ast.parse(f"open({str(self._mark(node.name))!r}, 'w').close()")
                node.body.insert(bool(ast.get_docstring(node)), touch.body[0])
        return ast.unparse(tree)

    def _mark(self, name, kind=".function"):
        mark = self._own / f"{len(self._unused)}{kind}"
        self._unused[mark] = name
        return mark


def _enter(folder, is_alone):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    for name in _RANK_VARIABLES if is_alone else ():
        del os.environ[name]
    scale_down()


def _run(words, folder, is_alone):
    _enter(folder, is_alone)
    if words[:2] == ["-m", "megatron_rl"]:
        raise SystemExit(cli.main(words[2:]))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def _interpret(connection, folder):
    _enter(folder, is_alone=True)
    sys.modules["__main__"] = main = ModuleType("__main__")  # So its functions pickle by value.
    while True:
        try:
            code = connection.recv()
        except EOFError:
            return
        try:
            exec(code, vars(main))
            connection.send(None)
        except (Exception, SystemExit):
            connection.send(traceback.format_exc())
