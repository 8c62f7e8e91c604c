"""Checks that vLLM, after a sync, is the trainer's model."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np
from torch import Tensor

from megatron_rl.backends.vllm.requests import Completion, Draw
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.engine.sampler import noise_stream
from megatron_rl.errors import RunError
from megatron_rl.models.codec import Codec
from megatron_rl.record import ROLLOUT_LOG_PROBS, Record
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import SamplingParams

LENGTH = 144  # The prompt fills a block of the cache, which on a CPU has 128 tokens.
_SAMPLES = 8
_SAMPLING = SamplingParams(max_new_tokens=8, temperature=0.7)
_TEXT = (
    "A baker has 48 eggs. She uses 6 for each cake, and sells a cake for $12. On Monday she bakes "
    "5 cakes, and on Tuesday as many as the other eggs allow. Her brother asks how much she earns "
    "if she sells them all, so she works it out step by step. "
)


def probe_requests(codec: Codec, longest: int) -> list[Completion]:
    text = codec.tokenizer.encode(_TEXT, add_special_tokens=False)
    sampled = min(_SAMPLING.max_new_tokens, longest // 2)
    prompt = list(islice(cycle(text), min(LENGTH, longest) - sampled))
    draws = (Draw(_SAMPLING, noise_stream(0, sample), len(prompt)) for sample in range(_SAMPLES))
    return [Completion(prompt, draw, sampled) for draw in draws]


def check_probe(
    own: Sequence[Completion],
    score: Callable[[TokenBatch, float], Tensor | None],
    ranks: Ranks,
    tolerance: float,
) -> None:
    """Collective over both roles. `own` is what this rank's vLLM has sampled, if it has one."""
    if any(ranks.gather(bool(own and own[0].cached_tokens))):
        raise RunError("after a sync, vLLM still used what it had cached under the older weights")
    records = [Record.of_turn(one.tokens, one.sampled, one.log_probs) for one in own]
    # Sound replicas all sample the same tokens, or nearly.
    distinct = {one.tokens.tobytes(): one for one in ranks.concatenate(records)}
    scores = score(TokenBatch(list(distinct.values())), _SAMPLING.temperature)
    known = ranks.concatenate([] if scores is None else [scores.cpu().numpy()])[0]
    trainer = dict(zip(distinct, np.split(known, len(distinct)), strict=True))
    errors = [
        abs(one.columns[ROLLOUT_LOG_PROBS] - trainer[one.tokens.tobytes()]) for one in records
    ]
    for rank, error in enumerate(ranks.gather(np.mean(errors) if errors else 0)):
        if not error <= tolerance:
            raise RunError(
                f"after a sync, vLLM's log-probs on rank {rank} differ from the trainer's by "
                f"{error:.3g} a token, so it runs another model; use --rollout-backend native, or "
                f"if that is only rounding, raise --vllm-max-logprob-diff from {tolerance:g}"
            )
