"""Copies weights from any layout into any other, shard to shard.

Megatron's own planner wants both models on every rank and the same padded vocabulary in each.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from megatron_rl.backends.megatron.shards import Box
from megatron_rl.backends.megatron.weights.blocks import Block, NamedParameters, overlap
from megatron_rl.errors import RunError
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import Job

_CPU_BUCKET_MB, _GPU_BUCKET_MB = 8, 256  # A CPU's is to stay in its cache.
# On a CPU, packing takes half as long as sending. So whole rows of this size go as they lie.
_DIRECT_BYTES = 2**15


@dataclass
class _Bucket:
    """What one rank sends, or receives, in one round: blocks in the order of its peers."""

    sizes: list[int]
    blocks: list[Block] = field(default_factory=list)

    def beside(
        self, buffer: Tensor, parameters: NamedParameters
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each block's place in the buffer, and in its parameter."""
        places = buffer[: sum(self.sizes)].split([_area(block.box) for block in self.blocks])
        for place, block in zip(places, self.blocks, strict=False):
            yield place.view(block.box.rows, -1), block.view(parameters)


class Resharding:
    """Plans once. Each destination gets each element once: from itself, or else from one peer.

    Construction and `run` are collective. A rank passes no blocks for a side that it lacks.
    The job's ranks plan over gloo, and the weights go between them over its `devices`.
    """

    def __init__(
        self,
        held: Sequence[Block],
        wanted: Sequence[Block],
        job: Job,
        dtype: torch.dtype,
        bucket_mb: float | None = None,
    ) -> None:
        ranks, self._devices, self._dtype = job.everyone, job.devices, dtype
        own = {block.box: block for block in held}
        incoming = _choose_sources(wanted, ranks.gather(list(own)), ranks.rank)
        self._local = [
            (own[box].narrowed(to.box), to) for box, to, _ in incoming.pop(ranks.rank, [])
        ]

        least = _DIRECT_BYTES // dtype.itemsize if current_device().type == "cpu" else math.inf
        receives, sends, asked = defaultdict(list), defaultdict(list), defaultdict(list)
        self._direct_receives: list[tuple[int, Block]] = []
        self._direct_sends: list[tuple[int, Block]] = []
        for peer, parts in incoming.items():
            for box, to, is_contiguous in parts:
                is_direct = is_contiguous and _area(to.box) >= least
                asked[peer].append((box, to.box, is_direct))
                if is_direct:
                    self._direct_receives.append((peer, to))
                else:
                    receives[peer].append(to)
        for peer, requests in sorted(ranks.exchange(asked).items()):
            for box, part, is_direct in requests:
                if is_direct:
                    self._direct_sends.append((peer, own[box].narrowed(part)))
                else:
                    sends[peer].append(own[box].narrowed(part))
        busiest = max(ranks.concatenate([_total(sends), _total(receives)]))
        rounds = math.ceil(busiest * dtype.itemsize / bucket_bytes(bucket_mb))
        self._sends = _in_rounds(sends, rounds, ranks.size)
        self._receives = _in_rounds(receives, rounds, ranks.size)

    @torch.no_grad()
    def run(self, source: NamedParameters, target: NamedParameters) -> None:
        for origin, to in self._local:
            to.view(target).copy_(origin.view(source))
        group: Any = self._devices.group
        direct = [group.recv([to.view(target)], peer, 0) for peer, to in self._direct_receives]
        direct += [
            group.send([origin.view(source).to(self._dtype)], peer, 0)
            for peer, origin in self._direct_sends
        ]
        for transfer in direct:
            transfer.wait()
        outbox, inbox = self._buffer(self._sends), self._buffer(self._receives)
        for sent, received in zip(self._sends, self._receives, strict=True):
            for place, weights in sent.beside(outbox, source):
                place.copy_(weights)
            dist.all_to_all_single(
                inbox[: sum(received.sizes)],
                outbox[: sum(sent.sizes)],
                received.sizes,
                sent.sizes,
                group=self._devices.group,
            )
            for place, weights in received.beside(inbox, target):
                weights.copy_(place)

    def _buffer(self, buckets: Sequence[_Bucket]) -> Tensor:
        size = max((sum(bucket.sizes) for bucket in buckets), default=0)
        return torch.empty(size, dtype=self._dtype, device=current_device())


def bucket_bytes(bucket_mb: float | None) -> float:
    default = _CPU_BUCKET_MB if current_device().type == "cpu" else _GPU_BUCKET_MB
    return (bucket_mb or default) * 2**20


def _choose_sources(
    wanted: Sequence[Block], boxes_by_rank: Sequence[Sequence[Box]], rank: int
) -> dict[int, list[tuple[Box, Block, bool]]]:
    """Returns the transfers by source rank. Each has the source's box, the part of a wanted block
    that comes from it, and whether that part is whole rows on both sides.
    """
    holders: dict[str, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for holder, boxes in enumerate(boxes_by_rank):
        for box in boxes:
            holders[box.part][box].append(holder)
    chosen = defaultdict(list)
    for block in wanted:
        missing = _area(block.box)
        for box, candidates in holders[block.box.part].items():
            if common := overlap(box, block.box):
                # Holders share out the sending. Ranks that want the same experts are evenly
                # spaced, so the rank's remainder alone would send them all to one holder.
                turn = xxhash.xxh3_64_intdigest(box.part.encode()) + rank
                source = rank if rank in candidates else candidates[turn % len(candidates)]
                is_contiguous = box.columns == common.columns == block.box.columns
                chosen[source].append((box, block.narrowed(common), is_contiguous))
                missing -= _area(common)
        if missing:
            raise RunError(f"cannot sync weights: the trained model has no {block.parameter}")
    return chosen


def _in_rounds(streams: dict[int, list[Block]], rounds: int, peers: int) -> list[_Bucket]:
    """Cuts each peer's stream into equal parts, to the row. Both ends make the same cuts."""
    buckets = [_Bucket([0] * peers) for _ in range(rounds)]
    for peer, blocks in sorted(streams.items()):
        total, done = _total({peer: blocks}), 0
        for block in blocks:
            box = block.box
            while box.rows:
                number = done * rounds // total
                room = -(-(number + 1) * total // rounds) - done
                part = box._replace(rows=min(box.rows, -(-room // box.columns)))
                buckets[number].blocks.append(block.narrowed(part))
                buckets[number].sizes[peer] += _area(part)
                done += _area(part)
                box = box._replace(top=box.top + part.rows, rows=box.rows - part.rows)
    return buckets


def _area(box: Box) -> int:
    return box.rows * box.columns


def _total(streams: dict[int, list[Block]]) -> int:
    return sum(_area(block.box) for blocks in streams.values() for block in blocks)
