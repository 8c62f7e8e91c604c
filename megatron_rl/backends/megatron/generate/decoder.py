"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from megatron_rl.backends.megatron.cache_shapes import cache_shapes
from megatron_rl.backends.megatron.generate.generation import GenerationRunner
from megatron_rl.backends.megatron.generate.invariance import (
    invariance_problem,
    use_invariant_gates,
)
from megatron_rl.backends.megatron.generate.replica_rollout import ReplicaRollout
from megatron_rl.backends.megatron.model.adapters import add_adapter
from megatron_rl.backends.megatron.model.model_config import decoding_config, padded_vocab_size
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.batch.packing import MicroBatch, Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import ModelSettings, SamplingConfig
from megatron_rl.engine.budget import Budget, LongestRequests, RankMemory
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import Blocks, pages_for
from megatron_rl.engine.dealer import Dealer
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.feed import Feed, Request, Requests
from megatron_rl.errors import RunError
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.device import default_cache_bytes, steady_cache_bytes
from megatron_rl.runtime.ranks import Ranks, on_host
from megatron_rl.samples import Sample, SamplingParams

# Replicas meet to share out groups after so many batches, while there are groups left.
_BATCHES_BETWEEN_DEALS = 8


class Decoder:
    """Holds the run's engine. The engine has a KV cache only while it generates."""

    def __init__(
        self,
        settings: ModelSettings,
        sampling: SamplingConfig,
        codec: Codec,
        topology: Topology,
        ranks: Ranks,
        *,
        adapter: Adapter | None = None,
        keeps_routes: bool = False,
        making_room: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Collective over `ranks`. `making_room` frees device memory for the time of a rollout."""
        architecture = Architecture.of(codec.source)
        self.codec, self.ranks = codec, ranks
        self.replicas, self._stages = on_host(topology.dp.members), on_host(topology.pp.members)
        self.replica, self.length_limit = (
            on_host(topology.replica.members),
            architecture.length_limit,
        )
        layers = settings.layout.stages(architecture.layers)[topology.pp.rank][0]
        self.model = PolicyModel(
            decoding_config(architecture, settings, topology),
            architecture,
            topology,
            padded_vocab_size(architecture, settings.model, topology),
            layers,
        )
        self._topology, self._making_room = topology, making_room
        self._cache_gb = sampling.inference_dynamic_batching_buffer_size_gb
        self.max_requests = sampling.inference_dynamic_batching_max_requests
        self._version: int | None = None
        self.cache = KVCache(
            cache_shapes(architecture, topology.tp.size),
            self.model.config.params_dtype,
            self.max_requests,
            topology.device,
            stage=slice(layers.start, layers.stop),
        )
        is_deterministic = settings.model.deterministic_mode
        self.lockstep_reason = invariance_problem(self.model, self.cache) * is_deterministic
        if is_invariant := is_deterministic and not self.lockstep_reason:
            use_invariant_gates(self.model)
        if adapter:
            add_adapter(self.model, adapter)
        self.model.eval().requires_grad_(False)
        self._longest = LongestRequests(self.cache.footprint)
        self.runner = GenerationRunner(
            self.model,
            topology,
            self.cache,
            graphed=sampling.decode_graphs,
            is_invariant=is_invariant,
            keeps_routes=keeps_routes,
        )
        self.engine = Engine(self.runner, self.cache, codec, self.max_requests)

    @property
    def counts(self) -> EngineCounts:
        return self.engine.scheduler.counts

    @property
    def version(self) -> int:
        return self._version or 0

    def set_version(self, version: int) -> None:
        """Call it whenever the weights have changed. Nothing cached survives it."""
        self.engine.free_cache()
        self._version = version

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self._check_request(prompt_tokens, response_tokens, self.budget())

    def budget(self) -> Budget:
        """Collective over the replica, whose schedulers must agree whatever each rank has free."""
        device, gb = self._topology.device, self._cache_gb
        default = steady_cache_bytes if self.lockstep_reason else default_cache_bytes
        allowed = default(device) if gb is None else gb * 2**30
        return Budget(self._topology.replica.gather(RankMemory(allowed, self.cache.block_bytes)))

    @contextmanager
    def generating(self, params: SamplingParams, blocks: Blocks) -> Iterator[Engine]:
        """Collective over the replica. Gives the engine a cache, and samples as `params` says."""
        if self._version is None:
            raise RunError("call sync_weights before generate")
        self.runner.sample_with(params)
        try:
            with self.runner.frozen():
                self.engine.allocate_cache(blocks)
                yield self.engine
                self.runner.serve_experts()
                self.engine.free_cache()
        except BaseException:
            # Batches in flight may never come back, so they are dropped with their engine.
            self.engine = Engine(self.runner, self.cache, self.codec, self.max_requests)
            self.cache.free()
            if self.runner.routes:
                self.runner.routes.clear()
            raise

    def serve(self, feed: Feed, sampling: SamplingParams) -> dict[int, list[Sample]]:
        dealer = Dealer(feed.requests.sizes, self.replicas)
        with self._making_room():
            budget, footprint = self.budget(), self.cache.footprint

            def check(longest: int) -> None:
                if longest:
                    self._check_request(longest, sampling.max_new_tokens, budget)

            def take(room: int) -> list[Request]:
                requests = feed.take(dealer.deal(room))
                check(max((len(request.tokens) for request in requests), default=0))
                return requests

            to_start = self._blocks_to_start(feed.requests)
            most = footprint.most_blocks(self.max_requests)
            first = take(max(self._room(budget.divide(self._longest.blocks, most), to_start), 1))
            if feed.has_one_turn and not dealer.has_groups:
                prompts = [request.tokens for request in first]
                most = footprint.blocks_to_run(prompts, sampling.max_new_tokens, self.max_requests)
            elif feed.has_one_turn and sum(map(bool, footprint.limits)) > 1:
                # The division between kinds of block is fixed, so it must suit the late prompts.
                check(self._longest_prompt(feed.requests))
            blocks = budget.divide(self._longest.blocks, most)
            with self.generating(sampling, blocks) as engine:
                rollout = ReplicaRollout(feed, engine, self.runner)
                rollout.submit(first)
                while dealer.has_groups:
                    rollout.submit(take(self._run_until_deal(rollout, feed, to_start)))
                while feed.unfinished or engine.has_work:
                    rollout.advance()
        return feed.own_groups(self.version, rollout.routes(self._stages))

    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        def from_last_stage(micro_batch: MicroBatch) -> Tensor:
            return self._stages.broadcast(self.runner.score(micro_batch), self._stages.size - 1)

        with self.runner.frozen():
            scores = score_tokens(
                batch, Packing(), self._topology.device, temperature, from_last_stage
            )
            self.runner.serve_experts()
        return scores

    def _run_until_deal(self, rollout: ReplicaRollout, feed: Feed, to_start: list[float]) -> int:
        """Returns how many more samples this replica wants.

        Replicas that share experts must have made the same number of passes when they meet.
        """
        unfinished = feed.unfinished
        for _ in range(_BATCHES_BETWEEN_DEALS):
            rollout.advance()
        scheduler = self.engine.scheduler
        room = self._room(scheduler.blocks.free, to_start, scheduler.running)
        # As many again may finish before the next deal, and others should be waiting by then.
        room += unfinished - feed.unfinished
        return room - (feed.unfinished - scheduler.running) if feed.unfinished else max(room, 1)

    def _room(self, free: Iterable[int], to_start: list[float], running: int = 0) -> int:
        """Returns how many further samples could start now."""
        by_kind = [int(count / each) for count, each in zip(free, to_start, strict=True) if each]
        return min(self.max_requests - running, *by_kind)

    def _blocks_to_start(self, requests: Requests) -> list[float]:
        """Returns about how many blocks of each kind a sample starts with, by the first group.

        What a replica takes beyond its cache would wait there, where no other could take it.
        """
        group, footprint = requests.draw(0) if requests.sizes else (), self.cache.footprint
        prompt = footprint.blocks_for(len(group[0].prompt_tokens) if group else 0)
        start = footprint.blocks_for(2 * footprint.page_size)
        return [
            own + shared / max(len(group), 1) for own, shared in zip(start, prompt, strict=True)
        ]

    def _longest_prompt(self, requests: Requests) -> int:
        """Collective over the replicas, each of which draws a share of the groups."""
        numbers = range(self.replicas.rank, len(requests.sizes), self.replicas.size)
        lengths = (len(sample.prompt_tokens) for n in numbers for sample in requests.draw(n))
        return max(self.replicas.gather(max(lengths, default=0)))

    def _check_request(self, prompt_tokens: int, response_tokens: int, budget: Budget) -> None:
        self.length_limit.check(prompt_tokens, response_tokens)
        self._longest.check(prompt_tokens, response_tokens, budget)
        # A run asks at its start, so its graphs never need wider tables.
        self.cache.widen_tables(pages_for(self.cache.page_size, prompt_tokens - 1, response_tokens))
