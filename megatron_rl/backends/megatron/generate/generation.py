"""Runs the engine's batches on Megatron's layers. The last stage samples, and tells the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backends.megatron.generate.pipeline import (
    Pass,
    PipelineRunner,
    Transfers,
    wait_for,
)
from megatron_rl.backends.megatron.generate.route_log import RouteLog
from megatron_rl.backends.megatron.generate.static_experts import StaticExperts
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.engine.batches import DecodeBatch, PrefillBatch, bucket, decode_inputs, table_width
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.engine import Pending
from megatron_rl.engine.graphs import Graphs
from megatron_rl.engine.sampler import sample
from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Sequence
from megatron_rl.ops.selector import Implementation, best_implementation
from megatron_rl.runtime.device import start_copy_to_host, to_device
from megatron_rl.samples import SamplingParams

# Training and evaluation take two. A caller that anneals the temperature would take no end of them.
_GRAPHED_SETTINGS = 3


class GenerationRunner(PipelineRunner):
    """It lives as long as the run, and so do its graphs."""

    def __init__(
        self,
        model: PolicyModel,
        topology: Topology,
        cache: KVCache,
        *,
        graphed: bool,
        keeps_routes: bool,
    ) -> None:
        super().__init__(model, topology)
        self._experts = StaticExperts.where_possible(model, topology)
        # Megatron's own experts read their token counts back, which a graph cannot.
        self.graphed = graphed and (self._experts is not None or not model.architecture.experts)
        self.graphs = Graphs()
        self.params = SamplingParams(max_new_tokens=1)
        self.routes = RouteLog() if keeps_routes else None
        # A CPU has nothing to overlap, but when it stands in for a GPU it takes the GPU's path.
        is_like_gpu = best_implementation(topology.device)[0] is Implementation.TRITON
        self.ahead = int(self.depth == 1 and (is_like_gpu or topology.device.type == "cuda"))
        self._cache = cache
        self._routing = Routing() if keeps_routes else None
        self._weight_addresses: list[int] = []
        self._graphed_tables = cache.tables
        self._recent_settings: list[tuple[float, int, float]] = []

    def sample_with(self, params: SamplingParams) -> None:
        """A graph has its sampling settings built in, and only the latest few keep theirs."""
        self.params, settings = params, (params.temperature, params.top_k, params.top_p)
        older = [other for other in self._recent_settings if other != settings]
        kept = self._recent_settings = [settings, *older][:_GRAPHED_SETTINGS]
        self.graphs.forget(lambda variant: variant[1:] not in kept)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """All passes run inside this, while the weights stay as they are."""
        addresses = [parameter.data_ptr() for parameter in self._model.parameters()]
        if addresses != self._weight_addresses:
            self._weight_addresses = addresses
            self.graphs.clear()
            if self._experts:
                self._experts.find_weights()
        try:
            with torch.inference_mode(), self._model.frozen():
                yield
        finally:
            if not self._cache.is_read_in_place:
                self.graphs.clear()

    def prefill(self, chunks: list[Chunk]) -> Pending:
        _, transfers = self._forward(PrefillBatch.of(chunks, self._cache))
        return self._once_done(transfers, chunks, torch.empty(0, 2), *self._chosen_experts())

    def decode(self, sequences: list[Sequence]) -> Pending:
        rows = bucket(len(sequences))
        agreed = self._agree(Pass(rows, table_width=self._cache.width))
        if self._experts and not agreed.needs_python:
            rows = agreed.rows
        output, *routes = self._run_step(
            decode_inputs(sequences, rows), self._receive(rows), agreed
        )
        if self._topology.is_last_stage:
            drawn, stages = output, range(self._stage)
            transfers = [dist.isend(drawn, group=self._group, group_dst=n) for n in stages]
        else:
            drawn, transfers = (
                output.new_empty((rows, 2), dtype=torch.float32),
                self._hand_on(output),
            )
            transfers.append(dist.irecv(drawn, group=self._group, group_src=self.depth - 1))
        chunks = [Chunk(s, s.cached - 1, s.cached) for s in sequences] if routes else []
        return self._once_done(transfers, chunks, drawn, *routes)

    def step(self, width: int, inputs: Tensor, received: Tensor) -> tuple[Tensor, ...]:
        """Returns hidden states, or on the last stage the draws; then any routes that are kept."""
        batch = DecodeBatch.of(inputs, self._cache, width)
        output = self._through_stage(batch, received)
        if self._topology.is_last_stage:
            shard = self._model.output_layer.shard
            output = sample(self._model.logits(output), batch.keys, shard, self.params)
            batch.remember(output[:, 0])
        return output, *self._chosen_experts()

    def _run_step(self, inputs: np.ndarray, received: Tensor, agreed: Pass) -> tuple[Tensor, ...]:
        """Ranks that share experts all capture, all replay or all run Python, as NCCL asks."""
        cache, params = self._cache, self.params
        cache.widen_tables(agreed.table_width)
        if cache.tables is not self._graphed_tables:
            self._graphed_tables = cache.tables
            self.graphs.clear()
        width = table_width(inputs, cache)
        step, tensors = partial(self.step, width), (to_device(inputs, cache.device), received)
        if agreed.needs_python or not self.graphed:
            return step(*tensors)
        variant = (width, params.temperature, params.top_k, params.top_p)
        return self.graphs.run(step, variant, *tensors)

    def _idle_pass(self, agreed: Pass) -> None:
        if self._experts and not agreed.needs_python:
            padding = decode_inputs([], agreed.rows)
            self._run_step(padding, self._hidden(agreed.rows).zero_(), agreed)
        else:
            super()._idle_pass(agreed)

    def _chosen_experts(self) -> list[Tensor]:
        return [self._routing.table()] if self._routing else []

    def _once_done(self, transfers: Transfers, chunks: list[Chunk], *results: Tensor) -> Pending:
        # Other stages have yet to receive the draws, and waiting would hold up their next batch.
        copy = start_copy_to_host(*results) if self._topology.is_last_stage else None

        def wait() -> tuple[list[int], list[float]]:
            wait_for(transfers)
            drawn, *routes = copy() if copy else [result.cpu() for result in results]
            if self.routes:
                self.routes.add(chunks, routes[0].numpy())
            return drawn[:, 0].long().tolist(), drawn[:, 1].tolist()

        return wait
