"""transformers' `generate`, steered by the shared keyed sampler."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.backends.hf.images import showing, tower_of
from megatron_rl.backends.hf.model import changing_tensors, score
from megatron_rl.batch.packing import Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config.spec import TopTokens
from megatron_rl.engine.sampler import check_finite, keys_at, listed_columns, noise_stream, sample
from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.errors import RunError
from megatron_rl.image_tokens import BatchImages, Images
from megatron_rl.metrics.performance import EngineCounts
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.vision.tower import Tower
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.record import Record
from megatron_rl.rollout.generator import Capacity, Deliver, GeneratorInfo
from megatron_rl.runtime.ranks import HOST_TIMEOUT, Ranks
from megatron_rl.samples import SamplingParams


@dataclass
class _HFSequence:
    """A sequence with all of its tokens, since nothing is cached between turns."""

    request: Request  # The latest.
    turn: Turn
    tokens: list[int]
    prompt_length: int
    images: Images


class HFGenerator:
    """What `HFRolloutMixin` generates with. Only its constructor is public.

    `hf_checkpoint` is the name or folder that has the tokenizer. Samples are shared out over the
    ranks of `group`, each of which is a replica; None means this process alone. Construction is
    collective over them.
    """

    def __init__(
        self,
        hf_checkpoint: str | Path | Codec,
        *,
        group: dist.ProcessGroup | None = None,
        max_requests: int = 256,
    ) -> None:
        if not isinstance(codec := hf_checkpoint, Codec):
            codec = Codec(ModelSource(codec))
        if group is not None and group.size() > 1:
            # The caller's group would time out on a rank that waits for a long rollout.
            members = dist.get_process_group_ranks(group)
            group = dist.new_group(members, HOST_TIMEOUT, "gloo", use_local_synchronization=True)
        self.info = GeneratorInfo(
            codec=codec,
            length_limit=codec.source.length_limit,
            max_requests=max_requests,
            ranks=Ranks(group),
            replica=Ranks(),
            data_parallel=Ranks(group),
            lockstep_reason="transformers generates in closed batches",
        )
        self.model: Any = None
        self._tower: Tower | None = None
        self.own_copy: Any = None  # An off-policy run samples from older weights.
        self.top_tokens: TopTokens | None = None
        self.counts, self.version = EngineCounts(), 0
        self._sampling = SamplingParams(max_new_tokens=1)
        self._waiting: list[_HFSequence] = []
        self._kept: dict[int, _HFSequence] = {}  # By key, those that may get another turn.

    def load_weights(self, model: Any, version: int) -> None:
        if self.own_copy is not None:
            fresh, model = changing_tensors(model), self.own_copy
            for name, tensor in changing_tensors(model).items():
                tensor.copy_(fresh[name])
        # These wrappers would hide the model's own generation settings, and its arguments.
        model = model.module if isinstance(model, DistributedDataParallel) else model
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.version = version

    @contextmanager
    def generating(self, sampling: SamplingParams) -> Iterator[None]:
        if (model := self.model) is None:
            raise RunError("call sync_weights before generate")
        self._sampling, self.counts, self._waiting, self._kept = sampling, EngineCounts(), [], {}
        # The model's own settings, such as a repetition penalty, would change the distribution.
        self._find_tower()
        own, was_training = model.generation_config, model.training
        model.eval().generation_config = GenerationConfig()
        try:
            yield
        finally:
            model.train(was_training).generation_config = own

    def capacity(self, prompt_tokens: int, group_size: int) -> Capacity:
        """Batches are closed, so the groups are all dealt at the start."""
        return Capacity(2**40)

    def submit(self, requests: Sequence[Request], *, is_last: bool = False) -> None:
        for request in requests:
            assert request.turn
            earlier, given = self._kept.pop(request.key, None), list(request.tokens)
            if earlier:
                tokens, prompt_length = earlier.tokens + given, earlier.prompt_length
            elif past := request.past:
                tokens = [*past.prompt, *past.response.tolist(), *given]
                prompt_length = len(past.prompt)
            else:
                tokens, prompt_length = given, len(given)
            before = earlier or request.past
            images = (before.images if before else ()) + request.images
            self._waiting.append(_HFSequence(request, request.turn, tokens, prompt_length, images))
            if request.turn.keeps_pages:
                self._kept[request.key] = self._waiting[-1]

    @torch.no_grad()
    def step(self, deliver: Deliver) -> bool:
        """Runs every waiting sequence to the end of its turn."""
        waiting, self._waiting = self._waiting, []
        for batch in self._batches(waiting):
            self._run(batch, deliver)
        return bool(waiting)

    def abort(self, key: int) -> None:
        del self._kept[key]

    def interrupt(self, deliver: Deliver) -> None:
        """No turn is ever left half done."""
        self._waiting, self._kept = [], {}

    def wait_for_peers(self) -> None:
        """Replicas share nothing."""

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.info.length_limit.check(prompt_tokens, response_tokens)

    @torch.no_grad()
    def score(self, batch: TokenBatch, temperature: float) -> Tensor:
        model, packing = self.model, Packing(shares_prompts=False)
        tower = self._find_tower()
        return score_tokens(
            batch, packing, model.device, temperature, lambda b: score(model, b, tower)[LOG_PROB]
        )

    def _find_tower(self) -> Tower | None:
        self._tower = tower_of(self.model, self.info.codec.source)
        if self._tower:
            self._tower.start_pass()
        return self._tower

    def _batches(self, sequences: list[_HFSequence]) -> Iterator[list[_HFSequence]]:
        """A row that has finished still steps along, so a batch must fit the model as a whole."""
        pads, batch, width, steps = _takes_padding(self.model), list[_HFSequence](), 0, 0
        for sequence in sequences:
            length, new = len(sequence.tokens), sequence.turn.max_new_tokens
            self.check_fits(length, new)
            fits = max(width, length) + max(steps, new) <= self.info.length_limit.tokens
            if batch and not (
                fits and len(batch) < self.info.max_requests and (pads or length == width)
            ):
                yield batch
                batch, width, steps = [], 0, 0
            batch.append(sequence)
            width, steps = max(width, length), max(steps, new)
        if batch:
            yield batch

    def _run(self, batch: list[_HFSequence], deliver: Deliver) -> None:
        model, width = self.model, max(len(sequence.tokens) for sequence in batch)
        padding = [[0] * (width - len(sequence.tokens)) for sequence in batch]
        inputs = [pad + sequence.tokens for pad, sequence in zip(padding, batch, strict=True)]
        self.counts.peak_running = max(self.counts.peak_running, len(batch))
        self.counts.prefill_tokens += width * len(batch)
        steering = _KeyedLogitsProcessor(batch, self._sampling, self.top_tokens, self.info.codec)
        steps = max(sequence.turn.max_new_tokens for sequence in batch)
        images = BatchImages(width * len(batch))
        for row, one in enumerate(batch):
            images.add(
                (row + 1) * width - len(one.tokens), one.tokens, one.images, 0, len(one.tokens)
            )
        with showing(model, self._tower, images):
            model.generate(
                input_ids=torch.tensor(inputs, device=model.device),
                attention_mask=torch.tensor(
                    [pad + [1] * (width - len(pad)) for pad in padding], device=model.device
                ),
                generation_config=GenerationConfig(max_new_tokens=steps, pad_token_id=0),
                logits_processor=LogitsProcessorList([steering.choose]),
                stopping_criteria=StoppingCriteriaList([steering.finished]),
            )
        self.counts.decode_steps += max(map(len, steering.tokens))
        for row, sequence in enumerate(batch):
            request, tokens = sequence.request, steering.tokens[row]
            sequence.tokens += tokens
            listed = listed_columns(steering.listed[row], self._sampling, self.top_tokens)
            record = Record.of_turn(request.tokens, tokens, steering.log_probs[row], **listed)
            deliver(request.key, record)


def _takes_padding(model: Any) -> bool:
    """Padding on the left misleads a model that takes no positions, or has recurrent layers."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    is_attention = all("attention" in kind and "linear" not in kind for kind in layers or ())
    return is_attention and "position_ids" in inspect.signature(model.forward).parameters


