"""Runs the engine's batches on Megatron's layers. The last stage samples, and tells the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backends.megatron.generate.pipeline import (
    PassVote,
    PipelineRunner,
    Transfers,
    wait_for,
)
from megatron_rl.backends.megatron.generate.static_experts import StaticExperts
from megatron_rl.backends.megatron.model.adapters import take_over_gate
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.config.spec import TopTokens
from megatron_rl.engine.batches import (
    DecodeBatch,
    MixedBatch,
    PrefillBatch,
    bucket,
    decode_inputs,
    table_width,
)
from megatron_rl.engine.blocks import Reuse
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.engine import PendingTokens
from megatron_rl.engine.graphs import Graphs
from megatron_rl.engine.sampler import draw_width, sample
from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.ops.invariant_linear import batch_invariant, invariant_linear, product_problem
from megatron_rl.ops.selector import Implementation, best_implementation
from megatron_rl.runtime.determinism import deterministic_algorithms
from megatron_rl.runtime.device import start_copy_to_host, to_device
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import SamplingParams

# Training and evaluation take two. A caller that anneals the temperature would take no end of them.
_GRAPHED_SETTINGS = 3


class ModelRunner(PipelineRunner):
    """Runs prefill and decode batches through the model. Its graphs last as long as the run."""

    def __init__(
        self,
        model: PolicyModel,
        topology: Topology,
        cache: KVCache,
        *,
        graphed: bool,
        is_invariant: bool,
        keeps_routes: bool,
        top_tokens: TopTokens | None = None,
    ) -> None:
        super().__init__(model, topology)
        self._experts = StaticExperts.where_possible(model, topology)
        # Megatron's own experts read their token counts back, which a graph cannot.
        self.graphed = graphed and (self._experts is not None or not model.architecture.experts)
        self.graphs = Graphs()
        self.params, self.top_tokens = SamplingParams(max_new_tokens=1), top_tokens
        self.routes = RouteLog() if keeps_routes else None
        # A CPU has nothing to overlap, but when it stands in for a GPU it takes the GPU's path.
        is_like_gpu = best_implementation(topology.device)[0] is Implementation.TRITON
        self.ahead = int(self.depth == 1 and (is_like_gpu or topology.device.type == "cuda"))
        self._cache, self._is_invariant = cache, is_invariant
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
            with ExitStack() as stack:
                if self._is_invariant:
                    stack.enter_context(batch_invariant())
                    # No op here needs them, and on a GPU they sort at every indexed write.
                    stack.enter_context(deterministic_algorithms(False))
                # Megatron's small fusions would compile for each batch size, and inside captures.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                with torch.inference_mode(), self._model.frozen():
                    yield
        finally:
            if not self._cache.is_read_in_place:
                self.graphs.clear()

    def run(self, prefill: PrefillBatch | None, sequences: list[Sequence]) -> PendingTokens:
        if prefill is None:
            rows, (output, *routes) = self._decode(sequences)
        else:
            rows, (output, *routes) = len(sequences), self._with_prefill(prefill, sequences)
        transfers = self._hand_on(output)
        is_last = self._topology.is_last_stage
        drawn = output if is_last else self._empty_draws(output, rows)
        if rows and is_last:
            stages = range(self._stage)
            transfers += [dist.isend(drawn, group=self._group, group_dst=n) for n in stages]
        elif rows:
            transfers.append(dist.irecv(drawn, group=self._group, group_src=self.depth - 1))
        inputs = [Chunk(s, s.cached - 1, s.cached) for s in sequences] if routes else []
        return self._once_done(transfers, prefill, inputs, drawn, *routes)

    def step(self, width: int, inputs: Tensor, received: Tensor) -> tuple[Tensor, ...]:
        """Returns hidden states, or on the last stage the draws; then any routes that are kept."""
        batch = DecodeBatch.of(inputs, self._cache, width)
        return self._results(self._through_stage(batch, received), batch)

    def _decode(self, sequences: list[Sequence]) -> tuple[int, tuple[Tensor, ...]]:
        """Returns the step's rows, padding included, and its results."""
        rows = bucket(len(sequences))
        agreed = self._agree(PassVote(rows, table_width=self._cache.width))
        if self._experts and not agreed.needs_python:
            rows = agreed.rows
        return rows, self._run_step(decode_inputs(sequences, rows), self._receive(rows), agreed)

    def _with_prefill(self, prefill: PrefillBatch, sequences: list[Sequence]) -> tuple[Tensor, ...]:
        cache, decode = self._cache, None
        if sequences:
            inputs = decode_inputs(sequences, len(sequences))
            width = table_width(inputs, cache)
            decode = DecodeBatch.of(to_device(inputs, cache.device), cache, width)
        return self._results(
            self._run_eagerly(MixedBatch(decode, prefill) if decode else prefill), decode
        )

    def _results(self, output: Tensor, decode: DecodeBatch | None) -> tuple[Tensor, ...]:
        if self._topology.is_last_stage and decode:
            logits = self._model.logits(output[: len(decode.tokens)])
            shard = self._model.output_layer.shard
            output = sample(logits, decode.keys, shard, self.params, self.top_tokens)
            decode.remember(output[:, 0])
        elif self._topology.is_last_stage:
            output = self._empty_draws(output, 0)
        return output, *([self._routing.table()] if self._routing else [])

    def _empty_draws(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty((rows, draw_width(self.params, self.top_tokens)), dtype=torch.float32)

    def _run_step(
        self, inputs: np.ndarray, received: Tensor, agreed: PassVote
    ) -> tuple[Tensor, ...]:
        """NCCL needs ranks that share experts to all capture, all replay or all run eagerly."""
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

    def _idle_pass(self, agreed: PassVote) -> None:
        if self._experts and not agreed.needs_python:
            padding = decode_inputs([], agreed.rows)
            self._run_step(padding, self._hidden(agreed.rows).zero_(), agreed)
        else:
            super()._idle_pass(agreed)

    def _once_done(
        self,
        transfers: Transfers,
        prefill: PrefillBatch | None,
        inputs: list[Chunk],
        *results: Tensor,
    ) -> PendingTokens:
        """`inputs` are those of the decoding rows, which lie before the chunks in the batch."""
        # Other stages have yet to receive the draws, and waiting would hold up their next batch.
        copy = start_copy_to_host(*results) if self._topology.is_last_stage else None

        def wait() -> tuple[list[int], list[float], list[np.ndarray]]:
            wait_for(transfers)
            drawn, *routes = copy() if copy else [result.cpu() for result in results]
            if self.routes:
                table = routes[0].numpy()
                if prefill:
                    self.routes.reuse(prefill.reuses)
                    self.routes.add(prefill.chunks, table[len(inputs) :])
                self.routes.add(inputs, table)
            # Copies, or a long response would keep every row of every batch, in pinned memory.
            listed = [row.copy() for row in drawn[:, 2:].numpy()] if drawn.shape[1] > 2 else []
            return drawn[:, 0].long().tolist(), drawn[:, 1].tolist(), listed

        return wait


class RouteLog:
    """Holds this stage's choices for each input token, as [its layers, experts a token]."""

    def __init__(self) -> None:
        self._rows: defaultdict[Prefix | Sequence, list[np.ndarray]] = defaultdict(list)

    def add(self, chunks: list[Chunk], table: np.ndarray) -> None:
        """A token that is computed again takes its new choice, which the later tokens then see."""
        table, first = table.copy(), 0  # The rows would otherwise hold on to pinned memory.
        for owner, start, stop in chunks:
            self._rows[owner][start:stop] = table[first : first + stop - start]
            first += stop - start

    def reuse(self, reuses: Iterable[Reuse]) -> None:
        for source, prefix, tokens, _ in reuses:
            self._rows[prefix][:tokens] = self._rows[source][:tokens]

    def latest(self, sequence: Sequence, count: int, stages: Ranks) -> np.ndarray:
        """Collective over the pipeline. Returns the routes of the last so many inputs, or fewer."""
        rows = self._rows[sequence.prefix] + self._rows[sequence][: len(sequence.response)]
        return np.concatenate(stages.gather(np.stack(rows[-count:])), axis=1).astype(np.int16)

    def clear(self) -> None:
        self._rows.clear()


def invariance_problem(model: PolicyModel, cache: KVCache) -> str:
    """Returns why a token's bits may depend on its batch, if they may. It is alike on all ranks."""
    if problem := product_problem(cache.device, model.config.params_dtype):
        return problem
    if cache.copies_pages:
        return "our attention kernels do not take this model's heads"
    if model.config.moe_router_dtype == "fp64":
        return "a library computes the routers in fp64"
    return ""


def use_invariant_gates(model: PolicyModel) -> None:
    """Gives routers and shared gates our batch-invariant product. Call it before `add_adapter`."""
    for layer in model.decoder.layers:
        if router := getattr(layer.mlp, "router", None):
            router.gating = partial(_gating, router)
            if layer.mlp.use_shared_expert:
                take_over_gate(layer.mlp.shared_experts)


def _gating(router: Any, hidden: Tensor) -> Tensor:
    logits = invariant_linear(hidden, router.weight, torch.float32)
    return logits if router.bias is None else logits + router.bias
