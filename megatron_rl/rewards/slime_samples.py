"""A sample as slime's and miles's reward functions expect it."""

import sys
from contextlib import suppress
from enum import Enum, StrEnum
from functools import cache
from importlib import import_module
from typing import Any

from megatron_rl.rewards.texts import Shown
from megatron_rl.samples import as_messages


class _StandIn:
    """Serves where neither library is installed."""

    class Status(StrEnum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

        def __eq__(self, other: object) -> bool:
            """A function may compare it with its own copy of slime's enum."""
            return str(self) == (other.value if isinstance(other, Enum) else other)

        def __ne__(self, other: object) -> bool:
            return not self == other

        __hash__ = str.__hash__


def slime_sample(shown: Shown) -> Any:
    sample, kind = shown.sample, _sample_class()
    row, own = sample.metadata, sample.metadata.get("metadata")
    # slime hands over the label's column whole, where the other dialects get its `ground_truth`.
    wrapped = (v for v in row.values() if isinstance(v, dict) and "ground_truth" in v)
    made = kind()
    vars(made).update(
        prompt=shown.rendered_prompt,
        messages=[*as_messages(shown.asked), *(shown.turns or ())],
        response=shown.response,
        label=next((v for v in wrapped if v["ground_truth"] is sample.label), sample.label),
        metadata=own if isinstance(own, dict) else dict(row),
        tokens=[*sample.prompt_tokens, *sample.response_tokens],
        response_length=len(sample.response_tokens),
        status=kind.Status("truncated" if sample.finish_reason == "length" else "completed"),
        index=sample.index,
        group_index=sample.group_index,
        rollout_log_probs=sample.rollout_log_probs and list(sample.rollout_log_probs),
        loss_mask=sample.loss_mask and list(sample.loss_mask),
        reward=None,
    )
    return made


@cache
def _sample_class() -> Any:
    """Prefers the library that the function has imported, since it may test `isinstance`."""
    for library in sorted(("slime", "miles"), key=lambda name: name not in sys.modules):
        with suppress(ImportError):
            return import_module(f"{library}.utils.types").Sample
    return _StandIn
