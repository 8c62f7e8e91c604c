"""This rank's place in the model: its virtual stages, and its process groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.utils import get_attr_wrapped_model

from megatron_rl.config import LayoutConfig
from megatron_rl.errors import InputError
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import Ranks, collective_timeout

Model = torch.nn.Module | Sequence[torch.nn.Module]

_ORDER = "tp-cp-ep-dp-pp"
_DENSE_GROUPS = {
    **{name: name.replace("_", "-") for name in ("tp", "pp", "cp", "dp", "tp_cp", "dp_cp")},
    "tp_dp_cp": "tp-dp-cp",
    "mp": "tp-pp",
}
_EXPERT_GROUPS = {
    "ep": "ep",
    "expt_tp": "tp",
    "expt_dp": "dp",
    "tp_ep": "tp-ep",
    "tp_ep_pp": "tp-ep-pp",
}


def parts_of(model: Model) -> list[Any]:
    """Returns the model's virtual stages, with any wrappers."""
    return list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]


def chunks_of(model: Model) -> list[Any]:
    parts = parts_of(model)
    return [get_attr_wrapped_model(part, "decoder", return_model_obj=True) for part in parts]


def gather_updated_weights(model: Model) -> None:
    """Collective. An overlapped gather would wait for the next training pass."""
    for part in parts_of(model):
        if hasattr(part, "ddp_config") and part.ddp_config.overlap_param_gather:
            part.start_param_sync(force_sync=True)


@dataclass(frozen=True)
class Topology:
    groups: ProcessGroupCollection

    @classmethod
    def initialise(cls, layout: LayoutConfig, layers: int, seed: int) -> "Topology":
        """Collective over this rank's role."""
        if parallel_state.model_parallel_is_initialized():
            parallel_state.destroy_model_parallel()
        chunks = len(layout.stages(layers)[0])
        parallel_state.initialize_model_parallel(
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            context_parallel_size=layout.context_parallel_size,
            expert_model_parallel_size=layout.expert_model_parallel_size,
            expert_tensor_parallel_size=1,
            tensor_model_parallel_size=layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=layout.pipeline_model_parallel_size,
            distributed_timeout_minutes=_timeout(layout).total_seconds() / 60,
        )
        torch.manual_seed(seed % 2**32)
        model_parallel_cuda_manual_seed(seed % 2**32)
        return cls(ProcessGroupCollection.use_mpu_process_groups())

    @classmethod
    def current(cls) -> "Topology":
        """Returns the groups that a user's program has set up."""
        if not parallel_state.model_parallel_is_initialized():
            raise InputError("call parallel_state.initialize_model_parallel first")
        if parallel_state.get_virtual_pipeline_model_parallel_world_size():
            raise InputError("a virtual pipeline is for a GPTModel of your own, or for a run")
        return cls(ProcessGroupCollection.use_mpu_process_groups())

    @classmethod
    def of(cls, model: Model) -> "Topology":
        return cls(chunks_of(model)[0].pg_collection)

    @classmethod
    def beside(cls, layout: LayoutConfig) -> "Topology":
        """Collective. A second layout of the same ranks, since `parallel_state` holds only one."""
        tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
        ep, size = layout.expert_model_parallel_size, dist.get_world_size()
        dense = parallel_state.RankGenerator(tp, 1, size // (tp * pp), pp, 1, _ORDER)
        sparse = parallel_state.RankGenerator(1, ep, size // (ep * pp), pp, 1, _ORDER)
        members = {name: dense.get_ranks(axes) for name, axes in _DENSE_GROUPS.items()}
        members |= {name: sparse.get_ranks(axes) for name, axes in _EXPERT_GROUPS.items()}
        members["embd"] = list(map(parallel_state.default_embedding_ranks, members["pp"]))
        members["pos_embd"] = [stages[:1] for stages in members["pp"]]

        timeout = _timeout(layout)
        made: dict[str, dist.ProcessGroup | None] = {}
        for lists in members.values():
            if str(lists) not in made:
                made[str(lists)] = dist.new_subgroups_by_enumeration(lists, timeout)[0]
        groups = {name: made[str(lists)] for name, lists in members.items()}
        return cls(ProcessGroupCollection(**groups, hcp=None))

    def with_layout(self, layout: LayoutConfig) -> "Topology":
        """Collective. Returns these groups if they fit the layout, and else new ones."""
        sizes = [ranks.size for ranks in (self.tp, self.pp, self.cp, self.ep)]
        return self if sizes == list(layout.sizes.values()) else self.beside(layout)

    @property
    def layout(self) -> LayoutConfig:
        return LayoutConfig(self.tp.size, self.pp.size, self.cp.size, self.ep.size)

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
    def cp(self) -> Ranks:
        return Ranks(self.groups.cp)

    @property
    def ep(self) -> Ranks:
        return Ranks(self.groups.ep)

    @property
    def everyone(self) -> Ranks:
        """The ranks of this role."""
        return Ranks(dist.group.WORLD)

    @property
    def replica(self) -> Ranks:
        """The ranks that together hold one copy of the model, but for other ranks' experts."""
        return Ranks(self.groups.mp)

    @property
    def sharing_experts(self) -> list[int]:
        """The ranks that hold this shard in the replicas that share experts. Not for use with CP.

        Both a TP group and an EP group are consecutive ranks of a stage.
        """
        count = math.lcm(self.tp.size, self.ep.size) // self.tp.size
        return self.dp.members[self.dp.rank // count * count :][:count]

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1


def _timeout(layout: LayoutConfig) -> timedelta:
    return collective_timeout(timedelta(minutes=layout.distributed_timeout_minutes))
