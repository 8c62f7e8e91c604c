"""Runs in a worker, and calls a reward function as the trainer that it was written for would."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from megatron_rl.rewards.environments import restored
from megatron_rl.rewards.functions import VERL, RewardFunction, RewardSignature, RewardSpec
from megatron_rl.rewards.inputs import RewardInput
from megatron_rl.rewards.scores import Score, read_batch, read_one
from megatron_rl.rows.columns import column_name
from megatron_rl.rows.image_marks import ImagesForUsers
from megatron_rl.samples import as_messages
from megatron_rl.util.user_code import load_named
from megatron_rl.workers.calls import on_main_thread


@dataclass(frozen=True)
class TrainingProgress:
    steps_done: int = 0
    steps: int = 0


@dataclass(frozen=True)
class RewardCall:
    """One call's samples: a group for a batched function, and otherwise one."""

    inputs: Sequence[RewardInput]
    progress: TrainingProgress
    # What the function logs through TRL's callbacks, with a value for each sample.
    logged: dict[str, Sequence[Any]] = field(default_factory=dict)


def call_function(reward: RewardFunction, call: RewardCall) -> Any:
    """Returns whatever the function does, which may be awaitable."""
    if any(item.images for item in call.inputs):
        call = replace(call, inputs=_with_pil_images(reward, call.inputs))
    if getattr(reward.args, "custom_agent_function_path", None):
        _check_columns(reward, call)
    positional, named = _DIALECTS[reward.dialect](reward, call)
    return reward.function(*positional, **reward.accepted(named) | reward.kwargs)


def _with_pil_images(reward: RewardFunction, inputs: Sequence[RewardInput]) -> list[RewardInput]:
    images = ImagesForUsers(image for item in inputs for image in item.images)
    if (is_trl := reward.dialect == "trl") and _wants_messages(reward):
        inputs = [replace(item, asked=as_messages(item.asked)) for item in inputs]
    return [item.with_pil_images(images, as_parts=is_trl) for item in inputs]


def _check_columns(reward: RewardFunction, call: RewardCall) -> None:
    """Start-up cannot check these, since an agent's result adds to them."""
    present = {column_name(name) for item in call.inputs for name in _row(reward, item)}
    for name in reward.columns:
        if column_name(name) not in present:
            raise LookupError(f"it needs {name!r}, which neither the row nor the agent gave")


Arguments = tuple[Sequence[Any], dict[str, Any]]


def _wants_messages(reward: RewardFunction) -> bool:
    """TRL's own functions take messages only, and their annotations say so."""
    annotation = getattr(reward.named.get("completions"), "annotation", "")
    is_annotated = "list[list[dict" in str(annotation).lower().replace("typing.", "")
    return is_annotated or bool(getattr(reward.args, "rm_completions_as_messages", False))


def _trl(reward: RewardFunction, call: RewardCall) -> Arguments:
    wants_messages = _wants_messages(reward)
    prompts = [as_messages(s.asked) if wants_messages else s.asked for s in call.inputs]
    named = _columns(reward, call)
    if states := [item.environment for item in call.inputs if item.environment]:
        named["environments"] = [restored(state, reward.args.environment) for state in states]
    return (), named | {
        "prompts": prompts,
        "completions": [
            s.response if isinstance(prompt, str) else s.replies
            for s, prompt in zip(call.inputs, prompts, strict=True)
        ],
        "completion_ids": [item.token_ids for item in call.inputs],
        "trainer_state": _trainer_state(call.progress),
        "log_extra": lambda column, values: call.logged.update({column: list(values)}),
        "log_metric": lambda name, value: call.logged.update({name: [value] * len(call.inputs)}),
    }


def _swift(reward: RewardFunction, call: RewardCall) -> Arguments:
    samples = [item.sample for item in call.inputs]
    defaults = {
        "response_token_ids": [item.token_ids for item in call.inputs],
        "finish_reason": [sample.finish_reason for sample in samples],
        "is_truncated": [sample.finish_reason == "length" for sample in samples],
        "prompt_id": [f"prompt_{sample.group_index}" for sample in samples],
        "request_id": [f"sample_{sample.index}" for sample in samples],
        "rollout_infos": [{} for _ in samples],
        "trainer_state": _trainer_state(call.progress),
    }
    chats = [[*as_messages(item.asked), *item.replies] for item in call.inputs]
    named = defaults | _columns(reward, call) | {"messages": chats}
    named.pop(reward.response_parameter or "", None)
    return [[item.response for item in call.inputs]], named


