"""What makes a run the run that it is, by the names that a refused resume prints."""

import json
from collections.abc import Sequence
from typing import Any

import xxhash

from megatron_rl.checkpoint.manifest import DEMONSTRATIONS, RENDERING
from megatron_rl.models.architecture import Architecture
from megatron_rl.run.plan import Plan
from megatron_rl.samples import Sample

_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype")


def run_identity(plan: Plan) -> dict[str, Any]:
    """Content, not paths: files may move."""
    config, shape = plan.config, {"type": plan.source.config.model_type}
    if config.model.train_backend == "megatron":
        architecture = Architecture.of(plan.source)
        shape |= architecture.as_flags() | {"rope": dict(sorted(architecture.rope.items()))}
    else:
        stored = json.loads(plan.source.config.to_json_string(use_diff=False))
        shape |= {name: value for name, value in stored.items() if name not in _INCIDENTAL}
    return {
        "--train-backend": config.model.train_backend,
        **{f"the model's {name}": value for name, value in shape.items()},
        "the tokenizer": plan.codec.fingerprint,
        "the EOS ids": sorted(plan.codec.eos_ids),
        "the precision": "bf16" if config.model.bf16 else "fp32",
        "the tokens or labels of --prompt-data": plan.prompts.fingerprint
        if plan.prompts
        else "none",
        DEMONSTRATIONS: _fingerprint(plan.experts),
        RENDERING: 2,
        "--rollout-shuffle": config.data.rollout_shuffle,
        "--seed": config.model.seed,
    }


def _fingerprint(samples: Sequence[Sample]) -> str:
    if not samples:
        return "none"
    digest = xxhash.xxh3_64()
    for s in samples:
        content = (s.prompt_tokens, s.response_tokens, s.loss_mask, s.label)
        digest.update(json.dumps(content).encode())
    return f"{len(samples)} rows, {digest.hexdigest()}"
