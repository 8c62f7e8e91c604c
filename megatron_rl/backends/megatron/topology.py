"""This rank's place among Megatron's process groups."""

from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_rl.config import LayoutConfig
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class Topology:
    groups: ProcessGroupCollection

    @classmethod
    def initialise(cls, layout: LayoutConfig, seed: int) -> "Topology":
        """Collective over the whole job."""
        if parallel_state.model_parallel_is_initialized():
            parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            distributed_timeout_minutes=layout.distributed_timeout_minutes,
        )
        torch.manual_seed(seed % 2**32)
        model_parallel_cuda_manual_seed(seed % 2**32)
        return cls(ProcessGroupCollection.use_mpu_process_groups())

    @property
    def device(self) -> torch.device:
        return current_device()

    @property
    def tp(self) -> Ranks:
        return Ranks(self.groups.tp)

    @property
    def pp(self) -> Ranks:
        return Ranks(self.groups.pp)

    @property
    def dp(self) -> Ranks:
        return Ranks(self.groups.dp)

    @property
    def replica(self) -> Ranks:
        """The ranks that together hold one copy of the model."""
        return Ranks(self.groups.mp)

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1
