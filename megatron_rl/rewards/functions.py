"""Makes a callable of what --custom-rm-path names, and tells which trainer it was written for."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from megatron_rl.rows.columns import column_name
from megatron_rl.rows.reader import INPUT_KEYS

VERL = ("solution_str", "ground_truth", "extra_info", "data_source")
VERL_BATCHED = tuple(f"{name}s" for name in VERL)
_TRL = ("prompts", "completions", "completion_ids")
_TRL_HELPERS = ("trainer_state", "log_metric", "log_extra")
_SWIFT_ONLY = ("response_token_ids", "is_truncated")
_SWIFT = (*_SWIFT_ONLY, "messages", "finish_reason", "prompt_id", "request_id", "rollout_infos")
_SUPPLIED = {
    "trl": (*_TRL, *_TRL_HELPERS),
    "swift": (*_SWIFT, "trainer_state"),
    "verl": (*VERL[:3], *VERL_BATCHED),
}


@dataclass(frozen=True)
class RewardSpec:
    """All that a worker needs to set a function up. `settings` are the run's, as `args`."""

    path: str
    dialect: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardSignature:
    dialect: str
    columns: tuple[str, ...]  # Those that the function cannot be called without.
    is_batched: bool
    is_async: bool
    takes_environments: bool


class RewardFunction:
    """Raises TypeError for a function that cannot be called as it stands."""

    def __init__(self, target: Any, spec: RewardSpec) -> None:
        self.args = Namespace(**{**spec.settings, **spec.kwargs})
        self.function, self.kwargs = _build(target, spec, self.args)
        parameters = inspect.signature(self.function).parameters.values()
        self.named = {p.name: p for p in parameters if _is_named(p)}
        self._takes_any = _takes_any(parameters)
        dialect = spec.dialect or _detect(list(self.named), inspect.isclass(target))
        if dialect is None:
            raise TypeError(
                f"its parameters ({', '.join(self.named)}) fit no dialect; say which with "
                "--rm-dialect, or for a factory, give its arguments with --rm-kwargs"
            )
        self.dialect = dialect
        if dialect == "verl" and self.response_parameter in (*INPUT_KEYS, "instruction"):
            raise TypeError(
                f"its first parameter, {self.response_parameter!r}, would get the response; name "
                "the response's parameter 'solution_str', and the others after their columns"
            )
        if dialect == "slime":  # Its functions read their options from `args`.
            self.kwargs = self.accepted(self.kwargs)
        for name in self.kwargs.keys() - self.accepted(self.kwargs).keys():
            raise TypeError(f"--rm-kwargs gives it {name!r}, which it does not take")

    @property
    def description(self) -> RewardSignature:
        calls = (self.function, type(self.function).__call__)
        is_async = any(map(inspect.iscoroutinefunction, calls))
        takes_environments = self.dialect == "trl" and bool(self.accepted({"environments": None}))
        return RewardSignature(
            self.dialect, self.columns, self.is_batched, is_async, takes_environments
        )

    @property
    def is_batched(self) -> bool:
        if self.dialect == "slime":
            return list(self.named)[1:2] in (["samples"], ["group"])
        return self.dialect != "verl" or "solution_strs" in self.named

    @property
    def columns(self) -> tuple[str, ...]:
        if self.dialect == "slime":
            return ()
        given = {*_SUPPLIED[self.dialect], *self.kwargs, self.response_parameter}
        if self.dialect == "trl" and getattr(self.args, "environment", None):
            given.add("environments")
        return tuple(n for n, p in self.named.items() if p.default is p.empty and n not in given)

    @property
    def response_parameter(self) -> str | None:
        """ms-swift passes the response by position, and so does verl to its own scorers."""
        names = [name for name in self.named if name != "data_source"]
        if self.dialect == "swift":
            return names[0] if names else None
        is_unnamed = not {"solution_str", "solution_strs"} & set(names)
        if self.dialect == "verl" and is_unnamed and names and names[0] not in VERL:
            return names[0]
        return None

    def accepted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those that the function takes, under its own spellings."""
        own = {column_name(name): name for name in self.named}
        return {
            own.get(column_name(name), name): value
            for name, value in arguments.items()
            if self._takes_any or column_name(name) in own
        }


def _build(target: Any, spec: RewardSpec, args: Namespace) -> tuple[Callable[..., Any], Any]:
    """Returns the function, and the --rm-kwargs that no class or factory has taken."""
    if not callable(target):
        raise TypeError("it is not a function, a factory or a class")
    parameters, kwargs = inspect.signature(target).parameters, dict(spec.kwargs)
    if isinstance(target, type) and "args" in parameters and _is_named(parameters["args"]):
        # ms-swift's classes read their options from `args`.
        takes_any = _takes_any(parameters.values())
        taken = {name: value for name, value in kwargs.items() if takes_any or name in parameters}
        built = target(**taken | {"args": args})
    elif inspect.isclass(target) or _is_factory(parameters, kwargs):
        built = target(**kwargs)
    else:
        return target, kwargs
    if not callable(built):
        raise TypeError("what it makes cannot be called; for a function, see --rm-dialect")
    return built, {}


def _is_factory(parameters: Mapping[str, Parameter], kwargs: Mapping[str, Any]) -> bool:
    """A factory asks for nothing that comes from a sample."""
    return _detect(list(parameters), False) is None and all(
        _is_named(p) and (p.default is not p.empty or name in kwargs)
        for name, p in parameters.items()
    )


def _takes_any(parameters: Iterable[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _is_named(parameter: Parameter) -> bool:
    return parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)


def _detect(names: list[str], is_class: bool) -> str | None:
    if {"solution_str", "solution_strs"} & set(names):
        return "verl"
    if names[:1] == ["args"] and names[1:2] in (["sample"], ["samples"], ["group"]):
        return "slime"
    if {"prompts", "completion_ids", "environments"} & set(names):
        return "trl"
    if is_class or set(_SWIFT_ONLY) & set(names):
        return "swift"
    if "completions" in names:
        return "trl"
    return "verl" if {"ground_truth", "extra_info"} & set(names) else None
