"""argparse, made to refuse input the way the rest of the program does."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from megatron_rl.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would hide what the parser expected."""

    def convert(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"expected {expected}, not {word!r}") from None

    return convert
