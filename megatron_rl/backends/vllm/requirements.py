"""What a run with vLLM needs, checked without importing it."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from megatron_rl.config import Config

RELEASE = "0.36"  # Its interfaces for weights and for logits change from release to release.
SHARE_OF_OWN_GPU = 0.85  # The rest is for the buckets of a sync, and a reward model.


def installation_problems() -> Iterator[str]:
    mend = "pip install 'megatron-rl[vllm]'"
    try:
        if not (found := version("vllm")).startswith(f"{RELEASE}."):
            yield f"--rollout-backend vllm needs vLLM {RELEASE}, and not {found}; {mend}"
    except PackageNotFoundError:
        yield f"--rollout-backend vllm needs vLLM; {mend}"


def layout_problems(config: Config, world_size: int) -> Iterator[str]:
    tp, pp, _, ep = config.spec.generator.layout.sizes.values()
    if pp > 1:
        yield "--rl-inference-pipeline-model-parallel-size cannot go with --rollout-backend vllm"
    if ep > 1 and ep % tp:
        yield (
            f"vLLM spreads experts over whole TP groups, so at TP {tp} its EP cannot be {ep}; set "
            f"--rl-inference-expert-model-parallel-size to 1 or a multiple of {tp}"
        )
    ranks = config.spec.generating_ranks(world_size)
    for kind, size in (("tensor", tp), ("expert", ep)):
        if config.model.train_backend == "hf" and ranks % size:  # Megatron's own check says more.
            yield (
                f"--rl-inference-{kind}-model-parallel-size {size} does not divide the {ranks} "
                "ranks that generate"
            )


def problems_on_cpus(config: Config) -> Iterator[str]:
    if config.spec.generator.layout.expert_model_parallel_size > 1:
        yield "vLLM crashes under EP on CPUs; pass --rl-inference-expert-model-parallel-size 1"


def repeatability_note(*, on_gpus: bool) -> str:
    if on_gpus:
        return (
            "vLLM chooses its GPU kernels by timing, so this run may not repeat or resume to the "
            "bit; its recordings replay exactly, and --rollout-backend native repeats"
        )
    return "vLLM's rounding depends on the batch, so this run repeats to the bit only in one layout"
