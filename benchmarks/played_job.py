"""Stand-ins for the engine and the peers of the first rank of a large job."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np

from megatron_rl.batch.table import SampleTable
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.record import Record
from megatron_rl.rollout.driver import Dealer
from megatron_rl.rollout.generator import Capacity, Deliver, GeneratorInfo
from megatron_rl.rollout.mixin import RolloutMixin
from megatron_rl.runtime.ranks import Ranks

RANKS, GROUPS, GROUP, PROMPT, RESPONSE = 512, 2048, 8, 1024, 15360
TEMPLATE_TOKENS, SPECIAL_TOKENS = 30, 17


@dataclass(frozen=True)
class PlayedRanks(Ranks):
    """Every peer is like this rank, but that peer n has the groups n after its own."""

    count: int = 1
    replica: int = 1
    _asked: list[Mapping[int, list[tuple[int, bool]]]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.count

    def gather(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        return [_as_from(peer, pickle.loads(sent)) for peer in range(self.count)]

    def exchange(self, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        """A fetch is two exchanges: the requests, and then the answers."""
        if not self._asked:
            self._asked.append(outgoing)
            own = [(g * GROUP + n, False) for g in range(0, GROUPS, RANKS) for n in range(GROUP)]
            return dict.fromkeys(range(self.replica), own)
        answer = outgoing[0]
        sent = bytearray(pickle.dumps(answer, protocol=5))
        inbox = {
            peer: pickle.dumps(answer[: len(places)], protocol=5)
            for peer, places in self._asked.pop().items()
        }
        del sent
        return {peer: pickle.loads(inbox.pop(peer)) for peer in list(inbox)}


def _as_from(peer: int, value: Any) -> Any:
    match value:
        case (list(places), SampleTable() as table):
            own = {"owner": table.owner + peer, "group": table.group + peer}
            table = replace(table, **own, prompt_key=table.prompt_key ^ peer)
            return [place + peer * GROUP for place in places], table
    return value


class InstantActor(RolloutMixin):
    """The real driver, around an engine that has the tokens ready. It is its own generator."""

    counts, version = EngineCounts(), 0

    def __init__(self, codec: Any, ranks: PlayedRanks) -> None:
        self.generator, self._waiting = self, list[Any]()
        self.info = GeneratorInfo(
            codec=codec,
            length_limit=codec.source.length_limit,
            max_requests=GROUPS * GROUP,
            ranks=ranks,
            replica=PlayedRanks(count=ranks.replica),
            data_parallel=PlayedRanks(count=RANKS // ranks.replica),
        )
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(SPECIAL_TOKENS, 49152, RESPONSE).tolist()
        self._log_probs = (-rng.random(RESPONSE)).tolist()

    def sync_weights(self, version: int) -> None:
        self.version = version

    def generating(self, sampling: Any) -> Any:
        return patch.object(Dealer, "deal", lambda dealer, room: dealer.deal_all())

    def capacity(self, prompt_tokens: int, group_size: int) -> Capacity:
        return Capacity(self.info.max_requests)

    def submit(self, requests: Any, *, is_last: bool = False) -> None:
        self._waiting += requests

    def step(self, deliver: Deliver) -> bool:
        while self._waiting:
            request = self._waiting.pop()
            # Equal responses would be packed as one.
            tokens = [SPECIAL_TOKENS + request.sample_id % GROUP, *self._tokens[1:]]
            deliver(request.key, Record.of_turn(request.tokens, tokens, self._log_probs))
        return True
