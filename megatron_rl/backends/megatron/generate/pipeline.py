"""Takes a batch through this rank's stage of the generator's pipeline."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.backends.megatron.generate.static_experts import StaticExperts
from megatron_rl.backends.megatron.model.layers import FlatBatch, Scoring
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.batch.packing import MicroBatch, Packing, empty_micro_batch
from megatron_rl.runtime.ranks import on_host

Transfers = list[dist.Work | None]


class PassVote(NamedTuple):
    """What a replica wants of the next forward pass. All zeros mean that it has finished."""

    rows: int = 0
    needs_python: int = 0  # 1 for any pass but a decode step.
    table_width: int = 0
    is_waiting: int = 0  # 1 if it has no rows now, but may have some later.


class PipelineRunner:
    """Runs this rank's pipeline stage, which sends each batch on and starts the next."""

    def __init__(self, model: PolicyModel, topology: Topology) -> None:
        """Collective over the generating ranks."""
        self.depth = topology.pp.size
        self._model = model
        self._topology = topology
        self._group = topology.pp.group
        self._stage = topology.pp.rank
        self._routing: Routing | None = None
        self._experts: StaticExperts | None = None
        self._voters = on_host(topology.sharing_experts).group if topology.ep.size > 1 else None

    def score(self, batch: MicroBatch) -> Tensor:
        """Returns the targets' log-probabilities on the last stage, and nothing on the others."""
        hidden = self._run_eagerly(batch)
        wait_for(self._hand_on(hidden))
        if not self._topology.is_last_stage:
            return torch.empty(0)
        return self._model.scores(hidden, Scoring.of(batch))[LOG_PROB].cpu()

    def serve_experts(self) -> None:
        """Ends this replica's work. Its experts still get the tokens of those that have more."""
        while any(self._serve(PassVote())):
            pass

    def serve_experts_once(self) -> bool:
        """Makes one pass without tokens, if another replica needs it. Returns whether one did."""
        return bool(self._serve(PassVote(is_waiting=1)).rows)

    def _serve(self, vote: PassVote) -> PassVote:
        if (agreed := self._agree(vote)).rows:
            self._idle_pass(agreed)
        return agreed

    def _idle_pass(self, agreed: PassVote) -> None:
        idle = empty_micro_batch(Packing(), self._topology.device).build()
        self._through_stage(idle, self._hidden(1).zero_())

    def _agree(self, wanted: PassVote) -> PassVote:
        """Returns the largest votes, as replicas that share experts make each pass together."""
        if self._voters:
            votes = torch.tensor(wanted)
            dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._voters)
            wanted = PassVote(*votes.tolist())
        if self._experts:
            self._experts.rows = wanted.rows
        return wanted

    def _run_eagerly(self, batch: FlatBatch) -> Tensor:
        self._agree(PassVote(len(batch.tokens), needs_python=1))
        return self._through_stage(batch, self._receive(len(batch.tokens)))

    def _hidden(self, rows: int) -> Tensor:
        """Returns an empty input for this stage. The first stage takes none."""
        config = self._model.config
        shape = (0 if self._topology.is_first_stage else rows, 1, config.hidden_size)
        return torch.empty(shape, dtype=config.params_dtype, device=self._topology.device)

    def _receive(self, rows: int) -> Tensor:
        received = self._hidden(rows)
        if not self._topology.is_first_stage:
            dist.recv(received, group=self._group, group_src=self._stage - 1)
        return received

    def _through_stage(self, batch: FlatBatch, received: Tensor) -> Tensor:
        self._model.set_input_tensor(received)
        return self._model(batch, None, self._routing).contiguous()

    def _hand_on(self, hidden: Tensor) -> Transfers:
        if self._topology.is_last_stage:
            return []
        return [dist.isend(hidden, group=self._group, group_dst=self._stage + 1)]


def wait_for(transfers: Transfers) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()
