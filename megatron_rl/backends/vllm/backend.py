"""A run's actor, whose trainer is of either backend and whose generator is vLLM."""

import math
from collections import deque
from dataclasses import dataclass, fields

from megatron_rl.backends.protocols import Actor
from megatron_rl.backends.vllm import probe
from megatron_rl.backends.vllm.generator import VllmGenerator
from megatron_rl.backends.vllm.requests import Completion
from megatron_rl.backends.vllm.startup import EngineSpec, end_groups
from megatron_rl.config import RunSpec
from megatron_rl.errors import InputError, RunError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.runtime.job import Job
from megatron_rl.util.text import excerpt


@dataclass(kw_only=True)
class VllmActor(Actor):
    spec: EngineSpec
    job: Job
    is_checked: bool = False

    def sync_weights(self, version: int) -> None:
        assert self.stream
        run, ranks = self.spec.run, self.job.everyone
        checks = run.placement.check_weight_update_equal or not self.is_checked
        if checks:
            self._probe()  # It fills the cache, so that the second would find one that is stale.
        ranks.barrier()  # Only the host may wait long for the other role.
        if self.generator:
            self.generator.load_weights(self.stream.tensors(), version)
        else:
            deque(self.stream.tensors(), maxlen=0)
        if checks:
            tolerance = run.generator.backend.tolerance(bf16=run.generator.model.bf16)
            probe.check_probe(self._probe(), self.stream.score, ranks, tolerance)
            self.is_checked = True

    def _probe(self) -> list[Completion]:
        if not self.generator:
            return []
        completions = probe.probe_requests(self.spec.codec, self.spec.longest)
        try:
            with self.generator.awake():
                self.generator.complete(completions)
        except Exception as error:
            if self.is_checked:
                raise
            raise RunError(  # vLLM starts with many a model that it cannot run.
                f"vLLM fails to run this model, with {excerpt(repr(error), 300)}; use "
                "--rollout-backend native"
            ) from error
        return completions


def with_vllm(
    actor: Actor,
    run: RunSpec,
    codec: Codec,
    adapter: Adapter | None,
    limit: LengthLimit,
    longest: float,
    job: Job,
) -> Actor:
    """Collective over both roles. `actor` has the trainer and its stream, but no generator yet."""
    if longest == math.inf:
        raise InputError("vLLM needs a limit on an episode's length; set --rollout-max-context-len")
    spec = EngineSpec(
        run=run,
        codec=codec,
        ranks=job.role,
        longest=int(min(max(longest, probe.LENGTH), limit.tokens)),
        is_untied=bool(adapter and adapter.unties),
    )
    assert actor.stream
    parts = {part.name: getattr(actor, part.name) for part in fields(Actor)}
    own = VllmActor(**parts, spec=spec, job=job)
    if job.generates:
        job.before_leaving.append(end_groups)
        own.generator = VllmGenerator(spec, actor.stream, limit, actor.making_room)
        own.generator_weights = own.generator.kept
        job.before_leaving.append(own.generator.engine.close)
    job.everyone.barrier()
    return own
