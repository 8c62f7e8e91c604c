"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from megatron_rl.backends.megatron.generate.generation import GenerationRunner
from megatron_rl.backends.megatron.generate.replica_rollout import ReplicaRollout
from megatron_rl.backends.megatron.model.model_config import decoding_config, padded_vocab_size
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.batch.packing import MicroBatch, Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import ModelSettings, SamplingConfig
from megatron_rl.engine.blocks import pages_for, pages_to_run
from megatron_rl.engine.cache import CacheShape, KVCache
from megatron_rl.engine.dealer import Dealer
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.feed import Feed, Request, Requests
from megatron_rl.errors import InputError, RunError
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.device import default_cache_bytes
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
        self.model = PolicyModel(
            decoding_config(architecture, settings, topology),
            architecture,
            topology,
            padded_vocab_size(architecture, settings.model, topology),
            settings.layout.stages(architecture.layers)[topology.pp.rank][0],
        )
        self.model.eval().requires_grad_(False)
        self._topology, self._making_room = topology, making_room
        self._cache_gb = sampling.inference_dynamic_batching_buffer_size_gb
        self.max_requests = sampling.inference_dynamic_batching_max_requests
        self._version: int | None = None
        shape = CacheShape(
            layers=len(self.model.decoder.layers),
            kv_heads=architecture.kv_heads // topology.tp.size,
            head_dim=architecture.head_dim,
            dtype=self.model.config.params_dtype,
        )
        self.cache = KVCache(shape, self.max_requests, topology.device)
        self.runner = GenerationRunner(
            self.model,
            topology,
            self.cache,
            graphed=sampling.decode_graphs,
            keeps_routes=keeps_routes,
        )
        self.engine = Engine(self.runner, self.cache, codec, self.max_requests)

    @property
    def counts(self) -> EngineCounts:
        return self.engine.scheduler.counts

    def set_version(self, version: int) -> None:
        """Call it whenever the weights have changed. No KV of the old ones survives it."""
        self.engine.free_cache()
        self._version = version

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self._check_request(prompt_tokens, response_tokens, self.allowed_pages())

    def allowed_pages(self) -> int:
        """Collective over the replica, whose schedulers must agree whatever each rank has free."""
        if self._cache_gb is None:
            budget = default_cache_bytes(self._topology.device)
        else:
            budget = int(self._cache_gb * 2**30)
        return min(self._topology.replica.gather(budget // self.cache.page_bytes))

    @contextmanager
    def generating(self, params: SamplingParams, pages: int) -> Iterator[Engine]:
        """Collective over the replica. Gives the engine a cache, and samples as `params` says."""
        if self._version is None:
            raise RunError("call sync_weights before generate")
        self.runner.sample_with(params)
        try:
            with self.runner.frozen():
                self.engine.allocate_cache(pages)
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
            pages = self.allowed_pages()

            def take(room: int) -> list[Request]:
                requests = feed.take(dealer.deal(room))
                if longest := max((len(request.tokens) for request in requests), default=0):
                    self._check_request(longest, sampling.max_new_tokens, pages)
                return requests

            to_start = self._pages_to_start(feed.requests)
            first = take(max(self._room(pages, to_start), 1))
            if feed.has_one_turn and not dealer.has_groups:
                prompts = [request.tokens for request in first]
                sizes = (sampling.max_new_tokens, self.max_requests)
                pages = min(pages, pages_to_run(self.cache.page_size, prompts, *sizes))
            with self.generating(sampling, pages) as engine:
                rollout = ReplicaRollout(feed, engine, self.runner)
                rollout.submit(first)
                while dealer.has_groups:
                    rollout.submit(take(self._run_until_deal(rollout, feed, to_start)))
                while feed.unfinished or engine.has_work:
                    rollout.advance()
        return feed.own_groups(self._version or 0, rollout.routes(self._stages))

    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        def from_last_stage(micro_batch: MicroBatch) -> Tensor:
            return self._stages.broadcast(self.runner.score(micro_batch), self._stages.size - 1)

        with self.runner.frozen():
            scores = score_tokens(
                batch, Packing(), self._topology.device, temperature, from_last_stage
            )
            self.runner.serve_experts()
        return scores

    def _run_until_deal(self, rollout: ReplicaRollout, feed: Feed, pages_to_start: float) -> int:
        """Returns how many more samples this replica wants.

        Replicas that share experts must have made the same number of passes when they meet.
        """
        unfinished = feed.unfinished
        for _ in range(_BATCHES_BETWEEN_DEALS):
            rollout.advance()
        scheduler = self.engine.scheduler
        room = self._room(scheduler.blocks.free, pages_to_start, scheduler.running)
        # As many again may finish before the next deal, and others should be waiting by then.
        room += unfinished - feed.unfinished
        return room - (feed.unfinished - scheduler.running) if feed.unfinished else max(room, 1)

    def _room(self, free_pages: int, pages_to_start: float, running: int = 0) -> int:
        """Returns how many further samples could start now."""
        return min(self.max_requests - running, int(free_pages / pages_to_start))

    def _pages_to_start(self, requests: Requests) -> float:
        """Returns about how many pages a sample needs in order to start, judged by the first group.

        What a replica takes beyond its cache would wait there, where no other could take it.
        """
        group = requests.draw(0) if requests.sizes else ()
        prompt = pages_for(self.cache.page_size, len(group[0].prompt_tokens)) if group else 0
        return 2 + prompt / max(len(group), 1)

    def _check_request(self, prompt_tokens: int, response_tokens: int, pages: int) -> None:
        self.length_limit.check(prompt_tokens, response_tokens)
        cache = self.cache
        needed = pages_for(cache.page_size, prompt_tokens - 1, response_tokens)
        if needed > pages:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens} "
                f"need {needed * cache.page_bytes / 2**30:.3g} GB of KV cache, which has "
                f"{self._cache_gb or pages * cache.page_bytes / 2**30:.3g}; raise "
                "--inference-dynamic-batching-buffer-size-gb"
            )
        cache.widen_table(needed)  # A run asks at its start, so its graphs never need a wider one.