def _verl(reward: RewardFunction, call: RewardCall) -> Arguments:
    each = [_verl_arguments(reward, item) for item in call.inputs]
    if reward.is_batched:
        columns = {name: [arguments[name] for arguments in each] for name in reward.columns}
        plural = {f"{name}s": [arguments[name] for arguments in each] for name in VERL}
        return (), columns | plural
    if alias := reward.response_parameter:
        each[0][alias] = each[0].pop("solution_str")
    return (), each[0]


def _verl_arguments(reward: RewardFunction, item: RewardInput) -> dict[str, Any]:
    row = {column_name(name): value for name, value in _row(reward, item).items()}
    extra = row.get("extra_info") or {}
    if isinstance(extra, dict):
        # verl counts the prompt, each of the model's turns, and each round of results between.
        turns = 2 * sum(message["role"] == "assistant" for message in item.replies)
        extra = {"num_turns": turns, "rollout_reward_scores": {}} | extra
    columns = {name: row.get(column_name(name)) for name in ("data_source", *reward.columns)}
    given = {"solution_str": item.response, "ground_truth": item.sample.label}
    return columns | given | {"extra_info": extra}


def _slime(reward: RewardFunction, call: RewardCall) -> Arguments:
    samples = [slime_sample(item) for item in call.inputs]
    return [reward.args, samples if reward.is_batched else samples[0]], {}


def _columns(reward: RewardFunction, call: RewardCall) -> dict[str, Any]:
    """Rows of one file may lack a column that others have."""
    rows = [_row(reward, item) for item in call.inputs]
    names = dict.fromkeys(name for row in rows for name in row)
    found = reward.accepted({name: [row.get(name) for row in rows] for name in names})
    return {name: [None] * len(rows) for name in reward.columns} | found


def _row(reward: RewardFunction, item: RewardInput) -> dict[str, Any]:
    """A sample's metadata lacks the prompt's own column, which a function may still name."""
    prompts = {"prompt": item.asked, "messages": as_messages(item.asked)}
    row = dict(item.sample.metadata)
    lacking = (set(map(column_name, reward.named)) & prompts.keys()) - set(map(column_name, row))
    if item.images and "images" not in map(column_name, row):
        row["images"] = list(item.images)
    return row | {name: prompts[name] for name in lacking}


def _trainer_state(progress: TrainingProgress) -> SimpleNamespace:
    return SimpleNamespace(global_step=progress.steps_done, max_steps=progress.steps)


_DIALECTS: dict[str, Callable[[RewardFunction, RewardCall], Arguments]] = {
    "trl": _trl,
    "swift": _swift,
    "verl": _verl,
    "slime": _slime,
}


class _SlimeSample:
    """Stands for slime's `Sample` where neither slime nor miles is installed."""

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


def slime_sample(item: RewardInput) -> Any:
    """Returns the sample as slime's and miles's reward functions expect it."""
    sample, kind = item.sample, _sample_class()
    row, own = sample.metadata, sample.metadata.get("metadata")
    # slime hands over the label's column whole, where the other dialects get its `ground_truth`.
    wrapped = (v for v in row.values() if isinstance(v, dict) and "ground_truth" in v)
    made = kind()
    vars(made).update(
        prompt=item.rendered_prompt,
        messages=[*as_messages(item.asked), *(item.turns or ())],
        response=item.response,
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
        multimodal_inputs={"images": list(item.images)} if item.images else None,
    )
    return made


@cache
def _sample_class() -> Any:
    """Prefers the library that the function has imported, since it may test `isinstance`."""
    for library in sorted(("slime", "miles"), key=lambda name: name not in sys.modules):
        with suppress(ImportError):
            return import_module(f"{library}.utils.types").Sample
    return _SlimeSample


class RewardHost:
    def __init__(self, spec: RewardSpec) -> None:
        self._reward = RewardFunction(load_named(spec.path, registry="orms"), spec)
        self._description = self._reward.description

    async def describe(self, session: int) -> RewardSignature:
        return self._description

    async def score(self, session: int, call: RewardCall) -> list[Score] | Score:
        """A single score is the failure of the whole call."""
        if self._description.is_async:
            result = call_function(self._reward, call)
        else:
            result, error = await on_main_thread(partial(call_function, self._reward, call))
            if error:
                raise error
        result = await result if inspect.isawaitable(result) else result
        key = getattr(self._reward.args, "reward_key", None)
        if self._description.is_batched:
            return read_batch(result, len(call.inputs), call.logged, key)
        return [read_one(result, key)]

    def leave(self, session: int) -> None:
        """A call leaves no state behind."""
