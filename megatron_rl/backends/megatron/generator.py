"""Generation on one replica, through a second instance of Megatron's layers."""

from collections.abc import Sequence
from pathlib import Path

import torch
from megatron.core.utils import get_attr_wrapped_model

from megatron_rl.algorithms.packing import Packing, score_responses
from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.model import PolicyModel, for_inference
from megatron_rl.backends.megatron.parameters import local_parameters
from megatron_rl.backends.megatron.pipeline import PipelineRunner
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.engine.cache import CacheShape, KVCache, pages_for
from megatron_rl.engine.decoding import run_to_end
from megatron_rl.engine.scheduler import Scheduler, pages_to_run
from megatron_rl.engine.sequences import Request
from megatron_rl.errors import InputError, RunError
from megatron_rl.hub.codec import Codec
from megatron_rl.hub.source import ModelSource
from megatron_rl.runtime.device import default_cache_bytes
from megatron_rl.samples import Completion, Sample, SamplingParams


class MegatronGenerator:
    """What `MegatronRolloutMixin` generates with. Only its constructor is public.

    `model` is the GPTModel under training, wrapped or not, and gives the layout and precision.
    `hf_checkpoint` is the Hugging Face name or folder that has its config and tokenizer.
    Construction is collective, and takes no memory for weights: they alias the model's.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        hf_checkpoint: str | Path | Codec,
        *,
        cache_gb: float | None = None,
        max_requests: int = 256,
    ) -> None:
        trained = _unwrapped(model)
        if not isinstance(hf_checkpoint, Codec):
            hf_checkpoint = Codec(ModelSource(hf_checkpoint))
        self._codec = hf_checkpoint
        self._architecture = Architecture.of(self._codec.source)
        self._topology = Topology(trained.pg_collection)
        self._replicas = self._topology.dp
        self._cache_gb = cache_gb
        self._max_requests = max_requests
        self._version: int | None = None

        config = for_inference(
            trained.config,
            sequence_parallel=False,
            perform_initialization=False,
            # These compile anew for each batch size.
            bias_activation_fusion=False,
            bias_dropout_fusion=False,
        )
        self._model = PolicyModel(config, self._architecture, self._topology, trained.vocab_size)
        self._model.eval().requires_grad_(False)
        self._alias(trained)
        self._cache_shape = CacheShape(
            layers=len(self._model.decoder.layers),
            kv_heads=self._architecture.kv_heads // self._topology.tp.size,
            head_dim=self._architecture.head_dim,
            dtype=config.params_dtype,
        )

    def _sync(self, model: torch.nn.Module, version: int) -> None:
        """No KV outlives a call of `_complete`, so none can be stale."""
        self._alias(_unwrapped(model))
        self._model.prepack()
        self._version = version

    def _alias(self, trained: torch.nn.Module) -> None:
        source, own = local_parameters(trained), local_parameters(self._model)
        for name in sorted(source.keys() ^ own.keys()):
            lacking = "the generator" if name in source else "the trained model"
            raise RunError(f"cannot sync weights: {lacking} has no {name}")
        for name, parameter in own.items():
            theirs, ours = ((tuple(p.shape), p.dtype) for p in (source[name], parameter))
            if theirs != ours:
                raise RunError(f"cannot sync {name}: the trained model has {theirs}, not {ours}")
            parameter.data = source[name].data

    def _check_fits(self, prompt_tokens: int, response_tokens: int) -> int:
        """Collective over the replica. Returns how many pages the cache may have."""
        self._architecture.length_limit.check(prompt_tokens, response_tokens)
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
    def _complete(self, samples: Sequence[Sample], params: SamplingParams) -> list[Completion]:
        """Collective over the replica."""
        if self._version is None:
            raise RunError("call sync_weights before generate")
        if not samples:
            return []
        requests = [Request(s.index, s.prompt_tokens, params.max_new_tokens) for s in samples]
        allowed = self._check_fits(max(len(r.prompt) for r in requests), params.max_new_tokens)
        pages = min(allowed, pages_to_run(requests, self._max_requests))
        codec, runner = self._codec, PipelineRunner(self._model, self._topology)
        scheduler = Scheduler(
            requests,
            pages=pages,
            max_running=self._max_requests,
            lanes=runner.depth,
            is_stop=lambda tokens: codec.is_stop(tokens, params.stop),
        )
        cache = KVCache(self._cache_shape, pages, self._topology.device)
        run_to_end(scheduler, runner, cache, params)
        return [
            codec.completion(done.tokens, done.log_probs, params, self._version)
            for done in scheduler.rollouts
        ]

    @torch.inference_mode()
    def _score(self, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        """Collective over the replica."""
        runner = PipelineRunner(self._model, self._topology)
        return score_responses(
            samples,
            Packing(),
            self._topology.device,
            temperature,
            lambda batch: self._topology.pp.concatenate(runner.score(batch)),
        )


def _unwrapped(model: torch.nn.Module) -> PolicyModel:
    return get_attr_wrapped_model(model, "decoder", return_model_obj=True)
