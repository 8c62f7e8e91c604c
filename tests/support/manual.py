"""Reads the manual's pages, and the fenced examples on them."""

import re
import shlex
from dataclasses import dataclass
from textwrap import dedent

from tests.support.paths import ROOT

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
_OUTPUT = ("", "text", "json")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int

    @property
    def file(self):
        """The file that the block defines, through a first line such as `# my_reward.py`."""
        found = _FILE_NAME.match(self.code)
        return found[1] if found else None

    @property
    def commands(self):
        """The words of each line of a shell block, for a block that is read and not run."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def read_page(name):
    return PAGES[name].read_text(encoding="utf-8")


def examples(text):
    """Returns a page's sh, python and yaml blocks, in order. Output and data are left out."""
    blocks = [
        Block(found[2], dedent(found[3]), text.count("\n", 0, found.start()) + 1)
        for found in FENCE.finditer(text)
        if found[2] not in _OUTPUT
    ]
    for block in blocks:  # Or a block marked `bash` would go untested.
        assert block.language in ("sh", "python", "yaml"), f"line {block.line}: {block.language}"
    return blocks
