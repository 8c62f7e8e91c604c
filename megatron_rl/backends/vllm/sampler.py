"""Our keyed sampling, as a logits processor inside vLLM."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from megatron_rl.backends.vllm.requests import Draw
from megatron_rl.engine.sampler import keys_at, sample
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.runtime.device import start_copy_to_host, to_device

DRAW = "megatron_rl"  # The key of a request's `Draw`, in its `extra_args`.


class KeyedLogitsProcessor(LogitsProcessor):
    """Leaves each row one finite logit: that of our token, set to its log-probability.

    vLLM decodes greedily and reports the processed logit, so none of its own sampling takes part.
    A speculated token is accepted just where it is ours.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._speculates = vllm_config.speculative_config is not None
        self._vocabulary = VocabShard(0, req_states.vocab_size)
        self._draws: list[Draw | None] = [None] * req_states.max_num_reqs  # By slot.

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._draws[req_idx] = (sampling_params.extra_args or {}).get(DRAW)
        return self._draws[req_idx] is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots, lengths = ctx.idx_mapping_np, ctx.seq_lens_upper_bound_np
        if self._speculates:  # Only the device then knows each row's position.
            slots, lengths = ctx.expanded_idx_mapping.cpu().numpy(), ctx.pos.cpu().numpy() + 1
        draws = [draw for slot in slots.tolist() if (draw := self._draws[slot])]
        if len(draws) < len(logits):  # vLLM's warm-up.
            return logits
        # A row in the middle of its prompt is drawn too, and then discarded.
        places = (lengths[: len(draws)] - [draw.prompt_length for draw in draws]).clip(min=0)
        vocabulary = replace(self._vocabulary, banned=draws[0].banned)
        logits = vocabulary.without_banned(logits, 0, -torch.inf)
        choose = self._given if draws[0].given else self._sampled
        tokens, log_probs = choose(logits, draws, places)
        return logits.fill_(-torch.inf).scatter_(1, tokens, log_probs)

    def _sampled(
        self, logits: Tensor, draws: list[Draw], places: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        keys = keys_at(np.array([draw.noise_stream for draw in draws], np.uint64), places)
        sampling, top = draws[0].sampling, draws[0].listed.top if draws[0].listed else None
        drawn = sample(logits, to_device(keys, logits.device), self._vocabulary, sampling, top)
        if top:
            wait = start_copy_to_host(drawn)
            for row, (draw, place) in enumerate(zip(draws, places.tolist(), strict=True)):
                assert draw.listed
                draw.listed.pending[place] = wait, row
        # Logits that are not finite give no token, and are reported by the log-probability.
        return drawn[:, :1].long().clamp(0, self._vocabulary.size - 1), drawn[:, 1:2]

    def _given(
        self, logits: Tensor, draws: list[Draw], places: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        given = [d.given[min(n, len(d.given) - 1)] for d, n in zip(draws, places, strict=True)]
        tokens = to_device(np.array(given, np.int64), logits.device)[:, None]
        scaled = logits[:, : self._vocabulary.size] / draws[0].sampling.log_prob_temperature
        return tokens, scaled.log_softmax(dim=1).gather(1, tokens)
