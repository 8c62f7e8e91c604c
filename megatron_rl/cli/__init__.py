"""The command line: a module for each command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from megatron_rl import __version__
from megatron_rl.errors import InputError
from megatron_rl.runtime.huge_pages import prefer_huge_pages
from megatron_rl.runtime.report import report as report_failure  # `report` is a command.

COMMANDS = {
    "train": "train with GRPO, in one process or under torchrun",
    "plan": "check train's flags as if for N GPUs, and estimate the memory",
    "eval": "evaluate a model or a checkpoint, without training",
    "export": "write a checkpoint as a Hugging Face folder",
    "report": "write one HTML page that shows a run, or compares several",
    "rollouts": "show a recording, or compare two",
    "audit": "compare two runs' states, or check that updates came from the rewards",
    "doctor": "show what is installed and used, and how to mend what is not",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 if a check failed or the run broke, and 2 for refused input."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log in an ASCII locale must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    prefer_huge_pages()
    try:
        if command in ("-h", "--help"):
            print(_usage())
            return 0
        if command == "--version":
            print(__version__)
            return 0
        if command not in COMMANDS:
            raise InputError(f"unknown command {command!r}; the commands are {', '.join(COMMANDS)}")
        return import_module(f"megatron_rl.cli.{command}").main(arguments)
    except Exception as error:
        return report_failure(error)
    except KeyboardInterrupt:
        return 130


def _open_closed_streams() -> None:
    """Or else the next file to be opened would take a stream's number, and get what is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: PTH123, SIM115 - for the life of the process
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def _usage() -> str:
    lines = [f"  {name:<10}{summary}" for name, summary in COMMANDS.items()]
    header = ["usage: megatron-rl COMMAND [FLAGS]", "", "commands:"]
    return "\n".join([*header, *lines, "", "megatron-rl COMMAND --help lists a command's flags."])
