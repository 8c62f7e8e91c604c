"""A critic: the policy's layers, with a value head in place of the output layer."""

from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.algorithms.columns import VALUE
from megatron_rl.backends.megatron.model.layers import Scoring
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology


class ValueModel(PolicyModel):
    """Every TP rank has the whole head, and computes all of its gradient."""

    def scores(self, hidden: Tensor, scoring: Scoring) -> dict[str, Tensor]:
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.pg_collection.tp
            )
        chosen = hidden.squeeze(1).index_select(0, scoring.rows)
        return {VALUE: self.value_head(chosen.float())[:, 0]}

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        """A language model's own method looks for the output layer."""
        return MegatronModule.sharded_state_dict(self, prefix, sharded_offsets, metadata)

    def _add_head(self, topology: Topology) -> None:
        del self.output_layer
        self.value_head = torch.nn.utils.skip_init(
            torch.nn.Linear, self.config.hidden_size, 1, device=topology.device
        )
