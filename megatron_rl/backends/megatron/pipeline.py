"""Runs generation's batches through the pipeline's stages."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.packing import MicroBatch, Packing, pack
from megatron_rl.backends.megatron.layers import FlatBatch, Scoring
from megatron_rl.backends.megatron.model import PolicyModel
from megatron_rl.backends.megatron.routing import Routing
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.engine.batches import DecodeBatch, PrefillBatch
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.decoding import Pending
from megatron_rl.engine.graphs import Graphs
from megatron_rl.engine.sampler import sample
from megatron_rl.engine.sequences import Prefix, Rollout
from megatron_rl.samples import Routes, SamplingParams

Transfers = list[dist.Work | None]


class PipelineRunner:
    """A stage hands each batch on and starts the next."""

    def __init__(self, model: PolicyModel, topology: Topology) -> None:
        self._model = model
        self._topology = topology
        self._group = topology.pp.group
        self._stage = topology.pp.rank
        self._routing: Routing | None = None
        self.depth = topology.pp.size

    def serve_experts(self) -> None:
        """Ends this replica's work. Its experts still get the tokens of those that have more."""
        (idle,) = pack([], Packing(), self._topology.device)
        config = self._model.config
        hidden = idle.tokens.new_zeros((1, 1, config.hidden_size), dtype=config.params_dtype)
        while self._anyone_works(False):
            self._through_stage(idle, hidden)

    def _anyone_works(self, works: bool) -> bool:
        """Under EP, every replica makes each forward pass, so they agree on it first."""
        if self._topology.ep.size == 1 or self._topology.dp.size == 1:
            return works
        votes = torch.tensor([int(works)], device=self._topology.device)
        dist.all_reduce(votes, group=self._topology.dp.group)
        return bool(votes)

    def score(self, batch: MicroBatch) -> list[float]:
        """The targets' log-probabilities on the last stage, and nothing on the others."""
        hidden, transfers = self._forward(batch)
        if not self._topology.is_last_stage:
            _once_done(transfers, torch.empty(0))()
            return []
        scoring = Scoring(batch.rows, batch.targets, batch.temperature)
        return self._model.scores(hidden, scoring)[0].tolist()

    def _forward(self, batch: FlatBatch) -> tuple[Tensor, Transfers]:
        hidden = self._through_stage(batch, self._receive(batch))
        return hidden, self._hand_on(hidden)

    def _receive(self, batch: FlatBatch) -> Tensor:
        """Starts a pass. The first stage gets nothing."""
        self._anyone_works(True)
        config, is_first = self._model.config, self._topology.is_first_stage
        shape = (0 if is_first else len(batch.tokens), 1, config.hidden_size)
        received = batch.tokens.new_empty(shape, dtype=config.params_dtype)
        if not is_first:
            dist.recv(received, group=self._group, group_src=self._stage - 1)
        return received

    def _through_stage(self, batch: FlatBatch, received: Tensor) -> Tensor:
        self._model.set_input_tensor(received)
        return self._model(batch, None, self._routing).contiguous()

    def _hand_on(self, hidden: Tensor) -> Transfers:
        if self._topology.is_last_stage:
            return []
        return [dist.isend(hidden, group=self._group, group_dst=self._stage + 1)]


class GenerationRunner(PipelineRunner):
    """For one call of `generate`. The last stage samples, and tells the others."""

    def __init__(
        self,
        model: PolicyModel,
        topology: Topology,
        cache: KVCache,
        params: SamplingParams,
        *,
        graphed: bool,
        keeps_routes: bool,
    ) -> None:
        super().__init__(model, topology)
        self._cache, self._params = cache, params
        self._graphs = Graphs(self.step) if graphed else None
        self._routing = Routing() if keeps_routes else None
        self._routes: dict[Prefix | Rollout, list[Tensor]] = {}

    def prefill(self, batch: PrefillBatch, prefixes: Sequence[Prefix]) -> Pending:
        _, transfers = self._forward(batch)
        self._keep_routes(prefixes, [len(prefix.tokens) for prefix in prefixes])
        return _once_done(transfers, torch.empty(0))

    def decode(self, batch: DecodeBatch, rollouts: Sequence[Rollout]) -> Pending:
        output = (self._graphs or self.step)(*batch.tensors, self._receive(batch))
        self._keep_routes(rollouts, [1] * len(rollouts))
        if self._topology.is_last_stage:
            sends = [dist.isend(output, group=self._group, group_dst=n) for n in range(self._stage)]
            return _once_done(sends, output)
        transfers = self._hand_on(output)
        drawn = output.new_empty((len(output), 2), dtype=torch.float32)
        transfers.append(dist.irecv(drawn, group=self._group, group_src=self.depth - 1))
        return _once_done(transfers, drawn)

    def step(self, *tensors: Tensor) -> Tensor:
        """This stage's part of a decode step: hidden states, or on the last stage the draws."""
        tokens, positions, pages, fills, keys, received = tensors
        batch = DecodeBatch(tokens, positions, pages, fills, keys, self._cache)
        hidden = self._through_stage(batch, received)
        if not self._topology.is_last_stage:
            return hidden
        return sample(
            self._model.logits(hidden), keys, self._model.output_layer.shard, self._params
        )

    def routes(self, rollouts: Sequence[Rollout]) -> list[Routes | None]:
        """Collective over the pipeline."""
        if self._routing is None:
            return [None] * len(rollouts)
        kept = self._routes
        own = [torch.cat([*kept.get(r.prefix, ()), *kept[r]]).numpy() for r in rollouts]
        stages = self._topology.pp.concatenate([own])
        return [Routes.of(np.concatenate(parts, axis=1)) for parts in zip(*stages, strict=True)]

    def _keep_routes(self, owners: Sequence[Prefix | Rollout], lengths: list[int]) -> None:
        if self._routing:
            parts = self._routing.table()[: sum(lengths)].split(lengths)
            for owner, part in zip(owners, parts, strict=True):
                self._routes.setdefault(owner, []).append(part)

    def close(self) -> None:
        """The graphs refer back to this object, and would hold the cache until a collection."""
        self._graphs = None


def _once_done(transfers: Transfers, result: Tensor) -> Pending:
    def wait() -> list[list[float]]:
        for transfer in filter(None, transfers):
            transfer.wait()
        return result.tolist()

    return wait
