"""A run's reward functions, with their names and weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron_rl.config import RewardConfig
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.record import Record
from megatron_rl.rewards.caller import RewardCaller
from megatron_rl.rewards.code.cases import TEST_KEYS, read_tests
from megatron_rl.rewards.dialects import RewardCall, TrainingProgress
from megatron_rl.rewards.functions import RewardSpec
from megatron_rl.rewards.graders import GRADERS, label_text
from megatron_rl.rewards.inputs import GRADER, RewardInputBuilder
from megatron_rl.rewards.scores import Score
from megatron_rl.rows.columns import column_name
from megatron_rl.rows.reader import LABEL_KEYS
from megatron_rl.runtime.ranks import THIS_PROCESS, Node
from megatron_rl.util.text import excerpt

RecordGroups = Sequence[Sequence[Record]]

_MODEL = "reward_model"  # Its name in metrics.

# The built-in rewards that need a worker, and the dialect of the text that each is shown.
_IN_WORKERS = {
    "math": ("megatron_rl.rewards.math_answer.math", GRADER),
    "deepscaler": ("megatron_rl.rewards.math_answer.deepscaler", GRADER),
    "remote_rm": ("megatron_rl.rewards.remote.remote_rm", "slime"),
}


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    run: Callable[[RecordGroups, TrainingProgress], list[Score]]
    dialect: str | None = None
    columns: Sequence[str] = ()
    model: str | None = None
    load: Callable[[], None] = lambda: None


class RewardSuite:
    """`settings` are what a function finds in its `args`.

    `own_reward` names the environment or the agent, if that gives a reward itself. With a
    reward model, building the suite is collective over the ranks of `node`.
    """

    def __init__(
        self,
        config: RewardConfig,
        settings: Mapping[str, Any],
        codec: Codec,
        own_reward: str | None = None,
        node: Node = THIS_PROCESS,
    ) -> None:
        self.rewards: list[Reward] = []
        self.takes_environments = False
        # What an agent returns joins the row, so a function may ask for more than the data has.
        self._rows_grow = bool(settings.get("custom_agent_function_path"))
        self._may_have_images = not codec.images.refusal
        self._rm_type = config.rm_type
        self._input_builder = RewardInputBuilder(codec, config.rollout_skip_special_tokens)
        self._grader = GRADERS.get(config.rm_type or "")
        self._needs_label = config.rm_type not in (None, "remote_rm")
        weights = iter(config.rm_weights or [1.0] * config.count)
        if self._grader:
            self.rewards.append(Reward(self._grader.name, next(weights), self._grade))
        elif config.rm_type == "code":
            from megatron_rl.rewards.code.reward import CodeReward  # It imports aiohttp.

            run = partial(self._run_code, CodeReward(config, len(node.members)).score)
            self.rewards.append(Reward("code", next(weights), run))
        elif config.rm_type:
            path, dialect = _IN_WORKERS[config.rm_type]
            caller = RewardCaller(RewardSpec(path, None, settings), config)
            run = partial(self._run, caller, dialect)
            self.rewards.append(Reward(config.rm_type, next(weights), run))
        names = _names(config)
        kwargs = _kwargs_by_name(config.rm_kwargs or {}, names)
        for path, name in zip(config.custom_rm_path, names, strict=True):
            spec = RewardSpec(path, config.rm_dialect, settings, kwargs.get(name, {}))
            caller = RewardCaller(spec, config)
            dialect, columns = caller.description.dialect, caller.description.columns
            run = partial(self._run, caller, dialect)
            self.rewards.append(Reward(name, next(weights), run, dialect, columns))
            self._needs_label |= dialect == "verl"
            self.takes_environments |= caller.description.takes_environments
        if config.reward_model:
            # Only runs that have one pay for importing transformers' models.
            from megatron_rl.rewards.reward_model import RewardModel

            model = RewardModel(config.reward_model, settings, codec, node)
            self.rewards.append(
                Reward(_MODEL, next(weights), model.run, model=config.reward_model, load=model.load)
            )
        if own_reward:
            self.rewards.append(Reward(own_reward, 1.0, _own_rewards))

    def load(self) -> None:
        """Collective. Loads a reward model's weights, which otherwise waits for its first use."""
        for reward in self.rewards:
            reward.load()

    @property
    def description(self) -> str:
        return " + ".join(
            (f"{r.weight:g} x " if r.weight != 1 else "")
            + r.name
            + (f" ({r.dialect} dialect)" if r.dialect else "")
            + (f" ({r.model})" if r.model else "")
            for r in self.rewards
        )

    @property
    def label_keys(self) -> tuple[str, ...]:
        return TEST_KEYS if self._rm_type == "code" else LABEL_KEYS

    def check_label(self, label: Any, row: Mapping[str, Any]) -> None:
        if self._rm_type == "code":
            read_tests(label, row)
            return
        if self._needs_label and (label is None or (isinstance(label, str) and not label.strip())):
            raise InputError(
                "the reward needs a label, and this row's is missing or empty; see --label-key"
            )
        if self._grader:
            self._grader.read_label(label)
        elif self._rm_type in ("math", "deepscaler") and label_text(label) is None:
            raise InputError(
                f"--rm-type {self._rm_type} takes text or a number as its label, "
                f"not {excerpt(repr(label), 60)}"
            )

    def check_columns(self, columns: set[str]) -> None:
        present = set(map(column_name, columns)) | ({"images"} if self._may_have_images else set())
        for reward in () if self._rows_grow else self.rewards:
            for column in reward.columns:
                if column_name(column) not in present:
                    raise InputError(
                        f"the reward {reward.name} needs the column {column!r}, which is not "
                        f"among {excerpt(sorted(columns), 200)}"
                    )

    def _run(
        self, caller: RewardCaller, dialect: str, groups: RecordGroups, progress: TrainingProgress
    ) -> list[Score]:
        """A batched function gets a group a call."""
        inputs = [
            [self._input_builder.build(record, dialect) for record in group] for group in groups
        ]
        if not caller.description.is_batched:
            inputs = [[one] for group in inputs for one in group]
        return caller.run([RewardCall(batch, progress) for batch in inputs])

    def _run_code(
        self, score: Callable[..., list[Score]], groups: RecordGroups, _: TrainingProgress
    ) -> list[Score]:
        inputs = [[self._input_builder.build(record, GRADER) for record in g] for g in groups]
        return _failing_objects(groups, score(inputs))

    def _grade(self, groups: RecordGroups, _: TrainingProgress) -> list[Score]:
        assert self._grader
        inputs = (self._input_builder.build(record, GRADER) for group in groups for record in group)
        scores = [Score(self._grader(one.response, one.sample.label)) for one in inputs]
        return _failing_objects(groups, scores)


