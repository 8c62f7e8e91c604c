"""Our engine and plain vLLM, each playing rollouts that are written out as tokens beforehand."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import torch

from benchmarks.contenders import Report
from benchmarks.workload import Timing, Workload, native_dtype, synchronised_time
from megatron_rl import SamplingParams
from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.record import ROLLOUT_LOG_PROBS, Record
from megatron_rl.runtime.determinism import arithmetic
from megatron_rl.runtime.device import CPU_CACHE_BYTES, claim_device

_GPU_CACHE_BYTES = 24 * 2**30  # Both engines are on the card at once.


class Exchange(NamedTuple):
    given: tuple[int, ...]  # The prompt, or in a later turn a tool's result.
    most_tokens: int


@dataclass(frozen=True)
class Script:
    """A rollout. Unless an EOS ends a turn, each has just its most tokens."""

    samples: list[list[Exchange]]
    stops_at_eos: bool

    @property
    def longest_prompt(self) -> int:
        return max(len(turns[0].given) for turns in self.samples)

    @property
    def longest_response(self) -> int:
        return max(
            sum(len(given) + most for given, most in turns) - len(turns[0].given)
            for turns in self.samples
        )


def play_ours(work: Workload, report: Report, scripts: Sequence[Script]) -> None:
    """The generator of a run, with a run's defaults."""
    from megatron_rl.backends.megatron.backend import build_actor
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.runtime.job import joined

    flags = [
        "--debug-rollout-only",
        "--bf16" if native_dtype() == torch.bfloat16 else "--fp32",
        f"--inference-dynamic-batching-buffer-size-gb={_cache_bytes() / 2**30}",
    ]
    device, codec = claim_device(), Codec(ModelSource(work.model))
    ends = codec.eos_ids
    with arithmetic(is_deterministic=True), joined(device, timedelta(hours=1)) as job:
        actor = build_actor(parse_flags(flags).spec, codec, 1, job)
        for version, script in enumerate(scripts):
            actor.sync_weights(version)
            codec.eos_ids = ends if script.stops_at_eos else frozenset()
            report(_on_our_generator(actor.generator, script))


def _on_our_generator(generator: Any, script: Script) -> Timing:
    """The time includes packing the weights and allocating the cache, as every rollout must."""
    log_probs: list[list[float]] = [[] for _ in script.samples]
    left = [list(turns) for turns in script.samples]
    arrivals: list[Request] = []

    def next_request(key: int) -> Request:
        given, most = left[key].pop(0)
        return Request(key, given, Turn(max_new_tokens=most, keeps_pages=bool(left[key])), key)

    def deliver(key: int, turn: Record) -> None:
        log_probs[key] += turn.columns[ROLLOUT_LOG_PROBS].tolist()
        if left[key]:
            arrivals.append(next_request(key))

    start = synchronised_time()
    with generator.generating(SamplingParams(max_new_tokens=script.longest_response)):
        generator.check_fits(script.longest_prompt, script.longest_response)
        first = [next_request(key) for key in range(len(left))]
        generator.submit(first, is_last=not any(left))
        while generator.step(deliver) or arrivals:
            if arrivals:
                generator.submit(arrivals)
                arrivals.clear()
    return _timing(start, log_probs, generator.counts.prefill_tokens)


def play_vllm(
    work: Workload, report: Report, scripts: Sequence[Script], settings: Mapping[str, Any]
) -> None:
    """vLLM in this process, as a colocated trainer has it, with its own sampler."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM

    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource

    fixed = {
        "dtype": native_dtype(),
        "max_model_len": max(one.longest_prompt + one.longest_response for one in scripts) + 1,
        "kv_cache_memory_bytes": _cache_bytes(),
        "gpu_memory_utilization": 0.4,  # It checks that so much is free.
        "generation_config": "vllm",
        "skip_tokenizer_init": True,
    }
    ends, llm = sorted(Codec(ModelSource(work.model)).eos_ids), LLM(work.model, **fixed | settings)
    for script in scripts:
        if not llm.reset_prefix_cache():  # As it must be after every update of the weights.
            raise RuntimeError("vLLM kept its prefix cache")
        report(_on_vllm(llm.llm_engine, script, ends if script.stops_at_eos else []))


def _on_vllm(engine: Any, script: Script, ends: list[int]) -> Timing:
    """Each turn is a request with the whole history, which the prefix cache has seen."""
    from vllm.sampling_params import RequestOutputKind
    from vllm.sampling_params import SamplingParams as Params

    log_probs: list[list[float]] = [[] for _ in script.samples]
    histories: list[list[int]] = [[] for _ in script.samples]
    left, numbers, prefilled = [list(turns) for turns in script.samples], count(), 0

    def ask(key: int) -> None:
        given, most = left[key].pop(0)
        histories[key] += given
        params = Params(
            max_tokens=most,
            stop_token_ids=ends,
            logprobs=0,  # The sampled token's alone.
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"prompt_token_ids": list(histories[key])}
        engine.add_request(f"{key} {next(numbers)}", prompt, params)

    start = synchronised_time()
    for key in range(len(left)):
        ask(key)
    while engine.has_unfinished_requests():
        for output in engine.step():
            key, (turn,) = int(output.request_id.split()[0]), output.outputs
            # As in our count, the input that draws the first token is no part of prefill.
            prefilled += len(histories[key]) - output.num_cached_tokens - 1
            histories[key] += turn.token_ids
            log_probs[key] += turn.logprobs.logprobs
            if left[key]:
                ask(key)
    return _timing(start, log_probs, prefilled)


def _timing(start: float, log_probs: list[list[float]], prefilled: int) -> Timing:
    seconds, lengths = synchronised_time() - start, tuple(map(len, log_probs))
    metrics = {
        "prefilled": prefilled,
        "log_prob": sum(map(sum, log_probs)) / sum(lengths),
        "threads": torch.get_num_threads(),
    }
    return Timing(None, sum(lengths) / seconds, seconds, lengths, metrics=metrics)


def _cache_bytes() -> int:
    return _GPU_CACHE_BYTES if torch.cuda.is_available() else CPU_CACHE_BYTES
