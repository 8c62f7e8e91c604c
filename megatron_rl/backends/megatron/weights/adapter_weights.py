"""An adapter's tensors on their way to a file, a checkpoint or the generator."""

from collections.abc import Mapping

import torch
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
        replica = (groups.tp.rank(), groups.dp_cp.rank()) if is_dense else (0, groups.expt_dp.rank())
        pieces[parameter] = ShardedTensor.from_rank_offsets(
            name, parameter.data, replica_id=(0, *replica)
        )
    return pieces


def gather_adapter(model: Model, ranks: Ranks) -> dict[str, Tensor]:
    """Collective over the trainer's `ranks`, on the host. The first gets it all, and others none."""
    own = [piece for piece in adapter_pieces(model).values() if not any(piece.replica_id)]
    shapes = ranks.gather({piece.key: piece.local_shape for piece in own})
    dtype = chunks_of(model)[0].config.params_dtype
    flat = torch.cat([torch.empty(0, dtype=dtype), *(p.data.cpu().flatten() for p in own)])
    found: dict[str, Tensor] = {}
    for rank, theirs in enumerate(shapes):
        sizes = [rows * columns for rows, columns in theirs.values()]
        if ranks.rank == 0:
            if rank and theirs:
                flat = flat.new_empty(sum(sizes))
                torch.distributed.recv(flat, group=ranks.group, group_src=rank)
            for (name, shape), part in zip(theirs.items(), flat.split(sizes) if theirs else (), strict=True):
                found[name] = part.view(shape)
        elif ranks.rank == rank and theirs:
            torch.distributed.send(flat, group=ranks.group, group_dst=0)
    return found
