"""Calls a reward function the way the trainer that it was written for would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from megatron_rl.rewards.environments import restored
from megatron_rl.rewards.functions import VERL, RewardFunction
from megatron_rl.rewards.slime_samples import slime_sample
from megatron_rl.rewards.texts import Shown
from megatron_rl.rows.columns import column_name
from megatron_rl.samples import as_messages


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    steps: int = 0


@dataclass(frozen=True)
class Call:
    """One call's samples: a group for a batched function, and otherwise one."""

    shown: Sequence[Shown]
    progress: Progress
    # What the function logs through TRL's callbacks, with a value for each sample.
    logged: dict[str, Sequence[Any]] = field(default_factory=dict)


def call_function(reward: RewardFunction, call: Call) -> Any:
    """Returns whatever the function does, which may be awaitable."""
    if getattr(reward.args, "custom_agent_function_path", None):
        _check_columns(reward, call)
    positional, named = _DIALECTS[reward.dialect](reward, call)
    return reward.function(*positional, **reward.accepted(named) | reward.kwargs)


def _check_columns(reward: RewardFunction, call: Call) -> None:
    """Start-up cannot check these, since an agent's result adds to them."""
    present = {column_name(name) for shown in call.shown for name in _row(reward, shown)}
    for name in reward.columns:
        if column_name(name) not in present:
            raise LookupError(f"it needs {name!r}, which neither the row nor the agent gave")


Arguments = tuple[Sequence[Any], dict[str, Any]]


def _trl(reward: RewardFunction, call: Call) -> Arguments:
    # TRL's own functions take messages only, and their annotations say so.
    annotation = getattr(reward.named.get("completions"), "annotation", "")
    wants_messages = "list[list[dict" in str(annotation).lower().replace("typing.", "")
    wants_messages |= bool(getattr(reward.args, "rm_completions_as_messages", False))
    prompts = [as_messages(s.asked) if wants_messages else s.asked for s in call.shown]
    named = _columns(reward, call)
    if states := [shown.environment for shown in call.shown if shown.environment]:
        named["environments"] = [restored(state, reward.args.environment) for state in states]
    return (), named | {
        "prompts": prompts,
        "completions": [
            s.response if isinstance(prompt, str) else _turns(s)
            for s, prompt in zip(call.shown, prompts, strict=True)
        ],
        "completion_ids": [shown.token_ids for shown in call.shown],
        "trainer_state": _trainer_state(call.progress),
        "log_extra": lambda column, values: call.logged.update({column: list(values)}),
        "log_metric": lambda name, value: call.logged.update({name: [value] * len(call.shown)}),
    }


def _swift(reward: RewardFunction, call: Call) -> Arguments:
    samples = [shown.sample for shown in call.shown]
    defaults = {
        "response_token_ids": [shown.token_ids for shown in call.shown],
        "finish_reason": [sample.finish_reason for sample in samples],
        "is_truncated": [sample.finish_reason == "length" for sample in samples],
        "prompt_id": [f"prompt_{sample.group_index}" for sample in samples],
        "request_id": [f"sample_{sample.index}" for sample in samples],
        "rollout_infos": [{} for _ in samples],
        "trainer_state": _trainer_state(call.progress),
    }
    chats = [[*as_messages(shown.asked), *_turns(shown)] for shown in call.shown]
    named = defaults | _columns(reward, call) | {"messages": chats}
    named.pop(reward.response_parameter or "", None)
    return [[shown.response for shown in call.shown]], named


def _verl(reward: RewardFunction, call: Call) -> Arguments:
    each = [_verl_arguments(reward, shown) for shown in call.shown]
    if reward.is_batched:
        plural = {f"{name}s": [arguments[name] for arguments in each] for name in VERL}
        return (), {
            name: [arguments[name] for arguments in each] for name in reward.columns
        } | plural
    if alias := reward.response_parameter:
        each[0][alias] = each[0].pop("solution_str")
    return (), each[0]


def _verl_arguments(reward: RewardFunction, shown: Shown) -> dict[str, Any]:
    row = {column_name(name): value for name, value in _row(reward, shown).items()}
    extra = row.get("extra_info") or {}
    if isinstance(extra, dict):
        # verl counts the prompt, each of the model's turns, and each round of results between.
        turns = 2 * sum(message["role"] == "assistant" for message in _turns(shown))
        extra = {"num_turns": turns, "rollout_reward_scores": {}} | extra
    columns = {name: row.get(column_name(name)) for name in ("data_source", *reward.columns)}
    given = {"solution_str": shown.response, "ground_truth": shown.sample.label}
    return columns | given | {"extra_info": extra}


def _slime(reward: RewardFunction, call: Call) -> Arguments:
    samples = [slime_sample(shown) for shown in call.shown]
    return [reward.args, samples if reward.is_batched else samples[0]], {}


def _columns(reward: RewardFunction, call: Call) -> dict[str, Any]:
    """Rows of one file may lack a column that others have."""
    rows = [_row(reward, shown) for shown in call.shown]
    names = dict.fromkeys(name for row in rows for name in row)
    found = reward.accepted({name: [row.get(name) for row in rows] for name in names})
    return {name: [None] * len(rows) for name in reward.columns} | found


def _row(reward: RewardFunction, shown: Shown) -> dict[str, Any]:
    """A sample's metadata lacks the prompt's own column, which a function may still name."""
    prompts = {"prompt": shown.asked, "messages": as_messages(shown.asked)}
    row = dict(shown.sample.metadata)
    lacking = (set(map(column_name, reward.named)) & prompts.keys()) - set(map(column_name, row))
    return row | {name: prompts[name] for name in lacking}


def _trainer_state(progress: Progress) -> SimpleNamespace:
    return SimpleNamespace(global_step=progress.steps_done, max_steps=progress.steps)


def _turns(shown: Shown) -> list[dict[str, Any]]:
    return shown.turns or [{"role": "assistant", "content": shown.response}]


_DIALECTS: dict[str, Callable[[RewardFunction, Call], Arguments]] = {
    "trl": _trl,
    "swift": _swift,
    "verl": _verl,
    "slime": _slime,
}
