"""A run's plan: its model, data and length, all checked before the weights load."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.config import BatchConfig, Config, Mode, RunSpec
from megatron_rl.data.demonstrations import Demonstrations, with_trained_marked
from megatron_rl.data.shares import Shares
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.critic import FLAG as CRITIC_FLAG
from megatron_rl.planning.critic import CriticPlan
from megatron_rl.planning.frozen_models import FLAGS, FrozenPlan
from megatron_rl.planning.preflight import (
    count_steps,
)
from megatron_rl.planning.tasks import TaskPlan
from megatron_rl.replay.provenance import provenance
from megatron_rl.rollout.recordings import Recordings
from megatron_rl.util.text import counted, excerpt


@dataclass(frozen=True)
class Plan:
    config: Config
    source: ModelSource
    codec: Codec
    limit: LengthLimit
    steps: int = 0
    recordings: Recordings | None = None
    tasks: dict[str, TaskPlan] = field(default_factory=dict)  # An outline has none.
    demonstrations: Demonstrations | None = None
    held_out: dict[str, Demonstrations] = field(default_factory=dict)
    adapter: Adapter | None = None
    frozen: dict[str, FrozenPlan] = field(default_factory=dict)  # By the column that each fills.
    critic: CriticPlan | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def spec(self) -> RunSpec:
        return self.config.spec

    @property
    def other_models(self) -> dict[str, FrozenPlan | CriticPlan]:
        """Returns those that a flag names, by that flag."""
        critic = {CRITIC_FLAG: self.critic} if self.critic and self.critic.name else {}
        return {**{FLAGS[column]: own for column, own in self.frozen.items()}, **critic}

    @property
    def other_limits(self) -> dict[str, LengthLimit]:
        return {f"{flag} {own.name}": own.limit for flag, own in self.other_models.items()}

    @property
    def shares(self) -> Shares:
        return Shares({name: task.weight for name, task in self.config.tasks.items()})

    @property
    def prompt_count(self) -> int:
        return sum(task.prompts.count for task in self.tasks.values() if task.prompts)

    @property
    def has_images(self) -> bool:
        """Whether any of the data that has been read has one."""
        prompts = (rows for task in self.tasks.values() for rows in task.sets())
        shown = filter(None, (self.demonstrations, *self.held_out.values()))
        return any(rows.image_tokens for rows in prompts) or any(rows.has_images for rows in shown)

    def steps_under(self, batch: BatchConfig) -> int:
        """Returns the length that those settings give a run on this data."""
        if self.spec.mode is Mode.SUPERVISED and self.demonstrations:
            return count_steps(batch, len(self.demonstrations), batch.rows_per_supervised_step)
        if self.prompt_count:
            return count_steps(batch, self.prompt_count, batch.grpo_prompts_per_step)
        return batch.train_iters or self.steps

    def provenance(self, world_size: int, *, held_out: bool = False) -> dict[str, Any]:
        layout, bf16, vllm = self.spec.generator.layout, self.config.model.bf16, self.spec.runs_vllm
        sampling = attrgetter("eval_sampling" if held_out else "train_sampling")
        tasks = {name: sampling(own) for name, own in self.config.by_task.items()}
        parts = sampling(self.config), self.codec, layout, world_size
        return provenance(*parts, bf16=bf16, from_vllm=vllm, tasks=tasks)

    def describe(self) -> Iterator[tuple[str, str]]:
        batch, prompts = self.config.batch, self.prompt_count
        if self.demonstrations:
            rows = f"{counted(len(self.demonstrations), 'row')} from {self.config.mix.expert_data}"
            count = demonstration_count(batch.samples_per_step, self.config.mix.expert_data_ratio)
            yield "experts", rows + (f", {count} a step" if prompts else "")
            if self.spec.mode is Mode.SUPERVISED:
                yield (
                    "trained",
                    excerpt(with_trained_marked(self.demonstrations[0], self.codec), 400),
                )
        for name, path in self.config.mix.eval_expert_data:
            yield f"loss {name}", f"{counted(len(self.held_out[name]), 'held-out row')} from {path}"
        if self.critic:
            yield "critic", self.critic.describe()
        if self.recordings:
            yield "replay", f"{self.recordings.flag} {self.recordings.template}"
        for name, task in self.tasks.items():
            if name and task.summary:
                share = f", with {float(self.shares.share(name)):.1%} of the prompts"
                yield "task", name + share * bool(prompts)
            yield from task.describe()
        if self.spec.mode is Mode.SUPERVISED:
            rows = counted(batch.rows_per_supervised_step, "row")
            yield "steps", f"{self.steps:,} supervised, of {rows}"
        elif self.steps:
            groups = counted(batch.grpo_prompts_per_step, "prompt")
            groups += f" x {counted(batch.grpo_group_size, 'sample')}"
            yield "steps", f"{self.steps:,}, of {groups if prompts else 'one recording each'}"
        for note in (*self.notes, *(note for task in self.tasks.values() for note in task.notes())):
            yield "note", note
