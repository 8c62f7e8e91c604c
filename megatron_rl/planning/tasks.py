"""What is settled for each task: how its prompts are rendered, its episodes, and its inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from megatron_rl.config import Config
from megatron_rl.config.tasks import of_task
from megatron_rl.data.prompts import PromptSummary
from megatron_rl.episodes.host import Toolkit
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.planning.chat_format import plan_codec
from megatron_rl.planning.episodes import EpisodePlan, plan_episodes
from megatron_rl.planning.inputs import Inputs, InputSummary, load_inputs
from megatron_rl.runtime.job import Job
from megatron_rl.util.text import excerpt

_RENDERING = ("apply_chat_template", "apply_chat_template_kwargs", "continue_final_message")


@dataclass(frozen=True)
class TaskPlan:
    config: Config
    codec: Codec
    limit: LengthLimit
    episodes: EpisodePlan | None = None
    summary: InputSummary | None = None  # A run that generates nothing has no prompts or rewards.
    inputs: Inputs | None = None  # Only a rank that generates has those themselves.

    @classmethod
    def of(
        cls, config: Config, run: Config, codec: Codec, limit: LengthLimit, job: Job
    ) -> "TaskPlan":
        """Collective. `codec` is that of the run's own settings."""
        episodes = plan_episodes(config.episodes, config.data.system_prompt, job)
        tools = {"tools": episodes.toolkit.schemas} if episodes and episodes.toolkit.schemas else {}
        if tools or not _have_alike(config, run, *_RENDERING):
            refusal, codec = codec.images.refusal, plan_codec(config, codec.source, [], **tools)
            codec.images.refusal = refusal
        if episodes:
            episodes.runner.parser(codec)
        return cls(config, codec, limit, episodes)

    @property
    def prompts(self) -> PromptSummary | None:
        return self.summary.prompts if self.summary else None

    @property
    def has_reward(self) -> bool:
        return bool(
            self.config.reward.count or (self.episodes and self.episodes.toolkit.gives_reward)
        )

    def renders_as(self, run: Config) -> bool:
        return _have_alike(self.config, run, *_RENDERING, "tools", "environment")

    def with_inputs(self, config: Config, scored_tokens: float, job: Job) -> "TaskPlan":
        """Collective. The run's frozen models take up to `scored_tokens`."""
        episodes, limit = self.episodes, self.limit
        # The most tokens that a prompt may have, under the limits that are checked later.
        tightest = scored_tokens - config.train_sampling.max_new_tokens
        tightest = episodes.runner.context_limit(limit) - 1 if episodes else tightest
        toolkit = episodes.toolkit if episodes else Toolkit()
        inputs, summary = load_inputs(config, self.codec, limit, toolkit, job, tightest)
        if episodes:
            episodes.check_room(summary, limit)
        return replace(self, config=config, inputs=inputs, summary=summary)

    def longest_requests(self) -> Iterator[tuple[int, int]]:
        """Yields the longest prompt and the longest response of each set, in tokens."""
        if self.prompts:
            yield self.prompts.longest, self.config.train_sampling.max_new_tokens
        for held_out in self.summary.eval_sets.values() if self.summary else ():
            yield held_out.longest, self.config.eval_sampling.max_new_tokens

    def longest_sequence(self) -> float:
        """Returns the most tokens that the generator will see in one."""
        if self.episodes:
            return self.episodes.runner.context_limit(self.limit)
        return max(map(sum, self.longest_requests()), default=0)

    def describe(self) -> Iterator[tuple[str, str]]:
        if not self.summary:
            return
        if self.prompts:
            yield "prompts", self.prompts.description
        for name, held_out in self.summary.eval_sets.items():
            yield f"eval {name}", held_out.description
        yield "example", excerpt(self.sets()[0].example, 400)
        yield from self.episodes.describe(self.codec, self.limit) if self.episodes else ()
        yield "reward", self.summary.reward

    def notes(self) -> list[str]:
        return [note for rows in self.sets() for note in rows.notes]

    def sets(self) -> list[PromptSummary]:
        held_out = self.summary.eval_sets.values() if self.summary else ()
        return [rows for rows in (self.prompts, *held_out) if rows]


def _have_alike(first: Config, second: Config, *names: str) -> bool:
    return all(first.get(name) == second.get(name) for name in names)


@contextmanager
def naming_task(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = tuple(of_task(name, one) for one in error.args) if name else error.args
        raise
