"""Shows users' and models' text without its secrets, and without letting it act on a terminal."""

import re
from collections.abc import Iterable

from megatron_rl.util.secrets import masked

_MARGIN = 4096  # Longer than any credential that a cut could halve.
_QUOTED = re.compile(r"""(?<!\w)'.*'|".*"|(?<!line )\b\d[\d,.]*""")


def printable(text: str) -> str:
    """Escapes control characters, line breaks included."""
    text = masked(text)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in masked(text).split("\n"))


def excerpt(value: object, limit: int = 120) -> str:
    """Returns one printable line, with the middle of a long value left out."""
    text = masked(ends_of(str(value), limit + _MARGIN))
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-(limit // 2) :]}"
    return printable(text)


def ends_of(text: str, reach: float) -> str:
    """Leaves out whatever is over `reach` characters from both ends."""
    return text[: int(reach)] + text[-int(reach) :] if len(text) > 2 * reach else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def lacking_scores(failed: int, unscored: int) -> str:
    """Returns what has to follow a mean reward, such as " (19 failed)"."""
    counts = [f"{n:,} {word}" for n, word in ((failed, "failed"), (unscored, "unscored")) if n]
    return f" ({', '.join(counts)})" if counts else ""


def by_kind(causes: Iterable[str]) -> dict[str, list[str]]:
    """Puts together the causes that differ only in the numbers and the text that they quote."""
    kinds: dict[str, list[str]] = {}
    for cause in causes:
        kinds.setdefault(_QUOTED.sub("", cause), []).append(cause)
    return kinds


def commonest(causes: Iterable[str]) -> str:
    """Returns the first cause of the kind that has the most."""
    return max(by_kind(causes).values(), key=len)[0]
