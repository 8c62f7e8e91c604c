"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch

from megatron_rl.algorithms.packing import Packing, score_responses
from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.model import PolicyModel
from megatron_rl.backends.megatron.model_config import decoding_config, padded_vocab_size
from megatron_rl.backends.megatron.pipeline import GenerationRunner, PipelineRunner
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.config import Config
from megatron_rl.engine.cache import CacheShape, KVCache, pages_for
from megatron_rl.engine.decoding import run_to_end
from megatron_rl.engine.scheduler import Scheduler, pages_to_run
from megatron_rl.engine.sequences import Request
from megatron_rl.errors import InputError, RunError
from megatron_rl.hub.codec import Codec
from megatron_rl.runtime.device import default_cache_bytes
from megatron_rl.samples import Completion, Sample, SamplingParams


class Decoder:
    """No KV outlives a call of `complete`, so none is stale after a sync."""

    def __init__(self, config: Config, codec: Codec, topology: Topology) -> None:
        architecture = Architecture.of(codec.source)
        self.codec = codec
        self.replicas = topology.dp
        self.version: int | None = None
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
        # The count of an expert's tokens is read back, and changes from step to step.
        self._graphed = config.sampling.decode_graphs and not architecture.experts
        self._keeps_routes = config.loss.use_rollout_routing_replay
        self._cache_shape = CacheShape(
            layers=len(self.model.decoder.layers),
            kv_heads=architecture.kv_heads // topology.tp.size,
            head_dim=architecture.head_dim,
            dtype=self.model.config.params_dtype,
        )

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> int:
        """Collective over the replica. Returns how many pages the cache may have."""
        self.model.architecture.length_limit.check(prompt_tokens, response_tokens)
        budget = default_cache_bytes(self._topology.device)
        if self._cache_gb is not None:
            budget = int(self._cache_gb * 2**30)
        # The ranks' schedulers must agree, whatever each has free.
        pages = min(self._topology.replica.concatenate([budget // self._cache_shape.page_bytes]))
        needed = pages_for(prompt_tokens - 1) + pages_for(response_tokens)
        if needed > pages:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens} "
                f"need {needed * self._cache_shape.page_bytes / 2**30:.3g} GB of KV cache, which "
                f"has {budget / 2**30:.3g}; raise --inference-dynamic-batching-buffer-size-gb"
            )
        return pages

    @torch.inference_mode()
    def complete(self, samples: Sequence[Sample], params: SamplingParams) -> list[Completion]:
        """Collective over the replica."""
        if self.version is None:
            raise RunError("call sync_weights before generate")
        if not samples:
            PipelineRunner(self.model, self._topology).serve_experts()
            return []
        requests = [Request(s.index, s.prompt_tokens, params.max_new_tokens) for s in samples]
        allowed = self.check_fits(max(len(r.prompt) for r in requests), params.max_new_tokens)
        pages = min(allowed, pages_to_run(requests, self._max_requests))
        codec, cache = self.codec, KVCache(self._cache_shape, pages, self._topology.device)
        runner = GenerationRunner(
            self.model,
            self._topology,
            cache,
            params,
            graphed=self._graphed,
            keeps_routes=self._keeps_routes,
        )
        scheduler = Scheduler(
            requests,
            pages=pages,
            max_running=self._max_requests,
            lanes=runner.depth,
            is_stop=lambda tokens: codec.is_stop(tokens, params.stop),
        )
        with self.model.frozen(), closing(runner):
            run_to_end(scheduler, runner, cache, params.seed)
            runner.serve_experts()
        return [
            replace(codec.completion(done.tokens, done.log_probs, params, self.version), routes=own)
            for done, own in zip(scheduler.rollouts, runner.routes(scheduler.rollouts), strict=True)
        ]

    @torch.inference_mode()
    def score(self, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        """Collective over the replica."""
        runner = PipelineRunner(self.model, self._topology)
        with self.model.frozen():
            scores = score_responses(
                samples,
                Packing(),
                self._topology.device,
                temperature,
                lambda batch: self._topology.pp.concatenate(runner.score(batch)),
            )
            runner.serve_experts()
        return scores
