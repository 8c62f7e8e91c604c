"""Calls a reward function the way the trainer that it was written for would."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from types import SimpleNamespace
from typing import Any

from megatron_rl.data.rows import column_name
from megatron_rl.samples import Sample, as_messages

BATCHED = ("trl", "swift")
_SUPPLIED = {
    "trl": ("prompts", "completions", "completion_ids"),
    "swift": ("completions", "messages"),
    "verl": ("solution_str", "ground_truth", "extra_info"),
}


@dataclass(frozen=True)
class RewardFunction:
    function: Callable[..., Any]
    dialect: str
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, target: Any, dialect: str | None, settings: Mapping[str, Any]) -> "RewardFunction":
        is_class = inspect.isclass(target)
        function = target
        if is_class:
            takes_args = "args" in inspect.signature(target).parameters
            function = target(Namespace(**settings)) if takes_args else target()
        if not callable(function):
            raise TypeError("it is not a function or a class whose instances can be called")
        names = list(inspect.signature(function).parameters)
        parameter = inspect.signature(function).parameters.get("trainer_state")
        if parameter and parameter.default is parameter.empty:
            raise TypeError("it needs TRL's trainer_state, which is not passed; give it a default")
        return cls(function, dialect or _detect(names, is_class), settings)

    @property
    def columns(self) -> list[str]:
        """Those that the function cannot be called without."""
        if self.dialect == "slime":
            return []
        named = self._named()[self.dialect == "swift" :]
        return [
            p.name for p in named if p.default is p.empty and p.name not in _SUPPLIED[self.dialect]
        ]

    def call(self, samples: Sequence[Sample]) -> Any:
        """Whatever the function returns, which may be awaitable. Unbatched dialects take one."""
        first = samples[0]
        if self.dialect == "slime":
            return self.function(Namespace(**self.settings), _slime_sample(first))
        if self.dialect == "verl":
            row = {column_name(name): value for name, value in first.metadata.items()}
            given = {name: row.get(name) for name in ("data_source", "extra_info", *self.columns)}
            given |= {"solution_str": first.response, "ground_truth": first.label}
            return self.function(
                **self._accepted(given | {"extra_info": row.get("extra_info") or {}})
            )

        names = dict.fromkeys([*(name for s in samples for name in s.metadata)])
        columns: dict[str, Any] = {name: [s.metadata.get(name) for s in samples] for name in names}
        # Rows of one file may lack a column that others have.
        columns = {name: [None] * len(samples) for name in self.columns} | self._accepted(columns)
        if self.dialect == "swift":
            chats = [[*as_messages(s.prompt), _answer(s)] for s in samples]
            columns.pop("completions", None)
            return self.function(
                [s.response for s in samples], **self._accepted(columns | {"messages": chats})
            )
        columns["prompts"] = [s.prompt for s in samples]
        columns["completions"] = [
            s.response if isinstance(s.prompt, str) else [_answer(s)] for s in samples
        ]
        columns["completion_ids"] = [list(s.response_tokens) for s in samples]
        return self.function(**self._accepted(columns))

    def _named(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def _accepted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Under the function's own spelling, and only what it takes."""
        parameters = inspect.signature(self.function).parameters.values()
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        own = {column_name(p.name): p.name for p in self._named()}
        return {
            own.get(column_name(name), name): value
            for name, value in arguments.items()
            if takes_any or column_name(name) in own
        }


class _Status(StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


def _detect(names: list[str], is_class: bool) -> str:
    if "solution_str" in names:
        return "verl"
    if names[:2] == ["args", "sample"]:
        return "slime"
    if is_class and not {"prompts", "completion_ids"} & set(names):
        return "swift"
    if set(_SUPPLIED["trl"]) & set(names):
        return "trl"
    raise TypeError(
        f"its parameters ({', '.join(names)}) fit no dialect; say which with --rm-dialect"
    )


def _answer(sample: Sample) -> dict[str, str]:
    return {"role": "assistant", "content": sample.response}


def _slime_sample(sample: Sample) -> SimpleNamespace:
    own = sample.metadata.get("metadata")
    return SimpleNamespace(
        prompt=sample.prompt,
        response=sample.response,
        label=sample.label,
        metadata=own if isinstance(own, dict) else dict(sample.metadata),
        tokens=[*sample.prompt_tokens, *sample.response_tokens],
        response_length=len(sample.response_tokens),
        status=_Status.TRUNCATED if sample.finish_reason == "length" else _Status.COMPLETED,
        Status=_Status,
        index=sample.index,
        group_index=sample.group_index,
    )
