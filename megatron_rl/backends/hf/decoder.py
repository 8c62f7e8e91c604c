"""transformers' `generate`, steered by the shared keyed sampler."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from megatron_rl.backends.hf.model import score
from megatron_rl.backends.protocols import Requests
from megatron_rl.batch.packing import Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.engine.dealer import Dealer
from megatron_rl.engine.sampler import check_finite, noise_keys, sample
from megatron_rl.errors import RunError
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.models.codec import Codec
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Completion, Sample, SampleMixin, SamplingParams, by_prompt


class HFDecoder:
    """Each rank is a replica. Batches are closed, so the groups are all dealt at the start."""

    def __init__(self, codec: Codec, ranks: Ranks, max_requests: int) -> None:
        self.codec = codec
        self.ranks = self.replicas = ranks
        self.model: Any = None
        self.counts = EngineCounts()
        self._version = 0
        self._max_requests = max_requests

    def sample_from(self, model: torch.nn.Module, version: int) -> None:
        self.model, self._version = model, version

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.codec.source.length_limit.check(prompt_tokens, response_tokens)

    def generate(self, requests: Requests, sampling: SamplingParams) -> dict[int, list[Sample]]:
        groups = {n: requests.draw(n) for n in Dealer(requests.sizes, self.replicas).deal_all()}
        samples = [sample for group in groups.values() for sample in group]
        order = [place for alike in by_prompt(samples) for place in alike]
        completions = self._complete([samples[place] for place in order], sampling)
        outputs = dict(zip(order, completions, strict=True))
        done = iter(SampleMixin.merge_outputs(samples, [outputs[n] for n in range(len(samples))]))
        return {number: list(islice(done, len(group))) for number, group in groups.items()}

    @torch.no_grad()
    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        model, packing = self.model, Packing(shares_prompts=False)
        return score_tokens(batch, packing, model.device, temperature, lambda b: score(model, b)[0])

    @torch.no_grad()
    def _complete(self, samples: Sequence[Sample], params: SamplingParams) -> list[Completion]:
        if self.model is None:
            raise RunError("call sync_weights before generate")
        model, completions = self.model, []
        self.counts = EngineCounts()
        # The model's own settings, such as a repetition penalty, would change the distribution.
        own, was_training = model.generation_config, model.training
        model.generation_config = GenerationConfig()
        try:
            for batch in self._batches(samples):
                completions += self._run(model.eval(), batch, params)
        finally:
            model.generation_config = own
            model.train(was_training)
        return completions

    def _batches(self, samples: Sequence[Sample]) -> Iterator[Sequence[Sample]]:
        pads = _takes_padding(self.model)
        for _, alike in groupby(samples, lambda sample: 0 if pads else len(sample.prompt_tokens)):
            while batch := list(islice(alike, self._max_requests)):
                yield batch

    def _run(
        self, model: Any, samples: Sequence[Sample], params: SamplingParams
    ) -> list[Completion]:
        width = max(len(s.prompt_tokens) for s in samples)
        self.check_fits(width, params.max_new_tokens)
        padding = [[0] * (width - len(s.prompt_tokens)) for s in samples]
        inputs = [[*pad, *s.prompt_tokens] for pad, s in zip(padding, samples, strict=True)]
        self.counts.peak_running = max(self.counts.peak_running, len(samples))
        self.counts.prefill_tokens += width * len(samples)
        steering = _Steering(samples, params, self.codec)
        model.generate(
            input_ids=torch.tensor(inputs, device=model.device),
            attention_mask=torch.tensor(
                [pad + [1] * (width - len(pad)) for pad in padding], device=model.device
            ),
            generation_config=GenerationConfig(
                max_new_tokens=params.max_new_tokens, pad_token_id=0
            ),
            logits_processor=LogitsProcessorList([steering.choose]),
            stopping_criteria=StoppingCriteriaList([steering.finished]),
        )
        return [
            self.codec.completion(tokens, log_probs, params, self._version)
            for tokens, log_probs in zip(steering.tokens, steering.log_probs, strict=True)
        ]


def _takes_padding(model: Any) -> bool:
    """Padding on the left misleads a model that takes no positions, or has recurrent layers."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    is_attention = all("attention" in kind and "linear" not in kind for kind in layers or ())
    return is_attention and "position_ids" in inspect.signature(model.forward).parameters


class _Steering:
    """Samples each token itself, and leaves greedy decoding no other choice."""

    def __init__(self, samples: Sequence[Sample], params: SamplingParams, codec: Codec) -> None:
        self._ids = [sample.index for sample in samples]
        self._params = params
        self._codec = codec
        self._stopped = [False] * len(samples)
        self.tokens: list[list[int]] = [[] for _ in samples]
        self.log_probs: list[list[float]] = [[] for _ in samples]

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        keys = noise_keys(self._params.seed, self._ids, [len(tokens) for tokens in self.tokens])
        shard = VocabShard(0, self._codec.source.vocab_size)
        drawn = sample(scores, keys.to(scores.device), shard, self._params)
        for row, (token, log_prob) in enumerate(drawn.tolist()):
            if not self._stopped[row]:
                check_finite(log_prob, self._ids[row])
                self.tokens[row].append(int(token))
                self.log_probs[row].append(log_prob)
                self._stopped[row] = self._codec.is_stop(self.tokens[row], self._params.stop)
        return torch.zeros_like(scores).scatter_(1, drawn[:, :1].long(), 1.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor(self._stopped, device=input_ids.device)