def _failing_objects(groups: RecordGroups, scores: Sequence[Score]) -> list[Score]:
    kinds = (one.episode and one.episode.answer_class for group in groups for one in group)
    cause = "cannot grade the agent's 'answer' of class {}; return its text or its number"
    pairs = zip(kinds, scores, strict=True)
    return [Score(failure=cause.format(kind)) if kind else score for kind, score in pairs]


def _own_rewards(groups: RecordGroups, _: TrainingProgress) -> list[Score]:
    return [Score(one.episode.reward if one.episode else None) for group in groups for one in group]


def _names(config: RewardConfig) -> list[str]:
    """A name that is taken gets the function's place among all the rewards."""
    names = [config.rm_type] if config.rm_type else []
    for path in config.custom_rm_path:
        name = re.split("[:.]", path)[-1]
        is_taken = name in names or (config.reward_model and name == _MODEL)
        names.append(f"{name}_{len(names) + 1}" if is_taken else name)
    return names[bool(config.rm_type) :]


def _kwargs_by_name(given: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    if all(name in names and isinstance(value, dict) for name, value in given.items()):
        return given
    if len(names) == 1:
        return {names[0]: given}
    raise InputError(
        "with several reward functions, --rm-kwargs takes an object for each name, as in "
        f'{{"{names[0]}": {{…}}}}; the names are {", ".join(names)}'
    )
