"""Speed beside peers. Each module is a command: `python -m benchmarks.NAME --help`."""

from megatron_rl.runtime.huge_pages import prefer_huge_pages

prefer_huge_pages()  # For the peers and the ceilings too.
