"""Starts vLLM inside this rank, and leaves the process as it found it."""

import os
import random
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from megatron_rl.backends.vllm.requirements import SHARE_OF_OWN_GPU
from megatron_rl.config import RunSpec
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.export import write_model_files
from megatron_rl.runtime.device import current_device, steady_cache_bytes
from megatron_rl.runtime.loopback import is_one_node, variables_restored
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.text import excerpt

_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD")
_SAMPLER = "megatron_rl.backends.vllm.sampler:KeyedLogitsProcessor"


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    run: RunSpec
    codec: Codec
    ranks: Ranks  # All that generate.
    longest: int  # The most tokens in a sequence.
    is_untied: bool = False  # An adapter has parted the output layer from the embedding.

    @property
    def tp(self) -> int:
        return self.run.generator.layout.tensor_model_parallel_size

    @property
    def sharing_experts(self) -> int:
        """How many replicas make each pass together. vLLM calls that its DP."""
        return max(self.run.generator.layout.expert_model_parallel_size // self.tp, 1)


def start(spec: EngineSpec) -> Any:
    """Collective. Returns vLLM's `LLM`, with random weights."""
    set_variables()
    from vllm import LLM

    dtype = torch.bfloat16 if spec.run.generator.model.bf16 else torch.float32
    given = dict(spec.run.generator.backend.vllm_engine_kwargs or {})
    if isinstance(drafts := given.get("speculative_config"), dict):
        # A draft model would start with random weights too, and no sync fills those.
        given["speculative_config"] = {"draft_load_config": {"load_format": "auto"}, **drafts}
    with tempfile.TemporaryDirectory() as folder, _as_launched(spec), _keeping_settings():
        # The config of an export, which is never quantized.
        write_model_files(Path(folder), spec.codec, dtype, is_untied=spec.is_untied)
        try:
            with _without_claiming_the_host():
                return LLM(hf_config_path=folder, dtype=dtype, **_arguments(spec), **given)
        except (TypeError, ValueError, KeyError, NotImplementedError) as error:
            raise InputError(_why_not(error, spec, has_arguments=bool(given))) from error


def _why_not(error: Exception, spec: EngineSpec, *, has_arguments: bool) -> str:
    cause = " ".join(str(error).partition("[type=")[0].split())
    if "increasing `gpu_memory_utilization`" in cause:  # We set that argument.
        return (
            f"vLLM's KV cache cannot hold one sequence of {spec.longest:,} tokens; raise "
            "--inference-dynamic-batching-buffer-size-gb, or lower --rollout-max-response-len or "
            "an episode's --rollout-max-context-len"
        )
    with_given = " with these --vllm-engine-kwargs" * has_arguments
    return f"vLLM cannot start{with_given}: {excerpt(cause, 600)}"


def end_groups() -> None:
    """A start that has failed leaves vLLM's, and a later run in this process would find them."""
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        state.cleanup_dist_env_and_memory()


def takes_processors() -> bool:
    """Its runner for CPUs without Triton has the same interface for them, but no argument."""
    from vllm.platforms import current_platform

    return not (current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner())


def _arguments(spec: EngineSpec) -> dict[str, Any]:
    sampling, on_gpu = spec.run.generator.sampling, current_device().type == "cuda"
    return {
        "model": str(spec.codec.source.folder),
        "load_format": "dummy",
        "weight_transfer_config": {"backend": "inproc"},
        "language_model_only": True,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": spec.tp,
        "data_parallel_size": spec.sharing_experts,
        "enable_expert_parallel": spec.run.generator.layout.expert_model_parallel_size > 1,
        "enable_return_routed_experts": spec.run.replays_routes,
        "enable_sleep_mode": spec.run.is_colocated and on_gpu,
        "enforce_eager": not (sampling.decode_graphs and on_gpu),
        "max_model_len": spec.longest,
        "max_num_seqs": sampling.inference_dynamic_batching_max_requests,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # And not the model's, with its penalties and its top-k.
        "logprobs_mode": "processed_logits",
        "logits_processors": [_SAMPLER] if takes_processors() else None,
        "seed": 0,
        **_memory(spec),
    }


def _memory(spec: EngineSpec) -> dict[str, float]:
    """Beside a trainer the cache has a fixed size, as the optimizer has yet to take its share."""
    device = current_device()
    gb = spec.run.generator.sampling.inference_dynamic_batching_buffer_size_gb
    if device.type == "cuda" and not (gb or spec.run.is_colocated):
        return {"gpu_memory_utilization": SHARE_OF_OWN_GPU}
    size = min(spec.ranks.gather(int(gb * 2**30) if gb else steady_cache_bytes(device)))
    if device.type == "cpu":
        return {"kv_cache_memory_bytes": size}
    # vLLM refuses to start unless this share is free, even when it is given a size.
    share = size / torch.cuda.mem_get_info(device)[1]
    return {"kv_cache_memory_bytes": size, "gpu_memory_utilization": share}


def set_variables() -> None:
    """vLLM reads these as it is imported."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # It warns of settings that are ours.
    if "VLLM_HOST_IP" not in os.environ:  # It would find one by connecting to a public address.
        own = "127.0.0.1" if is_one_node() else socket.gethostbyname(socket.gethostname())
        os.environ["VLLM_HOST_IP"] = own
    if current_device().type == "cpu":
        # There it repacks its matrices, and cannot update them in place.
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_RELOAD_MODE="layerwise")


@contextmanager
def _as_launched(spec: EngineSpec) -> Iterator[None]:
    """vLLM takes its place from torchrun's variables, and overwrites some that we read later."""
    together = spec.tp * spec.sharing_experts if spec.sharing_experts > 1 else spec.ranks.size
    with variables_restored(_LAUNCH_VARIABLES):
        os.environ.update(
            RANK=str(spec.ranks.rank % together), LOCAL_RANK=str(current_device().index or 0)
        )
        yield


@contextmanager
def _without_claiming_the_host() -> Iterator[None]:
    """On a CPU, vLLM acts as if it had the process and the machine to itself.

    It would disable `torch.set_num_threads`, bind the trainer's memory to one NUMA node, and give
    its shared memory the same name in every job, so that none could start after one was killed.
    """
    with ExitStack() as stack:
        if current_device().type == "cpu":
            from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

            for owner, name, stand_in in (
                (torch, "set_num_threads", torch.set_num_threads),
                (torch.ops._C, "init_cpu_memory_env", lambda nodes: None),
                (CpuCommunicator, "_all_group_ranks_share_shm_group_name", lambda self: False),
            ):
                stack.enter_context(patch.object(owner, name, stand_in, create=True))
        yield


@contextmanager
def _keeping_settings() -> Iterator[None]:
    """vLLM seeds every generator, so users' code would not follow --seed, and takes one thread."""
    threads = torch.get_num_threads()
    device, of_python, of_numpy = current_device(), random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    torch.set_num_threads(threads)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
