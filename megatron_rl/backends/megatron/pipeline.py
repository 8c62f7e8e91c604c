"""Runs generation's batches through the pipeline's stages."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.packing import MicroBatch
from megatron_rl.backends.megatron.layers import FlatBatch, Scoring
from megatron_rl.backends.megatron.model import PolicyModel
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.engine.batches import DecodeBatch, PrefillBatch
from megatron_rl.engine.decoding import Pending
from megatron_rl.engine.sampler import sample
from megatron_rl.samples import SamplingParams


class PipelineRunner:
    """A stage hands each batch on and starts the next. The last samples, and tells the others."""

    def __init__(self, model: PolicyModel, topology: Topology) -> None:
        self._model = model
        self._topology = topology
        self._group = topology.pp.group
        self._stage = topology.pp.rank
        self.depth = topology.pp.size

    def prefill(self, batch: PrefillBatch) -> Pending:
        _, transfers = self._forward(batch)
        return _once_done(transfers, torch.empty(0))

    def decode(self, batch: DecodeBatch, keys: Tensor, params: SamplingParams) -> Pending:
        hidden, transfers = self._forward(batch)
        if self._topology.is_last_stage:
            logits, shard = self._model.logits(hidden), self._model.output_layer.shard
            drawn = sample(logits, keys.to(logits.device), shard, params)
            for stage in range(self._stage):
                transfers.append(dist.isend(drawn, group=self._group, group_dst=stage))
        else:
            drawn = hidden.new_empty((len(hidden), 2), dtype=torch.float32)
            transfers.append(dist.irecv(drawn, group=self._group, group_src=self.depth - 1))
        return _once_done(transfers, drawn)

    def score(self, batch: MicroBatch) -> list[float]:
        """The targets' log-probabilities on the last stage, and nothing on the others."""
        hidden, transfers = self._forward(batch)
        if not self._topology.is_last_stage:
            _once_done(transfers, torch.empty(0))()
            return []
        scoring = Scoring(batch.rows, batch.targets, batch.temperature)
        return self._model.scores(hidden, scoring)[0].tolist()

    def _forward(self, batch: FlatBatch) -> tuple[Tensor, list[dist.Work | None]]:
        if not self._topology.is_first_stage:
            config = self._model.config
            shape = (len(batch.tokens), 1, config.hidden_size)
            received = batch.tokens.new_empty(shape, dtype=config.params_dtype)
            dist.recv(received, group=self._group, group_src=self._stage - 1)
            self._model.set_input_tensor(received)
        hidden = self._model(batch).contiguous()
        if self._topology.is_last_stage:
            return hidden, []
        return hidden, [dist.isend(hidden, group=self._group, group_dst=self._stage + 1)]


def _once_done(transfers: list[dist.Work | None], result: Tensor) -> Pending:
    def wait() -> list[list[float]]:
        for transfer in filter(None, transfers):
            transfer.wait()
        return result.tolist()

    return wait
