"""A rank's weights as rectangles of whole tensors, which are the same in every layout.

The whole tensors are the model's Hugging Face tensors, or an adapter's matrices.
"""

from collections.abc import Mapping
from typing import NamedTuple

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_rl.backends.megatron.model.adapters import adapter_parameters
from megatron_rl.backends.megatron.model.topology import Model, chunks_of
from megatron_rl.backends.megatron.parameters import parameter_specs
from megatron_rl.backends.megatron.shards import Box
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.ranks import Ranks

NamedParameters = Mapping[str, Tensor]


class Block(NamedTuple):
    """Where a box is kept: in a parameter, from a row and a column on."""

    box: Box
    parameter: str
    top: int
    left: int = 0

    def view(self, parameters: NamedParameters) -> Tensor:
        tensor = parameters[self.parameter].data
        matrix = tensor if tensor.dim() == 2 else tensor[:, None]
        return matrix[self.top : self.top + self.box.rows, self.left : self.left + self.box.columns]

    def narrowed(self, box: Box) -> "Block":
        top, left = self.top + box.top - self.box.top, self.left + box.left - self.box.left
        return Block(box, self.parameter, top, left)


def blocks_of(parameters: NamedParameters, architecture: Architecture, tp: Ranks) -> list[Block]:
    specs, blocks = parameter_specs(architecture), []
    for name, parameter in parameters.items():
        top = 0
        for box in specs[name].boxes(tp.rank, tp.size, len(parameter)):
            blocks.append(Block(box, name, top))
            top += box.rows
    return blocks


def overlap(a: Box, b: Box) -> Box | None:
    top, left = max(a.top, b.top), max(a.left, b.left)
    rows = min(a.top + a.rows, b.top + b.rows) - top
    columns = min(a.left + a.columns, b.left + b.columns) - left
    return Box(a.part, top, left, rows, columns) if rows > 0 and columns > 0 else None


def checkpoint_pieces(
    parameters: NamedParameters, architecture: Architecture, tp: Ranks, ranks: Ranks
) -> list[ShardedTensor]:
    """Collective. Views under Hugging Face's names; the first rank that holds a box saves it."""
    blocks = blocks_of(parameters, architecture, tp)
    savers = dict(reversed(ranks.concatenate([(block.box, ranks.rank) for block in blocks])))
    specs, pieces = parameter_specs(architecture), []
    for block in blocks:
        box, whole = block.box, specs[block.parameter].parts[block.box.part]
        data = block.view(parameters).view((box.rows, box.columns)[: len(whole)])
        pieces.append(
            ShardedTensor(
                key=box.part,
                data=data,
                dtype=data.dtype,
                local_shape=tuple(data.shape),
                global_shape=whole,
                global_offset=(box.top, box.left)[: len(whole)],
                axis_fragmentations=None,
                replica_id=int(savers[box] != ranks.rank),
            )
        )
    return pieces


def adapter_blocks(parameters: Mapping[str, Tensor]) -> list[Block]:
    return [Block(Box(name, 0, 0, *value.shape), name, 0) for name, value in parameters.items()]


def adapter_pieces(model: Model) -> dict[Tensor, ShardedTensor]:
    """Describes each parameter for a checkpoint. The first rank that holds it saves it."""
    groups, pieces = chunks_of(model)[0].pg_collection, {}
    for name, parameter in adapter_parameters(model).items():
        is_dense = parameter.allreduce  # type: ignore[attr-defined]
        replica = (
            (groups.tp.rank(), groups.dp_cp.rank()) if is_dense else (0, groups.expt_dp.rank())
        )
        pieces[parameter] = ShardedTensor.from_rank_offsets(
            name, parameter.data, replica_id=(0, *replica)
        )
    return pieces


def gather_adapter(model: Model, ranks: Ranks) -> dict[str, Tensor]:
    """Collective over the trainer's ranks, on the host. Only the first gets the tensors."""
    pieces = (piece for piece in adapter_pieces(model).values() if not any(piece.replica_id))
    own = {piece.key: piece.data.to("cpu", copy=True) for piece in pieces}
    return {name: t for part in ranks.exchange({0: own}).values() for name, t in part.items()}
