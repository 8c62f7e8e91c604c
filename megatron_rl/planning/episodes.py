"""Sets a run's episodes up from its flags."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_rl.config import EpisodeConfig
from megatron_rl.console import Console
from megatron_rl.episodes.host import Toolkit, UserCode
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.planning.inputs import InputSummary
from megatron_rl.runtime.job import Job


@dataclass(frozen=True)
class EpisodePlan:
    config: EpisodeConfig
    runner: EpisodeRunner
    toolkit: Toolkit

    def check_room(self, summary: InputSummary, model: LengthLimit) -> None:
        sets = filter(None, (summary.prompts, *summary.eval_sets.values()))
        longest, limit = max(rows.longest for rows in sets), self.runner.context_limit(model)
        if longest >= limit:
            raise InputError(
                f"a prompt of {longest} tokens leaves no room in --rollout-max-context-len "
                f"{limit}; raise that, or leave long prompts out with --rollout-max-prompt-len"
            )

    def describe(self, codec: Codec, model: LengthLimit) -> Iterator[tuple[str, str]]:
        toolkit, turns = self.toolkit, self.config.max_turns
        kind = "environment" if self.config.environment else "agent"
        facts = [f"{kind} {toolkit.name}"] if toolkit.name else []
        facts += [f"tools {', '.join(toolkit.tool_names)}"] if toolkit.schemas else []
        facts.append(f"parser {self.runner.parser(codec).name}")
        limit = f"{self.runner.context_limit(model):,} tokens"
        facts.append(f"up to {turns} turns and {limit}" if turns else f"up to {limit}")
        yield "episodes", "; ".join(facts)


def plan_episodes(config: EpisodeConfig, system_prompt: str | None, job: Job) -> EpisodePlan | None:
    """Collective over the job. Returns None for a run of single turns."""
    if not config.is_on:
        return None
    runner = EpisodeRunner(
        UserCode(config.tools, config.environment, config.custom_agent_function_path),
        config,
        system_prompt=system_prompt,
        note=Console(0, enabled=job.everyone.rank == job.first_generator).note,
    )
    plan = EpisodePlan(config, runner, runner.describe(job.everyone, job.first_generator))
    weakref.finalize(plan, runner.close)  # Whether the run ends, fails or is refused.
    return plan
