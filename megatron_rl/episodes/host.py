"""Holds the user's tools, environments and agent inside a worker, and calls them."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from numbers import Number
from types import ModuleType
from typing import Any

from megatron_rl.episodes.results import Shown, as_shown, has_image
from megatron_rl.rewards.environments import saved_state
from megatron_rl.rewards.scores import Score, read_one
from megatron_rl.rows.columns import column_name
from megatron_rl.rows.image_marks import ImagesForUsers
from megatron_rl.rows.images import Image
from megatron_rl.rows.messages import tool_names
from megatron_rl.rows.reader import LABEL_KEYS
from megatron_rl.samples import as_messages
from megatron_rl.util.text import excerpt
from megatron_rl.util.user_code import load_named
from megatron_rl.workers.calls import on_main_thread, on_thread

_NOT_TOOLS = ("reset", "get_reward")

Images = tuple[Image, ...]


@dataclass(frozen=True)
class UserCode:
    """Each is the object itself, or a path that names it."""

    tools: Sequence[Any] = ()
    environment: Any = None
    agent: Any = None


@dataclass(frozen=True)
class Toolkit:
    """What a worker found in the user's code."""

    schemas: list[dict[str, Any]] = field(default_factory=list)
    # The tools that are the environment's methods, and whether each one is async.
    methods: Mapping[str, bool] = field(default_factory=dict)
    name: str | None = None  # Of the environment or the agent.
    gives_reward: bool = False  # Whether that may give one.

    @property
    def tool_names(self) -> list[str]:
        return tool_names(self.schemas)


