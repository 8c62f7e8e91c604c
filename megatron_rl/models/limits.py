"""How long a sequence a model can take, and how to tell cheaply that a text is longer."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import InputError

MOST_CHARACTERS_A_TOKEN = 256  # A longer text than this allows is not worth tokenizing.
_USUAL_CHARACTERS_A_TOKEN = 4
_PIECE_CHARACTERS = 2**16  # Tokenizing takes about 300 bytes of memory for each.
_TOKENS_A_CUT = 64  # More than cutting a text in two can add.

_MEND = (
    "lower --rollout-max-response-len or --eval-max-response-len, or leave long prompts out "
    "with --rollout-max-prompt-len"
)


class TooLongError(InputError):
    """A text that was not tokenized to its end, as it surely passes a limit."""

    def __init__(self, characters: int) -> None:
        super().__init__(f"a text of {characters:,} characters or more")


@dataclass(frozen=True)
class LengthLimit:
    name: str = ""
    tokens: float = math.inf

    def __str__(self) -> str:
        owner = "" if self.name.startswith("--") else "the model's "
        return f"{owner}{self.name} of {self.tokens}"

    def check(self, prompt_tokens: int, response_tokens: int, mend: str = _MEND) -> None:
        if prompt_tokens + response_tokens > self.tokens:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens} "
                f"pass {self}; {mend}"
            )

    @contextmanager
    def named(self, mend: str) -> Iterator[None]:
        """Turns a `TooLongError` inside into a refusal that names this limit."""
        try:
            yield
        except TooLongError as error:
            raise InputError(f"{error} passes {self} tokens; {mend}") from None


def check_characters(value: Any, most_tokens: float) -> None:
    """Counts the texts in a nest of lists and dicts, without copying any."""
    characters, level = 0, [value]
    while level and characters <= most_tokens * MOST_CHARACTERS_A_TOKEN < math.inf:
        characters += sum(len(item) if isinstance(item, str) else 1 for item in level)
        level = [member for item in level for member in _members(item)]
    if characters > most_tokens * MOST_CHARACTERS_A_TOKEN:
        raise TooLongError(characters)


def check_in_pieces(tokenizer: Any, text: str, most_tokens: float) -> None:
    """Stops at the limit, so the cost is the limit's. A text that passes may still be too long."""
    if len(text) > most_tokens * MOST_CHARACTERS_A_TOKEN:
        raise TooLongError(len(text))
    if len(text) <= most_tokens * _USUAL_CHARACTERS_A_TOKEN + _PIECE_CHARACTERS:
        return
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS].encode(errors="replace").decode()
        ids = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        if (tokens := tokens + len(ids) - _TOKENS_A_CUT) > most_tokens:
            raise TooLongError(len(text))


def _members(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return [*item, *item.values()]
    return list(item) if isinstance(item, list | tuple) else []
