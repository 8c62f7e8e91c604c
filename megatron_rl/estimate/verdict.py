"""What `megatron-rl plan` finds out about a run, as text and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from megatron_rl.config import Config, LayoutConfig
from megatron_rl.errors import InputError
from megatron_rl.estimate import text
from megatron_rl.estimate.estimator import Estimator
from megatron_rl.estimate.parts import (
    GB,
    Estimate,
    Hardware,
    Part,
    PartSizes,
    RoleMemory,
    total,
)
from megatron_rl.estimate.responses import FLAG, LongTailed, ResponseLengths
from megatron_rl.estimate.steps import StepEstimator, StepTime
from megatron_rl.estimate.suggestions import Search, Suggestion
from megatron_rl.planning.planner import make_outline
from megatron_rl.planning.preflight import Machine
from megatron_rl.runtime.cards import Ceilings
from megatron_rl.util.text import counted

# The JSON has these even where they take nothing.
_ALWAYS_LISTED = (
    *(Part.WEIGHTS, Part.GRADIENTS, Part.OPTIMIZER),
    *(Part.ACTIVATIONS, Part.LOGITS, Part.KV_CACHE),
)
_NO_SUGGESTION = (
    "no layout, recompute or offload makes it fit; try shorter sequences, --lora-rank, or a "
    "smaller model"
)


@dataclass(frozen=True)
class Role:
    layout: LayoutConfig
    ranks: int
    memory: RoleMemory

    def as_json(self) -> dict[str, Any]:
        sizes = {**self.layout.sizes, "DP": self.layout.replicas(self.ranks)}
        return {
            "ranks": self.ranks,
            "layout": {name.lower(): size for name, size in sizes.items()},
            "fullest_stage": self.memory.stage,
            "memory_gb": _by_key({**dict.fromkeys(_ALWAYS_LISTED, 0), **self.memory.parts}),
            "host_memory_gb": _by_key(self.memory.host),
            "peak_gb": self.memory.peak / GB,
        }


@dataclass(frozen=True)
class Verdict:
    steps: StepEstimator
    world_size: int
    estimate: Estimate
    suggestions: list[Suggestion]

    @classmethod
    def of(
        cls,
        argv: Sequence[str],
        world_size: int,
        hardware: Hardware,
        ceilings: Ceilings | None = None,
        responses: ResponseLengths | None = None,
    ) -> "Verdict":
        """`argv` has train's flags. Raises InputError where train would refuse them."""
        machine = Machine.here() if hardware.is_cpu else Machine.with_gpus()

        def is_accepted(flags: list[str], ranks: int) -> bool:
            try:
                make_outline([*argv, *flags], ranks, machine)
            except InputError:
                return False
            return True

        estimator = Estimator.of(make_outline(argv, world_size, machine))
        config, lengths = estimator.plan.config, estimator.lengths
        assumed = LongTailed.below(
            lengths.response(config, config.by_task[lengths.task].train_sampling)
        )
        steps = StepEstimator(estimator, hardware, responses or assumed, ceilings)
        if responses and steps.why_not:
            raise InputError(f"{FLAG} has no use: a step is not estimated {steps.why_not}")
        estimate = steps.estimate(config, world_size)
        search = Search(steps, world_size, is_accepted)
        return cls(steps, world_size, estimate, [] if estimate.fits else search.suggestions())

    @property
    def estimator(self) -> Estimator:
        return self.steps.estimator

    def as_json(self) -> dict[str, Any]:
        estimate, decoding = self.estimate, self.estimate.decoding
        return {
            "fits": estimate.fits,
            "device": estimate.hardware.device.type,
            "world_size": self.world_size,
            "peak_gb": estimate.peak / GB,
            "reserve_gb": estimate.hardware.reserve / GB,
            "device_memory_gb": estimate.hardware.memory / GB,
            "roles": {name: role.as_json() for name, role in self._roles().items()},
            "micro_batch_tokens": estimate.micro_batch_tokens,
            "sequences_at_once": decoding and decoding.at_once,
            "sequences_per_replica": decoding and decoding.wanted,
            "step": self._step_as_json(),
            "problem": None if estimate.fits else self._problem(),
            "suggestions": list(map(_suggestion_as_json, self.suggestions)),
            "assumptions": self.estimator.assumptions(),
            "notes": self._notes(),
        }

    def lines(self) -> Iterator[str]:
        yield from (_fact(*fact) for fact in self._run_facts())
        yield ""
        yield from text.memory_table({name: role.memory for name, role in self._roles().items()})
        yield ""
        yield from (_fact(*fact) for fact in self._findings())

    def _run_facts(self) -> Iterator[tuple[str, str]]:
        plan = self.estimator.plan
        yield "model", f"{plan.source.name} in {'bf16' if plan.config.model.bf16 else 'fp32'}"
        for name, role in self._roles().items():
            is_second = name == "generator" and not plan.config.placement.rollout_num_gpus
            ranks = f"{'the same ' * (is_second and len(self._roles()) > 1)}"
            ranks += counted(role.ranks, "rank")
            has_stages = role.layout.pipeline_model_parallel_size > 1
            fullest = f"; stage {role.memory.stage} is the fullest" if has_stages else ""
            yield name, f"{role.layout.describe(role.ranks)} on {ranks}{fullest}"
        yield from (("lengths", lengths) for lengths in self.estimator.assumptions())

    def _findings(self) -> Iterator[tuple[str, str]]:
        estimate = self.estimate
        if tokens := estimate.micro_batch_tokens:
            yield "training", f"a rank takes up to {tokens:,} tokens in a micro-batch"
        if estimate.decoding:
            yield "decoding", text.describe_decoding(estimate.decoding)
        yield from self._step_facts()
        yield "peak", text.describe_peak(estimate)
        yield from (("note", note) for note in self._notes())
        yield "fits", "yes" if estimate.fits else f"no: {self._problem()}"
        for place, one in enumerate(self.suggestions):
            more = ["--world-size", str(one.world_size)] * (one.world_size != self.world_size)
            flags = shlex.join([*more, *one.flags])
            facts = text.describe_briefly(one.estimate, one.time)
            yield "or" if place else "try", f"{flags}  ({facts})"

    def _step_facts(self) -> Iterator[tuple[str, str]]:
        if why := self.steps.why_not:
            yield "step", f"its time is not estimated {why}"
            return
        config = self.estimator.plan.config
        played = self.steps.rollouts(config)
        task = config.by_task[self.estimator.lengths.task]
        prompts = "" if task.episodes.is_on else f"prompts of {played.prompt:,} and "
        means = f"{prompts}responses of {played.trained.mean():,.0f} on average"
        yield "typical", f"{means}: {self.steps.responses.describe()}"
        if not (time := self._time(config)):
            return
        yield "step", text.describe_step(time)
        other_way = _other_way(config)
        other = "without the pool" if config.batch.partial_rollout else "with --partial-rollout"
        if (staleness := other_way.batch.max_weight_staleness) > config.batch.max_weight_staleness:
            other += f" --max-weight-staleness {staleness}"
        time = self._time(other_way)
        yield "", f"{other}, {text.describe_step(time) if time else 'it does not fit'}"
        yield "bound", text.describe_ceilings(self.steps.ceilings)

    def _step_as_json(self) -> dict[str, Any] | None:
        if self.steps.why_not:
            return None
        config, ceilings = self.estimator.plan.config, self.steps.ceilings
        times = [self._time(config), self._time(_other_way(config))]
        pooled, synchronous = times if config.batch.partial_rollout else times[::-1]
        return {
            "synchronous": synchronous and asdict(synchronous),
            "partial_rollout": pooled and asdict(pooled),
            "mean_response_length": float(self.steps.rollouts(config).trained.mean()),
            "response_lengths": self.steps.responses.describe(),
            "bound": text.describe_ceilings(ceilings),
        }

    def _time(self, config: Config) -> StepTime | None:
        estimate = self.steps.estimate(config, self.world_size)
        return self.steps.time(config, self.world_size, estimate) if estimate.fits else None

    def _problem(self) -> str:
        estimate = self.estimate
        excess = estimate.peak - estimate.hardware.usable
        if excess <= 0 and estimate.decoding:
            return estimate.decoding.problem
        return f"the peak is {text.gigabytes(excess)} too high"

    def _notes(self) -> list[str]:
        is_hopeless = not (self.estimate.fits or self.suggestions)
        caveats = self.estimator.caveats(self.estimate.hardware)
        notes = [*self.estimator.plan.notes, *caveats, *self._idle_replicas()]
        return notes + [_NO_SUGGESTION] * is_hopeless

    def _idle_replicas(self) -> Iterator[str]:
        batch, role = self.estimator.plan.config.batch, self._roles().get("generator")
        replicas = role.layout.replicas(role.ranks) if role and batch.partial_rollout else 0
        if replicas > batch.groups_at_once:
            yield (
                f"the pool has {counted(batch.groups_at_once, 'group')} for {replicas} replicas, "
                "so some never generate; raise --over-sampling-batch-size"
            )

    def _roles(self) -> dict[str, Role]:
        spec, estimate, roles = self.estimator.plan.spec, self.estimate, {}
        if estimate.trainer:
            ranks = spec.training_ranks(self.world_size)
            roles["trainer"] = Role(spec.policy.layout, ranks, estimate.trainer)
        if estimate.generator:
            ranks = spec.generating_ranks(self.world_size)
            roles["generator"] = Role(spec.generator.layout, ranks, estimate.generator)
        return roles


def _other_way(config: Config) -> Config:
    """Returns the run without its pool, or with the one that --partial-rollout would give it."""
    batch = config.batch
    if batch.partial_rollout:
        a_round = batch.over_sampling_batch_size if batch.dynamic_sampling_max_rounds else None
        return config.changed(partial_rollout=False, over_sampling_batch_size=a_round)
    pooled = config.changed(partial_rollout=True)
    staleness = max(batch.max_weight_staleness, pooled.least_staleness)
    return pooled.changed(max_weight_staleness=staleness)


def _suggestion_as_json(suggestion: Suggestion) -> dict[str, Any]:
    estimate = suggestion.estimate
    return {
        "flags": suggestion.flags,
        "world_size": suggestion.world_size,
        "step_seconds": suggestion.time and suggestion.time.seconds,
        "peak_gb": estimate.peak / GB,
        "host_memory_gb": total(estimate.host) / GB,
        "sequences_at_once": estimate.decoding and estimate.decoding.at_once,
    }


def _fact(name: str, fact: str) -> str:
    return f"{name + ':' * bool(name):<10} {fact}"


def _by_key(parts: PartSizes) -> dict[str, float]:
    return {part.name.lower(): size / GB for part, size in parts.items()}
