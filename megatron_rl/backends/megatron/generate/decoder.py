"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from megatron_rl.backends.megatron.generate.generation import GenerationRunner
from megatron_rl.backends.megatron.model.model_config import decoding_config, padded_vocab_size
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.batch.packing import Packing, score_responses
from megatron_rl.config import Config
from megatron_rl.engine.blocks import pages_for, pages_to_run
from megatron_rl.engine.cache import CacheShape, KVCache
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.sequences import Turn
from megatron_rl.errors import InputError, RunError
from megatron_rl.metrics.rollout import EngineCounts
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.device import default_cache_bytes
from megatron_rl.samples import Completion, Sample, SamplingParams


class Decoder:
    """Holds the run's engine. The engine has a KV cache only while it generates."""

    def __init__(self, config: Config, codec: Codec, topology: Topology) -> None:
        """Collective over the generating ranks."""
        architecture = Architecture.of(codec.source)
        self.codec = codec
        self.replicas = topology.dp
        self.model = PolicyModel(
            decoding_config(architecture, config, topology),
            architecture,
            topology,
            padded_vocab_size(architecture, config, topology),
            config.generator_layout.stages(architecture.layers)[topology.pp.rank][0],
        )
        self.model.eval().requires_grad_(False)
        self._topology = topology
        self._cache_gb = config.sampling.inference_dynamic_batching_buffer_size_gb
        self._max_requests = config.sampling.inference_dynamic_batching_max_requests
        self._version: int | None = None
        shape = CacheShape(
            layers=len(self.model.decoder.layers),
            kv_heads=architecture.kv_heads // topology.tp.size,
            head_dim=architecture.head_dim,
            dtype=self.model.config.params_dtype,
        )
        self.cache = KVCache(shape, self._max_requests, topology.device)
        self.runner = GenerationRunner(
            self.model,
            topology,
            self.cache,
            graphed=config.sampling.decode_graphs,
            keeps_routes=config.loss.use_rollout_routing_replay,
        )
        self.engine = Engine(self.runner, self.cache, codec, self._max_requests)

    @property
    def counts(self) -> EngineCounts:
        return self.engine.scheduler.counts

    def set_version(self, version: int) -> None:
        """Call it whenever the weights have changed. No KV of the old ones survives it."""
        self.engine.free_cache()
        self._version = version

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> int:
        """Collective over the replica. Returns how many pages the cache may have."""
        self.model.architecture.length_limit.check(prompt_tokens, response_tokens)
        cache = self.cache
        if self._cache_gb is None:
            budget = default_cache_bytes(self._topology.device)
        else:
            budget = int(self._cache_gb * 2**30)
        # The ranks' schedulers must agree, whatever each has free.
        pages = min(self._topology.replica.concatenate([budget // cache.page_bytes]))
        needed = pages_for(cache.page_size, prompt_tokens - 1, response_tokens)
        if needed > pages:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens} "
                f"need {needed * cache.page_bytes / 2**30:.3g} GB of KV cache, which "
                f"has {budget / 2**30:.3g}; raise --inference-dynamic-batching-buffer-size-gb"
            )
        cache.widen_table(needed)  # A run asks at its start, so its graphs never need a wider one.
        return pages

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
            self.engine = Engine(self.runner, self.cache, self.codec, self._max_requests)
            self.cache.free()
            if self.runner.routes:
                self.runner.routes.clear()
            raise

    def complete(self, samples: Sequence[Sample], params: SamplingParams) -> list[Completion]:
        """Collective over the replica."""
        turn = Turn(max_new_tokens=params.max_new_tokens, stop=params.stop)
        with self.generating(params, self._pages_for(samples, params.max_new_tokens)) as engine:
            sequences = [
                engine.submit(s.prompt_tokens, turn, sample_id=s.index, seed=params.seed)
                for s in samples
            ]
            while engine.has_work:
                engine.step()
        version = self._version or 0
        done = [self.codec.completion(s.response, s.log_probs, params, version) for s in sequences]
        if not (log := self.runner.routes):
            return done
        routes = log.routes_of(sequences, self._topology.pp)
        log.clear()
        return [replace(one, routes=own) for one, own in zip(done, routes, strict=True)]

    def score(self, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        """Collective over the replica."""
        with self.runner.frozen():
            scores = score_responses(
                samples,
                Packing(),
                self._topology.device,
                temperature,
                lambda batch: self._topology.pp.concatenate(self.runner.score(batch)),
            )
            self.runner.serve_experts()
        return scores

    def _pages_for(self, samples: Sequence[Sample], response_tokens: int) -> int:
        if not samples:
            return 0
        prompts = [sample.prompt_tokens for sample in samples]
        allowed = self.check_fits(max(map(len, prompts)), response_tokens)
        enough = pages_to_run(self.cache.page_size, prompts, response_tokens, self._max_requests)
        return min(allowed, enough)
