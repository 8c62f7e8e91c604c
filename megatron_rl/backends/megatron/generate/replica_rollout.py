"""The groups that one replica generates, and which of its ranks keeps each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_rl.backends.megatron.generate.route_log import RouteLog
from megatron_rl.engine import sequences
from megatron_rl.engine.engine import Engine
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SampleMixin, SamplingParams, by_prompt


class ReplicaRollout:
    """The replica's ranks take turns to own a group. The others forget it once it has finished."""

    def __init__(self, sampling: SamplingParams, replica: Ranks, routes: RouteLog | None) -> None:
        self._sampling, self._replica, self._routes = sampling, replica, routes
        self._turn = sequences.Turn(max_new_tokens=sampling.max_new_tokens, stop=sampling.stop)
        self._groups_taken = 0
        self._own: dict[int, tuple[Sequence[Sample], list[sequences.Sequence]]] = {}
        self._routed: list[sequences.Sequence] = []  # Every stage has a part of their routes.

    def submit(self, groups: Mapping[int, Sequence[Sample]], engine: Engine) -> None:
        samples = [sample for group in groups.values() for sample in group]
        seed, submitted = self._sampling.seed, {}
        for place in (place for alike in by_prompt(samples) for place in alike):
            prompt, index = samples[place].prompt_tokens, samples[place].index
            submitted[place] = engine.submit(prompt, self._turn, sample_id=index, seed=seed)
        if self._routes:
            self._routed += submitted.values()
        first = 0
        for number, group in groups.items():
            if self._groups_taken % self._replica.size == self._replica.rank:
                self._own[number] = group, [submitted[first + n] for n in range(len(group))]
            self._groups_taken += 1
            first += len(group)

    def own_groups(self, codec: Codec, version: int, stages: Ranks) -> dict[int, list[Sample]]:
        """Collective over the pipeline's stages, where routes are kept."""
        routes = {}
        if self._routes:
            found = self._routes.routes_of(self._routed, stages)
            routes = dict(zip(self._routed, found, strict=True))
            self._routes.clear()
        groups = {}
        for number, (samples, finished) in self._own.items():
            outputs = [
                replace(
                    codec.completion(one.response, one.log_probs, self._sampling, version),
                    routes=routes.get(one),
                )
                for one in finished
            ]
            groups[number] = SampleMixin.merge_outputs(samples, outputs)
        return groups
