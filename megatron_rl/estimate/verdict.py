"""What `megatron-rl plan` finds out about a run, as text and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import LayoutConfig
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
from megatron_rl.estimate.suggestions import Search, Suggestion
from megatron_rl.planning.plan import make_outline
from megatron_rl.planning.preflight import Machine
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
    estimator: Estimator
    world_size: int
    estimate: Estimate
    suggestions: list[Suggestion]

    @classmethod
    def of(cls, argv: Sequence[str], world_size: int, hardware: Hardware) -> "Verdict":
        """`argv` has train's flags. Raises InputError where train would refuse them."""
        machine = Machine.here() if hardware.is_cpu else Machine.with_gpus()

        def is_accepted(flags: list[str], ranks: int) -> bool:
            try:
                make_outline([*argv, *flags], ranks, machine)
            except InputError:
                return False
            return True

        estimator = Estimator.of(make_outline(argv, world_size, machine))
        estimate = estimator.estimate(estimator.plan.config, world_size, hardware)
        search = Search(estimator, world_size, hardware, is_accepted)
        return cls(estimator, world_size, estimate, [] if estimate.fits else search.suggestions())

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
        yield "peak", text.describe_peak(estimate)
        yield from (("note", note) for note in self._notes())
        yield "fits", "yes" if estimate.fits else f"no: {self._problem()}"
        for place, one in enumerate(self.suggestions):
            more = ["--world-size", str(one.world_size)] * (one.world_size != self.world_size)
            flags = shlex.join([*more, *one.flags])
            yield "or" if place else "try", f"{flags}  ({text.describe_briefly(one.estimate)})"

    def _problem(self) -> str:
        estimate = self.estimate
        excess = estimate.peak - estimate.hardware.usable
        if excess <= 0 and estimate.decoding:
            return estimate.decoding.problem
        return f"the peak is {text.gigabytes(excess)} too high"

    def _notes(self) -> list[str]:
        is_hopeless = not (self.estimate.fits or self.suggestions)
        caveats = self.estimator.caveats(self.estimate.hardware)
        return [*self.estimator.plan.notes, *caveats, *[_NO_SUGGESTION] * is_hopeless]

    def _roles(self) -> dict[str, Role]:
        spec, estimate, roles = self.estimator.plan.spec, self.estimate, {}
        if estimate.trainer:
            ranks = spec.training_ranks(self.world_size)
            roles["trainer"] = Role(spec.policy.layout, ranks, estimate.trainer)
        if estimate.generator:
            ranks = spec.generating_ranks(self.world_size)
            roles["generator"] = Role(spec.generator.layout, ranks, estimate.generator)
        return roles


def _suggestion_as_json(suggestion: Suggestion) -> dict[str, Any]:
    estimate = suggestion.estimate
    return {
        "flags": suggestion.flags,
        "world_size": suggestion.world_size,
        "peak_gb": estimate.peak / GB,
        "host_memory_gb": total(estimate.host) / GB,
        "sequences_at_once": estimate.decoding and estimate.decoding.at_once,
    }


def _fact(name: str, fact: str) -> str:
    return f"{name + ':':<10} {fact}"


def _by_key(parts: PartSizes) -> dict[str, float]:
    return {part.name.lower(): size / GB for part, size in parts.items()}
