"""Gives the generator's model the weights of the trained one."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from megatron_rl.backends.megatron.model.adapters import adapter_parameters
from megatron_rl.backends.megatron.model.topology import Model, Topology, chunks_of
from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.backends.megatron.weights.blocks import NamedParameters, adapter_blocks, blocks_of
from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors
from megatron_rl.backends.megatron.weights.resharding import Resharding
from megatron_rl.config import PlacementConfig
from megatron_rl.errors import RunError
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.job import Job


class MegatronWeightSync:
    """Collective over both roles, the trainer's ranks first. Pass None for a model a rank lacks.

    `target` is the generator's model.
    """

    def __init__(
        self,
        trained: Model | None,
        target: Model | None,
        architecture: Architecture,
        placement: PlacementConfig,
        job: Job,
    ) -> None:
        ranks = job.everyone
        self._target, self._architecture, self._ranks = target, architecture, ranks
        self._verifies = placement.check_weight_update_equal
        held, wanted = (
            blocks_of(_parameters(model), architecture, Topology.of(model).tp) if model else []
            for model in (trained, target)
        )
        source, own = _parameters(trained), _parameters(target)
        self._expected = _shapes(source)
        is_alike = set(held) == set(wanted) and self._expected == _shapes(own)
        self.aliases = all(ranks.gather(is_alike)) and not placement.is_off_policy
        if self.aliases:
            _alias(source, own)
            return
        dtype = ranks.concatenate([value.dtype for value in own.values()][:1])[0]
        # A plan moves one dtype, and a few small tensors are in fp32 in any model.
        specs, bucket_mb = parameter_specs(architecture), placement.weight_sync_bucket_mb
        self._reshardings = [
            Resharding(
                [block for block in held if specs[block.parameter].in_fp32 == in_fp32],
                [block for block in wanted if specs[block.parameter].in_fp32 == in_fp32],
                job,
                torch.float32 if in_fp32 else dtype,
                bucket_mb,
            )
            for in_fp32 in sorted({spec.in_fp32 for spec in specs.values()})
        ]

    def run(self, trained: Model | None) -> None:
        self._ranks.barrier()  # Only the host may wait long for the other role.
        trained = chunks_of(trained) if trained else None
        source, own = _parameters(trained), _parameters(self._target)
        if (found := _shapes(source)) != self._expected:
            name = min(name for name, _ in found.items() ^ self._expected.items())
            raise RunError(f"cannot sync weights: {name} has changed its shape or type, or is gone")
        if self.aliases:
            _alias(source, own)  # Again, since wrapping a model can move its parameters.
        else:
            for resharding in self._reshardings:
                resharding.run(source, own)
        if self._verifies:
            self._verify(trained, own)

    def _verify(self, trained: Model | None, own: NamedParameters) -> None:
        """Checks with the code that exports and loads weights, which resharding does not use."""
        ranks, specs, held = self._ranks, parameter_specs(self._architecture), []
        if self._target:
            tp = Topology.of(self._target).tp
            held = [(name, (tp.rank, tp.size, len(value))) for name, value in own.items()]
        shards = set(ranks.concatenate(held))
        dtype = ranks.concatenate([value.dtype for value in own.values()][:1])[0]
        expected = dict(ranks.concatenate(list(self._digests(trained, shards, dtype))))
        wrong = [
            f"{name} on rank {ranks.rank}"
            for name, shard in held
            if digest(own[name][: specs[name].real_rows(*shard)]) != expected.get((name, shard))
        ]
        if wrong := ranks.concatenate(wrong):
            others = f", and so do {len(wrong) - 1} more" if len(wrong) > 1 else ""
            raise RunError(
                f"--check-weight-update-equal: after the sync, the generator's {wrong[0]} "
                f"differs from the trainer's{others}"
            )

    def _digests(
        self,
        trained: Model | None,
        shards: set[tuple[str, tuple[int, int, int]]],
        dtype: torch.dtype,
    ) -> Iterator[tuple[tuple[str, tuple[int, int, int]], int]]:
        """Yields, on the first rank, what each of the generator's shards should hash to."""
        if trained is None:
            return
        specs, tensors = parameter_specs(self._architecture), {}
        ending_in: dict[str, list[tuple[str, tuple[int, int, int]]]] = {}
        for name, shard in shards:
            ending_in.setdefault([*specs[name].parts][-1], []).append((name, shard))
        for part, tensor in gather_hf_tensors(trained, self._architecture):
            tensors[part] = tensor
            for name, shard in ending_in.get(part, ()):
                values = specs[name].read_shard(tensors, *shard)
                values = values if specs[name].in_fp32 else values.to(dtype)
                yield (name, shard), digest(values[: specs[name].real_rows(*shard)])
            if part in ending_in:
                tensors.clear()


def _parameters(model: Model | None) -> NamedParameters:
    return local_parameters(model) if model else {}


def _shapes(parameters: NamedParameters) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (value.shape, value.dtype) for name, value in parameters.items()}


def _alias(source: NamedParameters, target: NamedParameters) -> None:
    for name, parameter in target.items():
        parameter.data = source[name].data


def digest(tensor: Tensor) -> int:
    return xxhash.xxh3_128_intdigest(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)


class AdapterSync:
    """Like `MegatronWeightSync`, but sends the frozen base once, and then only the adapter."""

    def __init__(
        self,
        trained: Model | None,
        target: Model | None,
        architecture: Architecture,
        placement: PlacementConfig,
        job: Job,
    ) -> None:
        # The base never changes, so even a generator that lags may share it.
        current = replace(placement, update_weights_interval=1, rl_generation_lag=0)
        MegatronWeightSync(trained, target, architecture, current, job).run(trained)
        self._ranks = job.everyone
        self._verifies = placement.check_weight_update_equal
        self._source = adapter_parameters(trained) if trained else {}
        self._target = adapter_parameters(target) if target else {}
        self._resharding = Resharding(
            adapter_blocks(self._source),
            adapter_blocks(self._target),
            job,
            next(iter((self._source | self._target).values())).dtype,
            placement.weight_sync_bucket_mb,
        )

    def run(self, trained: Model | None) -> None:
        self._ranks.barrier()  # Only the host may wait long for the other role.
        self._resharding.run(self._source, self._target)
        if self._verifies:
            self._verify()

    def _verify(self) -> None:
        ranks = self._ranks
        expected = dict(ranks.concatenate([(n, digest(p)) for n, p in self._source.items()]))
        own = [name for name, value in self._target.items() if digest(value) != expected[name]]
        if wrong := ranks.concatenate([f"{name} on rank {ranks.rank}" for name in own]):
            raise RunError(
                f"--check-weight-update-equal: after the sync, the generator's {wrong[0]} "
                "differs from the trainer's"
            )
