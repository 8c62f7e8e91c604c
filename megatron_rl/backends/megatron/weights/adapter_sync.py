"""Gives the generator the frozen base once, and after that only the adapter."""

from dataclasses import replace

from megatron_rl.backends.megatron.model.adapters import adapter_parameters
from megatron_rl.backends.megatron.model.chunks import Model
from megatron_rl.backends.megatron.weights.adapter_weights import adapter_blocks
from megatron_rl.backends.megatron.weights.resharding import Resharding
from megatron_rl.backends.megatron.weights.weight_sync import MegatronWeightSync, Target, digest
from megatron_rl.config import PlacementConfig
from megatron_rl.errors import RunError
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.ranks import Ranks


class AdapterSync:
    """Takes what `MegatronWeightSync` takes, and is collective in the same way."""

    def __init__(
        self,
        trained: Model | None,
        generator: Target | None,
        architecture: Architecture,
        placement: PlacementConfig,
        ranks: Ranks,
        devices: Ranks,
    ) -> None:
        # The base never changes, so even a generator that lags may share it.
        current = replace(placement, update_weights_interval=1, rl_generation_lag=0)
        MegatronWeightSync(trained, generator, architecture, current, ranks, devices).run(
            trained, 0
        )
        self._generator, self._ranks = generator, ranks
        self._verifies = placement.check_weight_update_equal
        self._source = adapter_parameters(trained) if trained else {}
        self._target = adapter_parameters(generator.model) if generator else {}
        self._resharding = Resharding(
            adapter_blocks(self._source),
            adapter_blocks(self._target),
            ranks,
            devices,
            next(iter((self._source | self._target).values())).dtype,
            placement.weight_sync_bucket_mb,
        )

    def run(self, trained: Model | None, version: int) -> None:
        self._ranks.barrier()  # Only the host may wait long for the other role.
        self._resharding.run(self._source, self._target)
        if self._verifies:
            self._verify()
        if self._generator:
            self._generator.set_version(version)

    def _verify(self) -> None:
        ranks = self._ranks
        expected = dict(ranks.concatenate([(n, digest(p)) for n, p in self._source.items()]))
        own = [name for name, value in self._target.items() if digest(value) != expected[name]]
        if wrong := ranks.concatenate([f"{name} on rank {ranks.rank}" for name in own]):
            raise RunError(
                f"--check-weight-update-equal: after the sync, the generator's {wrong[0]} "
                "differs from the trainer's"
            )