class _KeyedLogitsProcessor:
    """Samples each token itself, and leaves greedy decoding no other choice."""

    def __init__(
        self, batch: list[_HFSequence], params: SamplingParams, top: TopTokens | None, codec: Codec
    ) -> None:
        self._batch, self._params, self._top, self._codec = batch, params, top, codec
        streams = [noise_stream(s.request.seed, s.request.sample_id) for s in batch]
        self._streams = np.array(streams, np.uint64)
        self._first_places = np.array([len(s.tokens) - s.prompt_length for s in batch])
        self._stopped = [False] * len(batch)
        self._earlier = [s.tokens[len(s.tokens) - s.turn.sampled_before :] for s in batch]
        self.tokens: list[list[int]] = [[] for _ in batch]
        self.log_probs: list[list[float]] = [[] for _ in batch]
        self.listed: list[list[np.ndarray]] = [[] for _ in batch]

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        places = self._first_places + [len(tokens) for tokens in self.tokens]
        keys = torch.from_numpy(keys_at(self._streams, places))
        source = self._codec.source
        shard = VocabShard(0, source.vocab_size, banned=source.placeholders)
        drawn = sample(scores, keys.to(scores.device), shard, self._params, self._top)
        table = drawn.cpu().numpy()
        for row, (token, log_prob) in enumerate(table[:, :2].tolist()):
            if not self._stopped[row]:
                tokens, turn = self.tokens[row], self._batch[row].turn
                check_finite(log_prob, self._batch[row].request.sample_id)
                tokens.append(int(token))
                self.log_probs[row].append(log_prob)
                self.listed[row].append(table[row, 2:])
                is_full = len(tokens) == turn.max_new_tokens
                whole = self._earlier[row] + tokens if turn.stop else tokens
                self._stopped[row] = is_full or self._codec.is_stop(whole, turn.stop)
        return torch.zeros_like(scores).scatter_(1, drawn[:, :1].long(), 1.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor(self._stopped, device=input_ids.device)
