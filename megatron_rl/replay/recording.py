"""Writes a recording, in the `.pt` layout of slime and miles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_rl.errors import InputError
from megatron_rl.files import atomic_write, check_writable, fill_template
from megatron_rl.samples import Sample

FORMAT_VERSION = 1


def check_template(template: str) -> None:
    flag = "--save-debug-rollout-data"
    if "{rollout_id}" not in template or not template.endswith(".pt"):
        raise InputError(f"{flag} needs {{rollout_id}} and .pt, such as dir/{{rollout_id}}.pt")
    check_writable(fill_template(template, 0).parent, flag)


def save_recording(
    path: Path, samples: Sequence[Sample], *, rollout_id: int, metadata: Mapping[str, Any]
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "rollout_id": rollout_id,
        "metadata": dict(metadata),
        "samples": [_to_row(sample) for sample in samples],
    }
    with atomic_write(path) as file:
        torch.save(content, file)


def _to_row(sample: Sample) -> dict[str, Any]:
    log_probs, mask = sample.rollout_log_probs, sample.loss_mask
    return {
        "index": sample.index,
        "group_index": sample.group_index,
        "prompt": sample.prompt,
        "label": sample.label,
        "response": sample.response,
        "tokens": [*sample.prompt_tokens, *sample.response_tokens],
        "response_length": len(sample.response_tokens),
        "reward": sample.reward,
        "loss_mask": None if mask is None else list(mask),
        "rollout_log_probs": None if log_probs is None else list(log_probs),
        "status": "truncated" if sample.finish_reason == "length" else "completed",
        "metadata": dict(sample.metadata),
        "policy_version": sample.policy_version,
    }
