"""argparse, made to refuse input the way the rest of the program does."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from megatron_rl.errors import InputError
from megatron_rl.util.secrets import masked_setting


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def explained(parse: Callable[[str], Any], *, quotes: bool = True) -> Callable[[str], Any]:
    """argparse would hide what the parser expected."""

    def convert(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as expected:
            given = f", not {masked_setting(word)!r}" if quotes else ""
            raise argparse.ArgumentTypeError(f"expected {expected}{given}") from None

    return convert
