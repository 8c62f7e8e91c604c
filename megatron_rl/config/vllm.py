"""The choice of generator, and what is passed to vLLM."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.config.settings import (
    Requirement,
    Section,
    choice,
    json_object,
    positive,
    setting,
)

# Rounding alone gives a mean of about 1e-6 in fp32, and of 0.03 in bf16.
_TOLERANCE_IN_FP32, _TOLERANCE = 0.01, 0.2
_ROUNDS_MORE = ("quantization", "quantization_config", "kv_cache_dtype")

# By the reason, the starts of the names of vLLM's arguments that a user cannot give.
_OURS = {
    "use --hf-checkpoint": "model= model_weights hf_config_path hf_overrides hf_token revision "
    "config_format runner convert language_model_only",
    "use --bf16 or --fp32": "dtype",
    "use --seed": "seed",
    "use --rl-inference-tensor-model-parallel-size": "tensor_parallel_size",
    "use --rl-inference-expert-model-parallel-size": "enable_expert_parallel data_parallel_",
    "use --inference-dynamic-batching-max-requests": "max_num_seqs",
    "use --inference-dynamic-batching-buffer-size-gb": "kv_cache_memory_bytes "
    "gpu_memory_utilization",
    "use --no-decode-graphs": "enforce_eager",
    "use --use-rollout-routing-replay": "enable_return_routed_experts aux_output_config",
    "it follows from the prompts and --rollout-max-response-len": "max_model_len",
    "vLLM runs inside the job's ranks, without a pipeline": "distributed_executor_backend "
    "pipeline_parallel_size prefill_context_parallel_size nnodes node_rank master_ worker_cls "
    "device_ids enable_elastic_ep enable_sleep_mode",
    "the weights come from the trainer": "load_format weight_transfer_config enable_lora "
    "enable_eplb",
    "we sample the tokens ourselves": "logits_processors logprobs_mode max_logprobs "
    "generation_config override_generation_config masked_token_ids watermark_config",
    "give it inside speculative_config": "spec_model",
    "vLLM sees tokens alone": "tokenizer skip_tokenizer_init",
    "no cache may outlive its weights": "kv_transfer_config kv_offloading_",
    "code that comes with a model is never run": "trust_remote_code code_revision",
}


@dataclass(frozen=True)
class RolloutBackendConfig(Section):
    """Generator"""

    rollout_backend: str = choice("native", ["native", "vllm"], "vllm needs the vllm extra")
    vllm_engine_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "passed to vLLM's engine, such as quantization", metavar="JSON"
    )
    vllm_max_logprob_diff: float | None = setting(
        None,
        positive,
        f"from the trainer's, at start-up; default: {_TOLERANCE}, or {_TOLERANCE_IN_FP32} in fp32",
    )

    @property
    def is_vllm(self) -> bool:
        return self.rollout_backend == "vllm"

    def tolerance(self, *, bf16: bool) -> float:
        rounds = bf16 or any(name in (self.vllm_engine_kwargs or ()) for name in _ROUNDS_MORE)
        return self.vllm_max_logprob_diff or (_TOLERANCE if rounds else _TOLERANCE_IN_FP32)

    def conflicts(self) -> Iterator[str]:
        for name in self.vllm_engine_kwargs or ():
            for why, starts in _OURS.items():
                if f"{name}=".startswith(tuple(starts.split())):
                    yield f"--vllm-engine-kwargs cannot set {name}: {why}"

    def requirements(self) -> dict[str, Requirement]:
        names = ["vllm_engine_kwargs", "vllm_max_logprob_diff"]
        return dict.fromkeys(names, (self.is_vllm, "--rollout-backend vllm"))
