"""Asks our commands' own parsers about words, without running the commands."""

import argparse
import io
import os
import runpy
import sys
from contextlib import redirect_stdout, suppress
from unittest.mock import patch

from megatron_rl import cli
from megatron_rl.config.flags import parse_flags
from tests.support.paths import ROOT


class _Parsed(BaseException):
    """Ends a command once its words are parsed, past its handlers for errors."""


def our_flags():
    """Returns every flag of every command, with those that --help does not show."""
    flags, add = set(), argparse._ActionsContainer._add_action

    def noted(container, action):
        flags.update(action.option_strings)
        return add(container, action)

    with patch.object(argparse._ActionsContainer, "_add_action", noted):
        for command in cli.COMMANDS:
            with suppress(SystemExit), redirect_stdout(io.StringIO()):
                cli.main([command, "--help"])
    return flags | {"--version"}


def parse_commands(commands):
    os.chdir(ROOT)  # Where the recipes are.
    for words in commands:
        module, *arguments = _as_module(words) or [None]
        if module == "megatron_rl" and arguments[0] in ("train", "eval"):
            parse_flags(arguments[1:])
        elif module:
            _run_until_parsed(module, arguments)


def _as_module(words):
    """Returns the module of ours that a line runs and its arguments, or else None."""
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if word == "megatron-rl":
            return ["megatron_rl", *rest]
        if word == "-m" and rest[0].partition(".")[0] in ("megatron_rl", "benchmarks"):
            return rest
        if word == "launch/train.sbatch":
            return ["megatron_rl", "train", *rest]
        if word == "launch/train.sh":
            script = argparse.ArgumentParser(allow_abbrev=False)
            script.add_argument("--max-restarts", type=int)
            return ["megatron_rl", "train", *script.parse_known_args(rest[1:])[1]]
    return None


def _run_until_parsed(module, arguments):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given, **options):
        parse(*given, **options)
        raise _Parsed

    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        patch.object(sys, "argv", [module, *arguments]),
        suppress(_Parsed),
    ):
        runpy.run_module(module, run_name="__main__")
