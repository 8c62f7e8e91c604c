"""Shows users' and models' text without its secrets, and without letting it act on a terminal."""

from megatron_rl.util.secrets import masked

_MARGIN = 4096  # Longer than any credential that a cut could halve.


def printable(text: str) -> str:
    """Escapes control characters, line breaks included."""
    text = masked(text)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in masked(text).split("\n"))


def excerpt(value: object, limit: int = 120) -> str:
    """Returns one printable line, with the middle of a long value left out."""
    text, ends = str(value), limit + _MARGIN
    text = masked(text if len(text) <= 2 * ends else text[:ends] + text[-ends:])
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-(limit // 2) :]}"
    return printable(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
