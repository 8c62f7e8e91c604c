"""An adapter's tensors on their way to a file, a checkpoint or the generator."""

from collections.abc import Mapping

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_rl.backends.megatron.model.adapters import adapter_parameters
from megatron_rl.backends.megatron.model.chunks import Model, chunks_of
from megatron_rl.backends.megatron.shards import Box
from megatron_rl.backends.megatron.weights.blocks import Block
from megatron_rl.runtime.ranks import Ranks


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