class EpisodeHost:
    """A job may call any public method. Only `max_characters` at each end of a result are sent
    back, since the model could not be shown more.
    """

    def __init__(self, code: UserCode) -> None:
        found = [_loaded(tool) for tool in code.tools]
        self._functions = [
            f for one in found for f in (one if type(one) in (list, tuple) else [one])
        ]
        self._factory, self._agent = _loaded(code.environment), _loaded(code.agent)
        if isinstance(self._factory, Mapping):
            raise TypeError("a run takes one environment, not a dict of them")
        for one in (*self._functions, *filter(None, (self._factory, self._agent))):
            if not callable(one):
                raise TypeError(f"{excerpt(repr(one), 60)} is not a function or a class")
        self._tools = {function.__name__: function for function in self._functions}
        # Each environment has one thread for its life, as a database connection may insist.
        self._environments: dict[int, tuple[Any, ThreadPoolExecutor]] = {}
        self._need_main_thread: set[Any] = set()

    async def describe(self, session: int) -> Toolkit:
        if self._agent:
            agent = getattr(self._agent, "__name__", type(self._agent).__name__)
            return Toolkit(name=agent, gives_reward=True)
        from transformers.utils import get_json_schema  # Only one worker pays for this import.

        methods, name, gives_reward = {}, None, False
        if self._factory:
            environment = await self._invoke(self._factory)
            name, gives_reward = type(environment).__name__, hasattr(environment, "get_reward")
            if not hasattr(environment, "reset"):
                raise TypeError(f"the environment {name} has no reset()")
            methods = _tools_of(environment)
        functions = [*self._functions, *methods.values()]
        names = [function.__name__ for function in functions]
        for repeated in (one for one in names if names.count(one) > 1):
            raise TypeError(f"two tools are named {repeated}")
        if not functions:
            raise TypeError("there is no tool: no function, and no public method")
        is_async = {name: inspect.iscoroutinefunction(method) for name, method in methods.items()}
        return Toolkit(list(map(get_json_schema, functions)), is_async, name, gives_reward)

    async def reset(
        self, session: int, row: Mapping[str, Any], images: Images, seed: int, max_characters: float
    ) -> Shown:
        thread = ThreadPoolExecutor(1)
        environment = await self._invoke(self._factory, thread)
        self._environments[session] = environment, thread
        if images:
            own = ImagesForUsers(images)
            row = own.in_columns(row) | {"prompt": own.in_prompt(row["prompt"], "trl")}
        if "seed" in inspect.signature(environment.reset).parameters:
            row = {"seed": seed, **row}
        text = await self._invoke(environment.reset, thread, _accepted(environment.reset, row))
        if not (isinstance(text, str | None) or has_image(text)):
            raise TypeError(
                f"reset() must return text, images or None, not {excerpt(repr(text), 60)}"
            )
        return as_shown("" if text is None else text, max_characters)

    async def call(
        self, session: int, name: str, arguments: Mapping[str, Any], max_characters: float
    ) -> Shown:
        if name in self._tools:
            function, thread = self._tools[name], None
        else:
            environment, thread = self._environments[session]
            function = getattr(environment, name)
        return as_shown(await self._invoke(function, thread, arguments), max_characters)

    async def finish(self, session: int, saves_state: bool) -> tuple[Score, bytes | None]:
        environment, thread = self._environments[session]
        reward = None
        if hasattr(environment, "get_reward"):
            reward = await self._invoke(environment.get_reward, thread)
        return _read_reward(reward), saved_state(environment) if saves_state else None

    async def play(
        self, session: int, arguments: Mapping[str, Any], images: Images = ()
    ) -> tuple[Score, dict[str, Any], bool, str | None]:
        """Also returns whether `answer` is the label that was given, and its class if no value."""
        if dspy := sys.modules.get("dspy"):
            _turn_cache_off(dspy)
        if images:  # The prompt is then ready for OpenAI's SDK.
            own = ImagesForUsers(images)
            prompt = own.in_prompt(as_messages(arguments["prompt"]), "openai")
            arguments = {
                **arguments,
                "prompt": prompt,
                "metadata": own.in_columns(arguments["metadata"]),
            }
        arguments, labels = _with_traceable_labels(arguments)
        result = await self._invoke(self._agent, None, _accepted(self._agent, arguments))
        if not isinstance(result, Mapping | None):
            raise TypeError(f"an agent returns a dict or None, not {excerpt(repr(result), 60)}")
        result = dict(result or {})
        # The rank never imports the user's classes, so only plain values go back.
        plain = json.loads(json.dumps(result, default=_plain))
        is_label = any(result.get("answer") is label for label in labels)
        return _read_reward(result.get("reward")), plain, is_label, _class_of(result.get("answer"))

    def leave(self, session: int) -> None:
        self._environments.pop(session, None)

    async def _invoke(
        self,
        function: Callable[..., Any],
        thread: ThreadPoolExecutor | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Any:
        """A plain function runs on a thread, so that its waiting holds up no other episode."""
        call, key = partial(function, **arguments or {}), getattr(function, "__code__", function)
        if inspect.iscoroutinefunction(function):
            return await call()
        if id(key) not in self._need_main_thread:
            result, error = await on_thread(call, thread)
            if isinstance(error, ValueError) and "main thread" in f"{error} {error.__context__}":
                self._need_main_thread.add(id(key))  # It sets a signal's handler.
                result, error = await on_main_thread(call)
        else:
            result, error = await on_main_thread(call)
        if error:
            raise error
        return await result if inspect.isawaitable(result) else result


def _loaded(value: Any) -> Any:
    return load_named(value) if isinstance(value, str) else value


def _tools_of(environment: Any) -> dict[str, Any]:
    """Looks at the class, since a property of an environment that is not reset yet may fail."""
    members = inspect.getmembers(type(environment), inspect.isfunction)
    names = (name for name, _ in members if not name.startswith("_") and name not in _NOT_TOOLS)
    return {name: getattr(environment, name) for name in names}


def _accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


@cache
def _turn_cache_off(dspy: ModuleType) -> None:
    """It ignores the URL, so it would give a whole group one sample's turn, or an old one."""
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)


def _with_traceable_labels(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Gives the label an identity that no answer of the model's can have, in its column too."""
    label, metadata = arguments["label"], dict(arguments["metadata"])
    labels = [own := _copy_of(label)]
    if isinstance(label, str) and len(label) > 1:  # It may also lie inside a column, as in verl.
        labels.append(label)
    for name, value in metadata.items():
        if value is label or (column_name(name) in LABEL_KEYS and str(value) == str(label)):
            metadata[name] = _copy_of(value)
            labels.append(metadata[name])
    traceable = [one for one in labels if one not in (None, "") and not isinstance(one, bool)]
    return {**arguments, "label": own, "metadata": metadata}, traceable


class _SmallInt(int):
    pass


def _copy_of(value: Any) -> Any:
    """Python has one object for each character and small number, unless it is made like this."""
    if type(value) is int and -5 <= value <= 256:
        return _SmallInt(value)
    return "".join([value, ""]) if type(value) is str else value


def _class_of(answer: Any) -> str | None:
    """The text of an SDK's message or of a typed output has more in it than the answer."""
    is_value = isinstance(answer, str | Number | list | tuple | dict | None)
    return None if is_value or hasattr(answer, "tolist") else type(answer).__name__


def _read_reward(value: Any) -> Score:
    return Score() if value is None else read_one(value, None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
