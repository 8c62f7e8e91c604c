"""Work that one rank does for all the ranks of its node."""

import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from megatron_rl.errors import InputError
from megatron_rl.runtime.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    """`members` are those of `ranks` that run here. Every method is collective over `ranks`."""

    ranks: Ranks = field(default_factory=Ranks)
    members: tuple[int, ...] = (0,)

    @classmethod
    def among(cls, ranks: Ranks) -> "Node":
        # Containers may share a host name and nothing else, so the node's first rank counts too.
        first_rank = int(os.environ.get("RANK", "0")) - int(os.environ.get("LOCAL_RANK", "0"))
        names = ranks.gather((socket.gethostname(), first_rank))
        return cls(ranks, tuple(n for n, name in enumerate(names) if name == names[ranks.rank]))

    def once(self, work: Callable[[], T]) -> T:
        """Runs the work on the node's first rank, and gives all of the node's its outcome."""
        results: dict[int, T | InputError] = {}
        if self.ranks.rank == self.members[0]:
            try:
                results = dict.fromkeys(self.members, work())
            except InputError as refusal:
                results = dict.fromkeys(self.members, refusal)
        if isinstance(result := self.ranks.exchange(results)[self.members[0]], InputError):
            raise result
        return result

    def scratch_file(self) -> IO[bytes]:
        """Returns a file that the node's ranks share. It has no name, so it goes when they do."""

        def create() -> str:
            with tempfile.NamedTemporaryFile(prefix="megatron_rl_", delete=False) as created:
                return created.name

        path = Path(self.once(create))
        file = path.open("r+b", buffering=2**20)
        self.ranks.barrier()
        path.unlink(missing_ok=True)
        return file


THIS_PROCESS = Node()
