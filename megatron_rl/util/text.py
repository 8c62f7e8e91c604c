"""Shows users' and models' text without letting it act on a terminal."""


def printable(text: str) -> str:
    """Escapes control characters, line breaks included."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))


def excerpt(value: object, limit: int = 120) -> str:
    """Returns one printable line, with the middle of a long value left out."""
    text = str(value)
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-(limit // 2) :]}"
    return printable(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
