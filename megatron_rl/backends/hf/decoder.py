"""transformers' `generate`, steered by the shared keyed sampler."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from megatron_rl.backends.hf.model import score
from megatron_rl.batch.packing import Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.engine.dealer import Dealer
from megatron_rl.engine.feed import Feed, Request
from megatron_rl.engine.sampler import check_finite, keys_at, noise_stream, sample
from megatron_rl.engine.sequences import Turn
from megatron_rl.errors import RunError
from megatron_rl.metrics.engine_counts import EngineCounts
from megatron_rl.models.codec import Codec
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams


@dataclass
class _Sequence:
    """Nothing is cached between turns, so this has all of its tokens."""

    request: Request  # The latest.
    turn: Turn
    tokens: list[int]
    prompt_length: int


class HFDecoder:
    """Each rank is a replica. Batches are closed, so the groups are all dealt at the start, and
    episodes take their turns together.
    """

    lockstep_reason = "transformers generates in closed batches"

    def __init__(self, codec: Codec, ranks: Ranks, max_requests: int) -> None:
        self.codec, self.length_limit = codec, codec.source.length_limit
        self.ranks = self.replicas = ranks
        self.replica, self.max_requests = Ranks(), max_requests
        self.model: Any = None
        self.counts = EngineCounts()
        self.version = 0

    def sample_from(self, model: torch.nn.Module, version: int) -> None:
        self.model, self.version = model, version

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.length_limit.check(prompt_tokens, response_tokens)

    @torch.no_grad()
    def serve(self, feed: Feed, sampling: SamplingParams) -> dict[int, list[Sample]]:
        if self.model is None:
            raise RunError("call sync_weights before generate")
        model, self.counts, known = self.model, EngineCounts(), dict[int, _Sequence]()
        # The model's own settings, such as a repetition penalty, would change the distribution.
        own, was_training = model.generation_config, model.training
        model.generation_config = GenerationConfig()
        try:
            requests = feed.take(Dealer(feed.requests.sizes, self.replicas).deal_all())
            while feed.unfinished:
                for batch in self._batches(_asking(requests, known)):
                    self._run(model.eval(), batch, sampling, feed)
                requests = feed.arrivals("for all")
        finally:
            model.generation_config = own
            model.train(was_training)
        return feed.own_groups(self.version, {})

    @torch.no_grad()
    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        model, packing = self.model, Packing(shares_prompts=False)
        return score_tokens(batch, packing, model.device, temperature, lambda b: score(model, b)[0])

    def _batches(self, sequences: Iterable[_Sequence]) -> Iterator[list[_Sequence]]:
        """A row that has finished still steps along, so a batch must fit the model as a whole."""
        pads, batch, width, steps = _takes_padding(self.model), list[_Sequence](), 0, 0
        for sequence in sequences:
            length, new = len(sequence.tokens), sequence.turn.max_new_tokens
            self.check_fits(length, new)
            fits = max(width, length) + max(steps, new) <= self.length_limit.tokens
            if batch and not (
                fits and len(batch) < self.max_requests and (pads or length == width)
            ):
                yield batch
                batch, width, steps = [], 0, 0
            batch.append(sequence)
            width, steps = max(width, length), max(steps, new)
        if batch:
            yield batch

    def _run(self, model: Any, batch: list[_Sequence], params: SamplingParams, feed: Feed) -> None:
        width = max(len(sequence.tokens) for sequence in batch)
        padding = [[0] * (width - len(sequence.tokens)) for sequence in batch]
        inputs = [pad + sequence.tokens for pad, sequence in zip(padding, batch, strict=True)]
        self.counts.peak_running = max(self.counts.peak_running, len(batch))
        self.counts.prefill_tokens += width * len(batch)
        steering = _Steering(batch, params, self.codec)
        steps = max(sequence.turn.max_new_tokens for sequence in batch)
        model.generate(
            input_ids=torch.tensor(inputs, device=model.device),
            attention_mask=torch.tensor(
                [pad + [1] * (width - len(pad)) for pad in padding], device=model.device
            ),
            generation_config=GenerationConfig(max_new_tokens=steps, pad_token_id=0),
            logits_processor=LogitsProcessorList([steering.choose]),
            stopping_criteria=StoppingCriteriaList([steering.finished]),
        )
        for row, sequence in enumerate(batch):
            sequence.tokens += steering.tokens[row]
            feed.deliver(sequence.request.key, steering.tokens[row], steering.log_probs[row])


def _asking(requests: Iterable[Request], known: dict[int, _Sequence]) -> Iterator[_Sequence]:
    """Yields the sequences that want a turn, and keeps those that may want another in `known`."""
    for request in requests:
        earlier, given = known.pop(request.key, None), list(request.tokens)
        if request.turn is None:
            continue
        tokens = earlier.tokens + given if earlier else given
        prompt_length = earlier.prompt_length if earlier else len(given)
        sequence = _Sequence(request, request.turn, tokens, prompt_length)
        if request.turn.keeps_pages:
            known[request.key] = sequence
        yield sequence


def _takes_padding(model: Any) -> bool:
    """Padding on the left misleads a model that takes no positions, or has recurrent layers."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    is_attention = all("attention" in kind and "linear" not in kind for kind in layers or ())
    return is_attention and "position_ids" in inspect.signature(model.forward).parameters


class _Steering:
    """Samples each token itself, and leaves greedy decoding no other choice."""

    def __init__(self, batch: list[_Sequence], params: SamplingParams, codec: Codec) -> None:
        self._batch, self._params, self._codec = batch, params, codec
        streams = [noise_stream(s.request.seed, s.request.sample_id) for s in batch]
        self._streams = np.array(streams, np.uint64)
        self._first_places = np.array([len(s.tokens) - s.prompt_length for s in batch])
        self._stopped = [False] * len(batch)
        self.tokens: list[list[int]] = [[] for _ in batch]
        self.log_probs: list[list[float]] = [[] for _ in batch]

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        places = self._first_places + [len(tokens) for tokens in self.tokens]
        keys = torch.from_numpy(keys_at(self._streams, places))
        shard = VocabShard(0, self._codec.source.vocab_size)
        drawn = sample(scores, keys.to(scores.device), shard, self._params)
        for row, (token, log_prob) in enumerate(drawn.tolist()):
            if not self._stopped[row]:
                tokens, turn = self.tokens[row], self._batch[row].turn
                check_finite(log_prob, self._batch[row].request.sample_id)
                tokens.append(int(token))
                self.log_probs[row].append(log_prob)
                is_full = len(tokens) == turn.max_new_tokens
                self._stopped[row] = is_full or self._codec.is_stop(tokens, turn.stop)
        return torch.zeros_like(scores).scatter_(1, drawn[:, :1].long(), 1.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor(self._stopped, device=input_ids.device)
