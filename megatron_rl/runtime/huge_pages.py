"""Asks torch for huge pages. It must come before torch's import, so it imports nothing."""

import os


def prefer_huge_pages() -> None:
    """With small pages, a CPU's decode step spends a quarter of its time finding the weights."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
