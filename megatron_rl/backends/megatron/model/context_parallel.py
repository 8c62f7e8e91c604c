"""Shares a packed micro-batch's tokens out over the context-parallel ranks."""

import numpy as np
import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from torch import Tensor

from megatron_rl.backends.megatron.model.layers import Scoring
from megatron_rl.batch.packing import MicroBatch
from megatron_rl.ops.segment_attention import visible_keys
from megatron_rl.ops.varlen_attention import Runs, Softmax, varlen_attention
from megatron_rl.runtime.ranks import Ranks


class ContextShard:
    """This rank's part: an early chunk and a late one, as a late token has more to attend to."""

    is_cached = False

    def __init__(self, batch: MicroBatch, ranks: Ranks) -> None:
        self._group, self._trained = ranks.group, len(batch.rows)
        device, count = batch.tokens.device, 2 * ranks.size
        chunks = np.arange(len(batch.tokens)).reshape(count, -1)
        by_rank = np.stack([chunks, chunks[::-1]], axis=1)[: ranks.size]
        gathered_at = by_rank.flatten().argsort()

        spans = [range(chunk[0], chunk[-1] + 1) for chunk in by_rank[ranks.rank]]
        lengths, keys = zip(*visible_keys(batch.segments, spans), strict=True)
        self._runs = Runs.of(lengths, [gathered_at[places] for places in keys], device)
        own = torch.as_tensor(by_rank[ranks.rank].flatten(), device=device)
        self.tokens, self.positions = batch.tokens[own], batch.positions[own]
        self.images = batch.images and batch.images.within(spans)
        self.inputs = {name: column[own] for name, column in batch.inputs.items()}

        rows = torch.as_tensor(gathered_at, device=device)[batch.rows] - ranks.rank * len(own)
        self._scored = ((rows >= 0) & (rows < len(own))).nonzero()[:, 0]
        columns = {name: column[self._scored] for name, column in batch.target_columns.items()}
        targets = batch.targets[self._scored]
        self.scoring = Scoring(rows[self._scored], targets, batch.temperature, columns)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._group)
        return varlen_attention(query, both[:, 0], both[:, 1], self._runs, *softmax)

    def join(self, scores: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every rank then has the whole loss, sums over samples included, and its own gradient."""
        own = torch.column_stack(list(scores.values()))
        whole = own.new_zeros((self._trained, own.shape[1])).index_copy(0, self._scored, own)
        whole = reduce_from_tensor_model_parallel_region(whole, group=self._group)
        parts = whole.split([one.shape[1:].numel() for one in scores.values()], dim=1)
        return {
            name: part if one.dim() > 1 else part[:, 0]
            for (name, one), part in zip(scores.items(), parts, strict=True)
        }
